"""What a case is, and the hand-written penalties that it is compared with."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn

USE_BATCH = 'method="batch"'


class Net(nn.Module):
    """A module with the given parts, whose forward pass is `run(self, x, *args)`."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, *args, **kwargs):
        return self.run(self, x, *args, **kwargs)


def around(op, width=4, **parts):
    """A critic of `(batch, ..., 4)` data with `op` between two layers. `op` also gets `parts`, by name."""

    def run(net, x, *args):
        hidden = net.op(net.first(x).tanh(), *args, **{name: getattr(net, name) for name in parts})
        return net.last(hidden.tanh()).flatten(1).sum(1)

    return Net(run, first=nn.Linear(4, 4), op=op, last=nn.Linear(width, 1), **parts)


@dataclasses.dataclass
class Case:
    """A critic and its data.

    Attributes:
        plain: Builds an equivalent with the same parameters that the textbook code can differentiate.
        arrange: Applied to `real` and `fake`.
        interacts: Whether samples affect each other's scores, so that the two methods differ.
        repeatable: Whether plain autograd lets it run twice before one `backward()`.
        culprit: What purepen's error must name, where it raises.
    """

    name: str
    build: Callable[[], nn.Module]
    plain: Callable[[], nn.Module] | None = None
    shape: tuple[int, ...] = (3, 4)
    args: tuple[Any, ...] = ()
    score: Callable[[Any], Any] | None = None
    arrange: Callable[[torch.Tensor], torch.Tensor] = torch.clone
    interacts: bool = False
    batch_norm: bool = False
    random: bool = False
    repeatable: bool = True
    culprit: str = ""

    def critic(self, *, plain=False):
        torch.manual_seed(0)
        with float64_by_default():
            return (self.plain if plain and self.plain else self.build)()

    def data(self):
        """`real`, `fake` and `alpha`."""
        draw = {
            "generator": torch.Generator(torch.get_default_device()).manual_seed(1),
            "dtype": torch.float64,
        }
        real, fake = torch.randn(2, *self.shape, **draw)
        return self.arrange(real), self.arrange(fake), torch.rand(self.shape[0], **draw)

    def expected_warnings(self):
        return pytest.warns(UserWarning, match="batch norm") if self.batch_norm else contextlib.nullcontext()


def op_case(name, op, plain=None, width=4, **options):
    return Case(name, lambda: around(op, width), plain and (lambda: around(plain, width)), **options)


class Feature(NamedTuple):
    """A row of the table in docs/critics.md. Every one of its cases has the outcomes in `cells`."""

    name: str
    cells: str
    cases: list[Case]


@contextlib.contextmanager
def float64_by_default():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


def mix(real, fake, alpha):
    alpha = alpha.reshape(-1, *[1] * (real.ndim - 1))
    return alpha * real + (1 - alpha) * fake


def total(output, score=None):
    scores = score(output) if score else output
    return sum(part.sum() for part in (scores if isinstance(scores, list) else [scores]))


def textbook_norms(critic, x, args=(), score=None):
    x = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(total(critic(x.clone(), *args), score), x, create_graph=True)
    return gradient.flatten(1).norm(dim=1)


def textbook(critic, real, fake, alpha, args=(), score=None):
    """WGAN-GP as nearly every project writes it."""
    return ((textbook_norms(critic, mix(real, fake, alpha), args, score) - 1) ** 2).mean()


def one_at_a_time(critic, real, fake, alpha, args=(), score=None):
    rows = zip(*(array.split(1) for array in (real, fake, alpha, *args)), strict=True)
    return torch.stack([textbook(critic, *row[:3], row[3:], score) for row in rows]).mean()


def plain_func(critic, real, fake, alpha, args=(), score=None):
    """WGAN-GP by `vmap(grad(...))`."""

    def alone(x, *args):
        return total(critic(x[None].clone(), *(arg[None] for arg in args)), score)

    gradient = torch.vmap(torch.func.grad(alone), randomness="different")(mix(real, fake, alpha), *args)
    return ((gradient.flatten(1).norm(dim=1) - 1) ** 2).mean()


def result(value, parameters):
    """The value and, after `backward()`, each trainable parameter's gradient."""
    value.backward()
    trainable = [tensor for tensor in parameters if tensor.requires_grad]
    return [value.detach(), *(torch.zeros_like(p) if p.grad is None else p.grad for p in trainable)]


def by_hand(formula, case, *, plain):
    critic = case.critic(plain=plain)
    with quietly():
        return result(formula(critic, *case.data(), copies(case.args), case.score), critic.parameters())


def reference(case, method):
    return by_hand(one_at_a_time if method == "vmap" and case.interacts else textbook, case, plain=True)


def copies(args):
    return tuple(arg.clone() for arg in args)
