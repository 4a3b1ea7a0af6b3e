"""What is timed on a workload, by hand and with purepen."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

import purepen
from bench.harness import Workload
from purepen._cli.measure import textbook_penalty

Job = Callable[[Workload], Tensor]


def _r1_r2_by_hand(work: Workload) -> Tensor:
    """The relativistic loss, and both penalties from its forward passes."""
    data = [x.detach().requires_grad_() for x in (work.real, work.fake)]
    real, fake = scores = [work.critic(x, *work.args) for x in data]
    gradients = torch.autograd.grad([score.sum() for score in scores], data, create_graph=True)
    return softplus(fake - real).mean() + sum(g.square().flatten(1).sum(1).mean() for g in gradients)


def _penalty_by_hand(work: Workload, kind: str) -> Tensor:
    return textbook_penalty(
        lambda x: work.critic(x, *work.args),
        *(work.real, work.fake, work.alpha, purepen.Kind.named(kind)),
        attends=work.attends,
    )


def penalty(work: Workload, kind: str, compile: bool = False) -> Tensor:
    return purepen.penalty(
        work.critic, None, work.real, work.fake, kind=kind, alpha=work.alpha, args=work.args, compile=compile
    )


def step(work: Workload, compile: bool = False) -> Tensor:
    return purepen.critic_loss(
        work.critic,
        None,
        work.real,
        work.fake,
        loss="relativistic",
        kind="r1+r2",
        args=work.args,
        compile=compile,
    )[0]


JOBS: dict[str, tuple[Job, Job]] = {
    "WGAN-GP": (
        functools.partial(_penalty_by_hand, kind="wgan-gp"),
        functools.partial(penalty, kind="wgan-gp"),
    ),
    "R1": (functools.partial(_penalty_by_hand, kind="r1"), functools.partial(penalty, kind="r1")),
    "step": (_r1_r2_by_hand, step),
}
