"""Assert that purepen gives the hand-written result and leaves the critic as it was."""

import contextlib
import re

import pytest
import torch

import purepen
from tests.torch.critics.harness import copies, quietly, reference, result, textbook

PASSINGS = {
    "as critic_fn": lambda critic: (critic, None),
    "with a dict": lambda critic: (critic, dict(critic.named_parameters())),
    "as params": lambda critic: (lambda module, *inputs: module(*inputs), critic),
    "closed over": lambda critic: (lambda _, *inputs: critic(*inputs), None),
}


def check(case, outcome, passing="as critic_fn", method="batch", **options):
    expected = reference(case, method)
    critic, (real, fake, alpha) = case.critic(), case.data()
    options.update(alpha=alpha, args=case.args, score=case.score, method=method)
    with unchanged(critic, real, fake, alpha, *case.args, only_state=True):
        if outcome == "raises":
            with pytest.raises(ValueError, match=case.culprit):
                purepen.penalty(*PASSINGS[passing](critic), real, fake, **options)
            return
        with case.expected_warnings():
            value = purepen.penalty(*PASSINGS[passing](critic), real, fake, **options)
    assert_same(result(value.mean(), critic.parameters()), expected)
    twin = trained_by_hand(case)
    assert left_out(critic) == left_out(twin)
    assert_same(list(critic.parameters()), list(twin.parameters()))


def left_out(critic):
    return [parameter.grad is None for parameter in critic.parameters()]


def trained_by_hand(case):
    critic = case.critic(plain=True)
    with quietly():
        textbook(critic, *case.data(), copies(case.args), case.score).backward()
    return critic


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


@contextlib.contextmanager
def right_or_raises():
    """For a block that differentiates a tensor which the critic stored, and checks the result."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("through the graph a second time|stored this tensor during a purepen", str(error)):
            raise


@contextlib.contextmanager
def unchanged(critic, *tensors, only_state=False):
    """Assert that the block changes neither `tensors` nor the modules' attributes, hooks and tensors.

    With `only_state`, the critic may change its parameters, and what its own lists and dicts hold.
    """
    before = _state(critic, tensors, only_state)
    try:
        yield
    finally:
        assert _state(critic, tensors, only_state) == before


def _state(critic, tensors, only_state):
    def describe(value):
        if only_state and isinstance(value, torch.nn.Parameter):
            return id(value)
        if isinstance(value, torch.Tensor):
            grad = value.grad if value.is_leaf else None
            return id(value), value.tolist(), value.stride(), value.requires_grad, describe(grad)
        if isinstance(value, dict):
            return {name: describe(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        return value if isinstance(value, int | float | str | None) else id(value)

    def attribute(name, value):
        is_own = only_state and isinstance(value, list | dict) and not name.startswith("_")
        return id(value) if is_own else describe(value)

    state = {
        (prefix, name): attribute(name, value)
        for prefix, module in critic.named_modules()
        for name, value in vars(module).items()
    }
    named = critic.named_buffers() if only_state else critic.state_dict().items()
    return state, {name: tensor.tolist() for name, tensor in named}, describe(tensors)
