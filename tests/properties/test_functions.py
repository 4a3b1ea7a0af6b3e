"""The other public functions, against `penalty`, the textbook and the oracle."""

import math

import jax
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import purepen
from tests.properties import textbook, twins
from tests.properties.checks import assert_agree, examples
from tests.properties.critics import PLAIN, STATEFUL
from tests.properties.problems import NAMED_LOSSES, PRIVATE_NAMES, problems
from tests.properties.running import Setup, solve

NAMED_PARAMETERS = st.sampled_from(["module", "dict", "function", "module as params"])
BY_SAMPLE = {
    "reduction": "none",
    "losses": (None, None, *NAMED_LOSSES),
    "kinds": PRIVATE_NAMES,
    "detach": True,
}
NOT_FOR_INPUT_GRADIENTS = ("real", "fake", "alpha", "fake_args", "weight", "reduction", "detach")
ROUTES = [("torch", 20), ("jax", 2)]


@examples(15)
@given(problems(palette=PLAIN + STATEFUL, reduction="mean"), NAMED_PARAMETERS)
def test_value_and_grad_equals_backward(device, problem, spelling):
    setup = Setup(problem.but(spelling=spelling), device)
    value, gradients = setup.call(purepen.value_and_grad, leave_out=["reduction"])
    assert not any(leaf.requires_grad for leaf in (value, *gradients.values()))
    expected = solve(problem, device)
    halved = {name: gradient / 2 for name, gradient in gradients.items()}
    assert_agree(
        {"value": expected["value"], "parameters": expected["parameters"]},
        {"value": value, "parameters": halved},
    )


def per_sample_grads(problem, device, **changes):
    setup = Setup(problem, device)
    return {
        "rows": setup.call(
            purepen.per_sample_grads, leave_out=["reduction", "method"], loss=problem.loss, **changes
        )
    }


@examples(20)
@given(problems(**BY_SAMPLE), NAMED_PARAMETERS)
def test_per_sample_grads_are_the_gradients_of_each_samples_value(device, problem, spelling):
    setup = Setup(problem.but(chunk_size=None), device)
    names, parameters = zip(*setup.critic.named_parameters(), strict=True)
    rows = [
        torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
        for value in setup.objective()[0]
    ]
    expected = {name: torch.stack(parts) for name, *parts in zip(names, *rows, strict=True)}
    assert_agree(per_sample_grads(problem.but(spelling=spelling), device), {"rows": expected})


@examples(2)
@given(problems(palette=twins.TWINNED, spelling="module", **BY_SAMPLE))
def test_per_sample_grads_equal_a_native_twin(device, problem):
    options = {**problem.options(), "loss": problem.loss, "weight": problem.weight}
    del options["reduction"], options["method"]

    @jax.jit
    def rows(params, arrays):
        return purepen.per_sample_grads(twins.twin_of(problem.critic), params, **arrays._asdict(), **options)

    with jax.enable_x64(True):
        expected = rows(twins.params_of(problem), problem.arrays())
    assert_agree(per_sample_grads(problem, device), {"rows": expected})


@pytest.mark.parametrize(("backend", "count"), ROUTES)
def test_input_gradients_equal_autograd(device, backend, count):
    @examples(count)
    @given(problems())
    def check(problem):
        setup = Setup(problem, device)
        x, arrays = setup.arrays.real, setup.arrays
        found = setup.call(purepen.input_gradients, leave_out=NOT_FOR_INPUT_GRADIENTS, x=x, backend=backend)
        assert not any(leaf.requires_grad for leaf in jax.tree.leaves(found))

        with textbook.right_norms():
            output = setup.critic(x, *arrays.args, **arrays.kwargs)
        sum(scores.sum() for scores in jax.tree.leaves((problem.score or (lambda s: s))(output))).backward()
        expected = jax.tree.map(lambda leaf: leaf.grad, x)
        if arrays.mask is not None:
            expected = jax.tree.map(torch.mul, expected, arrays.mask)
        assert_agree({"gradients": found}, {"gradients": expected})

    check()


@pytest.mark.parametrize(("backend", "count"), ROUTES)
def test_path_length_equals_stylegan2(device, backend, count):
    @examples(count)
    @given(
        problems(ranks=(3, 2), tree=False, weight_is_array=False),
        st.sampled_from([0.7, 0.0]),
        st.sampled_from([0.1, 1.0]),
    )
    def check(problem, old_mean, decay):
        ours, theirs = Setup(problem, device), Setup(problem, device)
        images = theirs.critic.bodies[0](theirs.arrays.real)
        noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(problem.seed)).to(images)

        options = {"decay": decay, "noise": noise, "channel_axis": 1, "backend": backend}
        value, mean = purepen.path_length(ours.critic.bodies[0], None, ours.arrays.real, old_mean, **options)

        with textbook.twice_differentiable():
            projected = (theirs.critic.bodies[0](theirs.arrays.real) * noise).sum()
        (g,) = torch.autograd.grad(
            projected / math.sqrt(math.prod(images.shape[2:])), theirs.arrays.real, create_graph=True
        )
        layers = g.shape[1] if g.ndim == 3 else 1
        lengths = torch.linalg.vector_norm(g.flatten(1), dim=1) / math.sqrt(layers)
        new_mean = old_mean + decay * (lengths.mean() - old_mean)
        expected = theirs.differentiated(((lengths - new_mean) ** 2).mean())
        assert_agree({**ours.differentiated(value), "mean": mean}, {**expected, "mean": new_mean})

    check()
