"""Solve a problem with purepen and a torch critic."""

import contextlib
import copy
import warnings
from unittest import mock

import jax
import torch
from torch.func import functional_call

import purepen
from purepen._core import attention
from purepen._torch import arrays

SPELLINGS = {
    "module": lambda critic: (critic, None),
    "dict": lambda critic: (critic, dict(critic.named_parameters())),
    "function": lambda critic: (
        lambda params, *args, **kwargs: functional_call(critic, params, args, kwargs),
        dict(critic.named_parameters()),
    ),
    "module as params": lambda critic: (lambda module, *args, **kwargs: module(*args, **kwargs), critic),
    "closure": lambda critic: (lambda _, *args, **kwargs: critic(*args, **kwargs), None),
}


class Setup:
    """A problem's own copy of its critic and arrays, on the device. The data and the weight are leaves."""

    def __init__(self, problem, device, arrays=None):
        self.problem = problem
        like = {"device": device, "dtype": getattr(torch, problem.dtype)}
        self.critic = copy.deepcopy(problem.critic).to(**like)
        self.arrays = jax.tree.map(
            lambda array: torch.tensor(array, device=device), arrays or problem.arrays()
        )
        self.weight = torch.tensor(problem.weight, **like) if problem.weight_is_array else problem.weight
        self.inputs = [
            leaf.requires_grad_()
            for leaf in jax.tree.leaves((self.arrays.real, self.arrays.fake, self.weight))
            if isinstance(leaf, torch.Tensor)
        ]

    def call(self, function, *, leave_out=(), **changes):
        options = {**self.problem.options(), **self.arrays._asdict(), "weight": self.weight, **changes}
        options = {name: value for name, value in options.items() if name not in leave_out}
        critic_fn, params = SPELLINGS[self.problem.spelling](self.critic)
        with thresholds(self.problem.large), warnings.catch_warnings():
            if options.get("backend") == "jax":  # which runs torch's own ops, even those that vmap loops over
                warnings.filterwarnings("ignore", "There is a performance drop")
            return function(critic_fn, **{"params": params, **options})

    def objective(self, **changes):
        """The value, and the stats if there are any."""
        if self.problem.loss is None:
            return self.call(purepen.penalty, **changes), None
        return self.call(purepen.critic_loss, loss=self.problem.loss, **changes)

    def differentiated(self, value):
        """The value and what `backward()` makes of it. Each sample of a vector gets a weight of its own."""
        if value.requires_grad:
            with thresholds(self.problem.large):
                value.backward(torch.as_tensor(cotangent(value)).to(value))
        return {
            "value": value.detach(),
            "parameters": {name: _gradient(leaf) for name, leaf in self.critic.named_parameters()},
            "inputs": [_gradient(leaf) for leaf in self.inputs],
        }


def cotangent(value):
    return [0.5 + index / 4 for index in range(len(value))] if value.ndim else 0.5


def solve(problem, device, **changes):
    setup = Setup(problem, device)
    value, stats = setup.objective(**changes)
    return {**setup.differentiated(value), **({} if stats is None else stats._asdict())}


def _gradient(leaf):
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


@contextlib.contextmanager
def thresholds(large):
    """With `large`, tensors of any size take the routes that only pay for large ones."""
    with contextlib.ExitStack() as patches:
        if large:
            patches.enter_context(mock.patch.object(arrays, "SMALL", 0))
            patches.enter_context(mock.patch.multiple(attention, BLOCK=2, BYTES=0, BYTES_ON_CPU=0))
        yield
