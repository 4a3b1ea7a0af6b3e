"""Assert that purepen gives the hand-written result and leaves the critic as it was."""

import contextlib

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
    with unchanged(critic, real, fake, alpha, *case.args):
        if outcome == "raises":
            with pytest.raises(ValueError, match=case.culprit):
                purepen.penalty(*PASSINGS[passing](critic), real, fake, **options)
            return
        with case.expected_warnings():
            value = purepen.penalty(*PASSINGS[passing](critic), real, fake, **options)
    assert_same(result(value.mean(), critic.parameters()), expected)
    assert left_out(critic) == left_out_by_hand(case)


def left_out(critic):
    return [parameter.grad is None for parameter in critic.parameters()]


def left_out_by_hand(case):
    critic = case.critic(plain=True)
    with quietly():
        textbook(critic, *case.data(), copies(case.args), case.score).backward()
    return left_out(critic)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


@contextlib.contextmanager
def unchanged(critic, *tensors):
    """Assert that the block changes neither `tensors` nor the modules' attributes, hooks and tensors."""
    before = _state(critic, tensors)
    try:
        yield
    finally:
        assert _state(critic, tensors) == before


def _state(critic, tensors):
    def describe(value):
        if isinstance(value, torch.Tensor):
            grad = value.grad if value.is_leaf else None
            return id(value), value.tolist(), value.stride(), value.requires_grad, describe(grad)
        if isinstance(value, dict):
            return {name: describe(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        return value if isinstance(value, int | float | str | None) else id(value)

    state = {name: describe(vars(module)) for name, module in critic.named_modules()}
    values = {name: tensor.tolist() for name, tensor in critic.state_dict().items()}
    return state, values, describe(tensors)
