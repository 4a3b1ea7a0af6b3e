"""What is timed on a workload, by hand and with purepen."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import softplus

import purepen
from bench.harness import GradientStep, Workload
from purepen._core.options import Compile

Grad = Callable[..., Sequence[Tensor]] | None
"""A function with the signature of `torch.autograd.grad`. `None` stands for `torch.func.vjp`."""


class Job(NamedTuple):
    """A loss, written by hand as `formula` and with purepen as `call`.

    `points` gives the data at which the input gradient is taken. `formula` takes the workload, a `Grad` and
    those points, and `call` takes the workload and `compile`.
    """

    points: Callable[[Workload], list[Tensor]]
    formula: Callable[..., Tensor]
    call: Callable[..., Tensor]

    def by_hand(self, work: Workload, grad: Grad = torch.autograd.grad) -> GradientStep:
        def loss(own: Workload) -> Tensor:  # Dynamo refuses a leaf that is made inside `formula`
            points = [x.detach().requires_grad_(grad is not None) for x in self.points(own)]
            return self.formula(own, grad, *points)

        step = _step(work, loss)
        if work.attends and grad in (torch.autograd.grad, None):
            return sdpa_kernel(SDPBackend.MATH)(step)  # a checkpoint attends again in `backward()`
        return step

    def ours(self, work: Workload, *, compile: Compile = False) -> GradientStep:
        return _step(work, functools.partial(self.call, compile=compile))


def _step(work: Workload, loss: Callable[[Workload], Tensor]) -> GradientStep:
    """Each step has a critic of its own, since a pass advances a spectral norm."""
    own = dataclasses.replace(work, critic=copy.deepcopy(work.critic))
    if work.half:
        loss = torch.autocast(work.real.device.type, torch.bfloat16, cache_enabled=False)(loss)
    return own.step(functools.partial(loss, own))


def _differentiate(work: Workload, grad: Grad, *points: Tensor) -> Sequence[Tensor]:
    """The scores at each of the points, and then the input gradients."""
    if grad is None:
        scores, pull, *_ = torch.func.vjp(lambda *xs: [work.critic(x, *work.args) for x in xs], *points)
        return *scores, *pull([torch.ones_like(score) for score in scores])
    scores = [work.critic(x, *work.args) for x in points]
    return *scores, *grad([score.sum() for score in scores], points, create_graph=True)


def _real(work: Workload) -> list[Tensor]:
    return [work.real]


def _both(work: Workload) -> list[Tensor]:
    return [work.real, work.fake]


def _between(work: Workload) -> list[Tensor]:
    return [work.fake.lerp(work.real, work.alpha.view(-1, *[1] * (work.real.ndim - 1)))]


def _squares(gradient: Tensor) -> Tensor:
    return gradient.square().flatten(1).sum(1).mean()


def _wgan_gp(work: Workload, grad: Grad, x: Tensor) -> Tensor:
    _, gradient = _differentiate(work, grad, x)
    return (gradient.flatten(1).norm(dim=1) - 1).square().mean()


def _r1(work: Workload, grad: Grad, x: Tensor) -> Tensor:
    return _squares(_differentiate(work, grad, x)[1])


def _wgan_gp_step(work: Workload, grad: Grad, x: Tensor) -> Tensor:
    real, fake = (work.critic(data, *work.args).mean() for data in _both(work))
    return fake - real + 10 * _wgan_gp(work, grad, x)


def _r1_step(work: Workload, grad: Grad, x: Tensor) -> Tensor:
    real, gradient = _differentiate(work, grad, x)
    return softplus(-real).mean() + softplus(work.critic(work.fake, *work.args)).mean() + _squares(gradient)


def _r1_r2_step(work: Workload, grad: Grad, *points: Tensor) -> Tensor:
    real, fake, at_real, at_fake = _differentiate(work, grad, *points)
    return softplus(fake - real).mean() + _squares(at_real) + _squares(at_fake)


def _eikonal_loss(distance: Tensor, gradient: Tensor) -> Tensor:
    return distance.abs().mean() + (gradient.norm(dim=1) - 1).square().mean()


def _eikonal(work: Workload, grad: Grad, x: Tensor) -> Tensor:
    return _eikonal_loss(*_differentiate(work, grad, x))


def _penalty(work: Workload, **options: Any) -> Tensor:
    return purepen.penalty(
        work.critic, None, work.real, work.fake, alpha=work.alpha, args=work.args, **options
    )


def _critic_loss(work: Workload, **options: Any) -> Tensor:
    alpha = work.alpha if options["kind"] == "wgan-gp" else None
    return purepen.critic_loss(
        work.critic, None, work.real, work.fake, alpha=alpha, args=work.args, **options
    )[0]


def _gradient_loss(work: Workload, compile: Compile) -> Tensor:
    return purepen.gradient_loss(work.critic, None, work.real, loss=_eikonal_loss, compile=compile)[0]


JOBS = {
    "WGAN-GP": Job(_between, _wgan_gp, functools.partial(_penalty, kind="wgan-gp")),
    "R1": Job(_real, _r1, functools.partial(_penalty, kind="r1")),
    "WGAN-GP step": Job(
        _between, _wgan_gp_step, functools.partial(_critic_loss, kind="wgan-gp", weight=10.0)
    ),
    "R1 step": Job(_real, _r1_step, functools.partial(_critic_loss, loss="logistic", kind="r1")),
    "step": Job(_both, _r1_r2_step, functools.partial(_critic_loss, loss="relativistic", kind="r1+r2")),
    "eikonal": Job(_real, _eikonal, _gradient_loss),
}
"""A step is the adversarial loss with the penalty, which by hand shares its forward passes too."""
