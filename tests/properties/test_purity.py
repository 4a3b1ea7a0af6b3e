"""A pure call changes nothing that it is given, and a result keeps no graph."""

import gc
import weakref

import jax
import pytest
import torch
from hypothesis import given
from torch.utils._python_dispatch import TorchDispatchMode

from tests.properties.checks import assert_agree, assert_identical, examples, to_numpy
from tests.properties.critics import PLAIN, STATEFUL
from tests.properties.problems import LOSSES, problems
from tests.properties.running import Setup, solve

ANY_CRITIC = {"palette": STATEFUL + PLAIN, "losses": (None, None, None, *LOSSES)}
# A function that only closes over a module hides its buffers from the call.
VISIBLE = ("module", "dict", "function", "module as params")


def observed(setup, device):
    """Everything that a call could have changed."""
    critic = setup.critic
    tensors = [*critic.parameters(), *critic.buffers(), *jax.tree.leaves(setup.arrays)]
    generators = [
        torch.get_rng_state(),
        *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else []),
    ]
    numbers = [array.tobytes() for array in to_numpy([*tensors, *generators])]
    flags = [(id(t), t.requires_grad, t.grad is None, t.grad_fn is None) for t in tensors]
    attributes = [{name: id(value) for name, value in vars(module).items()} for module in critic.modules()]
    return numbers, flags, attributes, torch.is_grad_enabled()


@pytest.mark.parametrize(("backend", "count"), [("torch", 25), ("jax", 3)])
def test_a_pure_call_changes_nothing_and_repeats(device, backend, count):
    @examples(count)
    @given(
        problems(palette=STATEFUL + PLAIN, losses=(None,)).filter(lambda problem: problem.spelling in VISIBLE)
    )
    def check(problem):
        setup = Setup(problem, device)
        before = observed(setup, device)
        first = setup.objective(backend=backend)
        assert observed(setup, device) == before
        torch.rand(1, device=device)
        second = setup.objective(backend=backend)
        if device.type == "cpu":
            assert_identical(second, first)
        assert_agree({"value": second[0]}, {"value": first[0]})

    check()


@examples(15)
@given(problems(reduction="mean", **ANY_CRITIC))
def test_the_gradient_is_that_at_the_time_of_the_call(device, problem):
    setup = Setup(problem, device)
    value, _ = setup.objective()
    with torch.no_grad():
        for tensor in (*setup.critic.parameters(), *setup.inputs):
            tensor.add_(1)
    assert_agree(solve(problem, device), setup.differentiated(value))


class Allocations(TorchDispatchMode):
    """Weak references to the memory that ops allocate."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {id(storage) for storage in _storages((args, kwargs))}
        self.storages.update(storage for storage in _storages(result) if id(storage) not in given)
        return result

    def live_bytes(self):
        return sum(storage.nbytes() for storage in self.storages)


def _storages(tree):
    return [leaf.untyped_storage() for leaf in jax.tree.leaves(tree) if isinstance(leaf, torch.Tensor)]


@examples(25)
@given(problems(reduction="mean", detach=True, weight_is_array=False, **ANY_CRITIC))
def test_a_value_holds_one_gradient_the_new_state_and_no_activations(device, problem):
    """The cycle collector is off: memory that waits for it is not free in time for the next step."""
    setup = Setup(problem, device)
    parameters = list(setup.critic.parameters())
    attributes = (value for module in setup.critic.modules() for value in vars(module).values())
    held = [*setup.critic.buffers(), *filter(torch.is_tensor, attributes)]
    state = 0 if problem.loss is None else sum(tensor.nbytes for tensor in held)
    with Allocations():  # torch's lazy imports leave cycles that hold the caller's frames, once
        setup.objective()
    gc.disable()
    try:
        with Allocations() as allocations:
            value = setup.objective()[0]
        assert (
            0 < allocations.live_bytes() <= value.nbytes + state + sum(tensor.nbytes for tensor in parameters)
        )
        value.backward()
        assert all(tensor.grad is None for tensor in setup.inputs)
        if problem.spelling != "closure":
            assert any(tensor.grad is not None for tensor in parameters)
        setup.critic.zero_grad()
        assert allocations.live_bytes() <= value.nbytes + state
    finally:
        gc.enable()
