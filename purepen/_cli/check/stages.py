"""The questions that `purepen check` asks, one function each."""

import math
import statistics
import warnings
from collections.abc import Mapping

import purepen
from purepen._cli import timing
from purepen._cli.check.loading import explain
from purepen._cli.check.results import Result
from purepen._cli.check.trial import Trial
from purepen._core.errors import MissingExtra, UnsupportedCritic, require_extra

TIMING_SECONDS = 2.0
ORACLE_SAMPLES = 4
COSTLY = 2.0
"""The multiple of the textbook's time or memory that is a finding, unless it is a call's fixed cost."""
FIXED_SECONDS, FIXED_BYTES = 5e-3, 2**20


def critic(trial: Trial) -> Result:
    count, training = sum(trial.critic.sizes()), trial.critic.is_training()
    mode = "in JAX" if training is None else "training mode" if training else "eval mode"
    figures = {"parameters": count, "training": training, "framework": trial.critic.framework}
    return Result("ok", f"{trial.critic.name}, {count:,} parameters, {mode}", figures)


def penalty(trial: Trial) -> Result:
    found, gradients = trial.call(purepen.value_and_grad)
    figures = {"value": (value := found.item())}
    if not math.isfinite(value):
        return Result("finding", f"is {value} on data drawn from U[0, 1]", figures)
    if broken := trial.critic.not_finite(gradients):
        return Result("finding", f"has a gradient that is not finite in {', '.join(broken)}", figures)
    return Result("ok", f"{value:.4g}, with a finite gradient for every parameter", figures)


def norms(trial: Trial) -> Result:
    parts = trial.call(purepen.critic_loss, loss=None)[1].gradient_norms
    found = [norm for part in (parts if isinstance(parts, tuple) else (parts,)) for norm in part.tolist()]
    figures = {"min": min(found), "median": statistics.median_low(found), "max": max(found)}
    if figures["max"] == 0:
        return Result("finding", "are all zero: look for a saturated output or a layer of zeros", figures)
    return Result("ok", ", ".join(f"{name} {value:.3g}" for name, value in figures.items()), figures)


def interaction(trial: Trial) -> Result:
    """Chunks are refused for a critic whose samples interact, which is what is asked here."""
    several = trial if len(trial.real) > 1 else trial.take([0, 0])
    try:
        several.call(purepen.input_gradients, several.real, chunk_size=len(several.real) // 2)
    except Exception as error:
        if isinstance(error, ValueError) and "interact" in str(error):
            return _interacting(trial)
        # One JAX key for the whole batch rules out chunks too, but only once the samples have passed.
        if not (isinstance(error, UnsupportedCritic) and "its one key" in str(error)):
            return Result("skipped", f"could not be tried in a batch of another size: {explain(error)}")
    return Result("ok", "do not interact", {"interact": False})


def _interacting(trial: Trial) -> Result:
    """Minibatch statistics are put into a critic for that very purpose, and batch norm is not."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trial.call(purepen.penalty)
    has_batch_norm = any("batch norm in training mode" in str(warning.message) for warning in caught)
    cause = (
        "through batch norm in training mode; layer or group norm would keep them apart."
        if has_batch_norm
        else "as they should with minibatch statistics; without those, look for an op across the batch axis."
    )
    return Result(
        "finding" if has_batch_norm else "ok",
        f"interact, {cause} The penalty is that of the summed scores, as in published code; chunk_size and "
        "per_sample_grads are refused.",
        {"interact": True, "batch_norm": has_batch_norm},
    )


def merging(trial: Trial) -> Result:
    return trial.critic.merging(trial)


def cost(trial: Trial) -> Result:
    """Time and peak memory of the penalty and its gradient."""
    (steps, peaks, failure), wait = trial.critic.costs(trial), trial.critic.wait
    rounds = 1 if timing.timed(steps["purepen"], 1, wait) > TIMING_SECONDS / 2 else 3
    times = timing.in_rounds(steps, wait=wait, seconds=TIMING_SECONDS, least_rounds=rounds)
    seconds = {who: statistics.median(times[who]) for who in steps}

    spent = {who: f"{seconds[who] * 1e3:,.2f} ms and {_size(peaks[who])}" for who in steps}
    figures = {"seconds": seconds, "peak_bytes": peaks, "textbook_error": failure}
    if failure:
        return Result(
            "ok", f"{spent['purepen']}; the textbook penalty fails on this critic: {failure}", figures
        )
    speed, memory = seconds["textbook"] / seconds["purepen"], peaks["purepen"] / max(peaks["textbook"], 1)
    summary = (
        f"{spent['purepen']}, against the textbook's {spent['textbook']}: "
        f"{speed:.2f} times its speed, {memory:.2f} times its memory"
    )
    if _is_costly(seconds, FIXED_SECONDS) or _is_costly(peaks, FIXED_BYTES):
        advice = "For this critic, the hand-written penalty is the cheaper."
        return Result("finding", f"{summary}. {advice}", figures)
    if _is_costly(seconds, 0) or _is_costly(peaks, 0):
        summary += ". At so small a size, that is a call's fixed cost"
    return Result("ok", summary, figures)


def _is_costly(spent: Mapping[str, float], fixed: float) -> bool:
    return spent["purepen"] > max(COSTLY * spent["textbook"], spent["textbook"] + fixed)


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def oracle(trial: Trial) -> Result:
    try:
        require_extra("jax", "it", "jax")
        few = _few_samples(trial)
        report = few.call(purepen.crosscheck)
    except (MissingExtra, UnsupportedCritic) as error:
        return Result("skipped", f"did not run: {error}")
    if (worst := report.worst) is None:
        return Result("skipped", f"did not run: {' '.join(report.notes)}")
    samples = len(few.real)
    figures = {"samples": samples, "worst": worst.name, "error": worst.error, "notes": report.notes}
    size = f"{worst.error:.1e}" if math.isfinite(worst.error) else "not finite"
    detail = f"in float64 on a batch of {samples}; the worst relative error is {size}, in {worst.name}"
    if report.ok:
        return Result("ok", f"agrees {detail}", figures)
    return Result("finding", " ".join([f"disagrees {detail}.", *report.notes]), figures)


def _few_samples(trial: Trial) -> Trial:
    """Float64 is slow, so use only the first samples, unless the critic needs its whole batch."""
    few = trial.take(list(range(min(ORACLE_SAMPLES, len(trial.real)))))
    try:
        few.call(purepen.input_gradients, few.real)
    except Exception:
        return trial
    return few
