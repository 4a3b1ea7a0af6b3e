"""WGAN-GP's value and parameter gradients: purepen against the textbook and its other peers."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import purepen
from bench import jax_twins
from bench.critics import CRITICS
from bench.harness import Ratio, Settings, Workload, check_agreement, print_table
from bench.jobs import JOBS
from bench.peer import compiled_by_torch
from purepen._cli.measure import peak_bytes, textbook_penalty

IN_TORCH = ("vmap(grad)", "purepen", 'method="vmap"', "compile=True", "torch.compile")
IN_JAX = ('backend="jax"', "JAX by hand", "JAX critic")


def textbook(work: Workload) -> Callable[[], list[Tensor]]:
    return work.step(
        lambda: textbook_penalty(work.critic, work.real, work.fake, work.alpha, attends=work.attends)
    )


def ours(work: Workload, **options: Any) -> Callable[[], list[Tensor]]:
    return work.step(
        lambda: purepen.penalty(work.critic, None, work.real, work.fake, alpha=work.alpha, **options)
    )


def plain_vmap(work: Workload) -> Tensor:
    alpha = work.alpha.view(-1, *[1] * (work.real.ndim - 1))
    with sdpa_kernel(SDPBackend.MATH):
        gradient = torch.func.grad(lambda x: work.critic(x[None]).sum())
        gradients = torch.vmap(gradient)(alpha * work.real + (1 - alpha) * work.fake)
    return ((gradients.flatten(1).norm(dim=1) - 1) ** 2).mean()


def run(settings: Settings) -> dict[str, dict[str, Ratio]]:
    """Print the tables, and return each workload's speeds."""
    speeds, speed_rows, memory_rows, jax_rows = {}, [], [], []
    for name in settings.among(*CRITICS):
        work = Workload.named(name, settings.device)
        steps: dict[str, Any] = {
            "textbook": textbook(work),
            "vmap(grad)": work.step(lambda work=work: plain_vmap(work)),  # type: ignore[misc]
            "purepen": ours(work),
            'method="vmap"': ours(work, method="vmap"),
        }
        peer, compiling = {}, {}
        if settings.compile:
            peer["torch.compile"] = compiled_by_torch(JOBS["WGAN-GP"], work, steps["textbook"]())
            steps["compile=True"], start = ours(work, compile=True), time.perf_counter()
            steps["compile=True"]()
            compiling["compiling"] = f"{time.perf_counter() - start:.0f} s"
        if name in jax_twins.WORKLOADS:
            steps |= {'backend="jax"': ours(work, backend="jax"), **jax_twins.steps(work)}
        check_agreement(name, {contender: step() for contender, step in steps.items()})

        steps |= peer
        speed, in_torch = settings.speeds(steps), [contender for contender in IN_TORCH if contender in steps]
        speeds[name] = {contender: cell for contender, cell in speed.items() if isinstance(cell, Ratio)}
        speed_rows.append({"workload": name, **{c: speed[c] for c in ("textbook", *in_torch)}, **compiling})
        peak = peak_bytes(steps["textbook"], settings.device)
        memory_rows.append(
            {"workload": name, "textbook": f"{peak / 2**20:.1f} MiB"}
            | {
                c: f"{peak_bytes(steps[c], settings.device) / peak:.2f}" if callable(steps[c]) else ""
                for c in in_torch
            }
        )
        if name in jax_twins.WORKLOADS:
            jax_rows.append({"workload": name, **{contender: speed[contender] for contender in IN_JAX}})
    print_table("Speed against the textbook", speed_rows)
    print_table("Peak memory against the textbook", memory_rows)
    print_table("JAX: speed against the textbook", jax_rows)
    return speeds


def jax_critic(settings: Settings) -> None:
    """With JAX's own convolutions, as a Flax or Equinox model has them."""
    rows = []
    for name in settings.among(*jax_twins.WORKLOADS):
        steps: dict[str, Any] = jax_twins.steps(Workload.named(name, settings.device), own_convolutions=True)
        check_agreement(name, {contender: step() for contender, step in steps.items()})
        rows.append({"workload": name, **settings.speeds(steps)})
    print_table("A JAX critic against hand-written JAX, all under jit", rows)
