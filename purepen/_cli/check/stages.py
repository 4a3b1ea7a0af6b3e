"""The questions that `purepen check` asks, one function each."""

import math
import statistics
import time

import torch

import purepen
from purepen._cli import measure
from purepen._cli.check.loading import explain
from purepen._cli.check.results import Result
from purepen._cli.check.trial import Trial
from purepen._core.errors import MissingExtra, UnsupportedCritic, require_extra

TIMING_SECONDS = 2.0
ORACLE_SAMPLES = 4


def penalty(trial: Trial) -> Result:
    critic, real, fake, kind = trial
    value, grads = purepen.value_and_grad(critic, None, real, fake, kind=kind, key=0)
    figures = {"value": value.item()}
    if not value.isfinite():
        return Result("finding", f"is {value.item()} on data drawn from U[0, 1]", figures)
    if broken := [name for name, grad in grads.items() if not grad.isfinite().all()]:
        return Result("finding", f"has a gradient that is not finite in {', '.join(broken)}", figures)
    return Result("ok", f"{value.item():.4g}, with a finite gradient for every parameter", figures)


def norms(trial: Trial) -> Result:
    critic, real, fake, kind = trial
    with torch.no_grad():
        _, stats = purepen.critic_loss(critic, None, real, fake, loss=None, kind=kind, key=0)
    found = (
        torch.cat(stats.gradient_norms) if isinstance(stats.gradient_norms, tuple) else stats.gradient_norms
    )
    figures = {"min": found.min().item(), "median": found.median().item(), "max": found.max().item()}
    if figures["max"] == 0:
        return Result("finding", "are all zero: look for a saturated output or a layer of zeros", figures)
    return Result("ok", ", ".join(f"{name} {value:.3g}" for name, value in figures.items()), figures)


def interaction(trial: Trial) -> Result:
    """Chunks are refused for a critic whose samples interact, which is what is asked here."""
    x = trial.real if len(trial.real) > 1 else torch.cat([trial.real, trial.fake])
    try:
        purepen.input_gradients(trial.critic, None, x, chunk_size=len(x) // 2, key=0)
    except Exception as error:
        if not (isinstance(error, ValueError) and "interact" in str(error)):
            return Result("skipped", f"could not be tried in a batch of another size: {explain(error)}")
        return Result(
            "finding",
            "interact (batch norm in training mode, or minibatch statistics). The penalty is then that of "
            "the summed scores, as in published code; chunk_size and per_sample_grads are refused.",
            {"interact": True},
        )
    return Result("ok", "do not interact", {"interact": False})


def cost(trial: Trial) -> Result:
    """Time and peak memory of the penalty and its backward pass."""
    critic, real, fake, name = trial
    kind = purepen.Kind.named(name)

    def ours() -> None:
        purepen.penalty(critic, None, real, fake, kind=kind).backward()
        critic.zero_grad()

    def textbook() -> None:
        alpha = torch.rand(len(real), dtype=real.dtype, device=real.device)
        measure.textbook_penalty(trial.scores, real, fake, alpha, kind).backward()
        critic.zero_grad()

    steps: dict[str, measure.Step] = {"purepen": ours}
    failure, start = None, time.perf_counter()
    try:
        textbook()
        steps["textbook"] = textbook
    except Exception as error:
        failure = explain(error)
    rounds = 1 if time.perf_counter() - start > TIMING_SECONDS / 2 else 3
    times = measure.interleaved(steps, device=real.device, seconds=TIMING_SECONDS, least_rounds=rounds)
    seconds = {who: statistics.median(times[who]) for who in steps}
    peaks = {who: measure.peak_bytes(step, real.device) for who, step in steps.items()}

    spent = {who: f"{seconds[who] * 1e3:,.2f} ms and {_size(peaks[who])}" for who in steps}
    figures = {"seconds": seconds, "peak_bytes": peaks, "textbook_error": failure}
    if failure:
        return Result(
            "ok", f"{spent['purepen']}; the textbook penalty fails on this critic: {failure}", figures
        )
    speed, memory = seconds["textbook"] / seconds["purepen"], peaks["purepen"] / max(peaks["textbook"], 1)
    return Result(
        "ok",
        f"{spent['purepen']}, against the textbook's {spent['textbook']}: "
        f"{speed:.2f} times its speed, {memory:.2f} times its memory",
        figures,
    )


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def oracle(trial: Trial) -> Result:
    try:
        require_extra("jax", "it", "jax")
        critic, real, fake, kind = _few_samples(trial)
        report = purepen.crosscheck(critic, None, real, fake, kind=kind)
    except (MissingExtra, UnsupportedCritic) as error:
        return Result("skipped", f"did not run: {error}")
    if (worst := report.worst) is None:
        return Result("skipped", f"did not run: {' '.join(report.notes)}")
    figures = {"samples": len(real), "worst": worst.name, "error": worst.error, "notes": report.notes}
    size = f"{worst.error:.1e}" if math.isfinite(worst.error) else "not finite"
    detail = f"in float64 on a batch of {len(real)}; the worst relative error is {size}, in {worst.name}"
    if report.ok:
        return Result("ok", f"agrees {detail}", figures)
    return Result("finding", " ".join([f"disagrees {detail}.", *report.notes]), figures)


def _few_samples(trial: Trial) -> Trial:
    """JAX is slow in float64, so use only the first samples, unless the critic needs its whole batch."""
    few = trial._replace(real=trial.real[:ORACLE_SAMPLES], fake=trial.fake[:ORACLE_SAMPLES])
    try:
        purepen.input_gradients(few.critic, None, few.real, key=0)
    except Exception:
        return trial
    return few
