"""Changes to a problem whose effect on the answer is known without knowing the answer."""

import jax
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.properties.checks import assert_agree, examples
from tests.properties.problems import LOSSES, NAMES, problems
from tests.properties.running import Setup, solve

ANY_LOSS = (None, None, None, *LOSSES)
WITHOUT_NOISE = [name for name in NAMES if name not in ("dragan", "approx-r1")]


@examples(25)
@given(problems(losses=ANY_LOSS, method="batch"))
def test_vmap_equals_batch(device, problem):
    assert_agree(solve(problem.but(method="vmap"), device), solve(problem, device))


@examples(25)
@given(problems(losses=ANY_LOSS, chunk_size=None), st.sampled_from([2, 1, 3, 7]))
def test_chunks_equal_the_whole(device, problem, size):
    assert_agree(solve(problem.but(chunk_size=size), device), solve(problem, device))


@examples(15)
@given(problems(losses=(None, "hinge", "relativistic"), reduction="none"))
def test_the_mean_is_the_mean_of_the_samples_values(device, problem):
    setup = Setup(problem, device)
    assert_agree(
        solve(problem.but(reduction="mean"), device), setup.differentiated(setup.objective()[0].mean())
    )


@examples(15)
@given(problems(kinds=WITHOUT_NOISE, reduction="none", alpha="element", mask=None), st.data())
def test_permuting_samples_permutes_the_values(device, problem, data):
    order = np.roll(data.draw(st.permutations(range(problem.samples))), 1)

    def permuted(array):
        return array.reshape(problem.samples, -1)[order].reshape(array.shape)

    values, _ = Setup(problem, device).objective()
    shuffled, _ = Setup(problem, device, jax.tree.map(permuted, problem.arrays())).objective()
    assert_agree({"values": shuffled}, {"values": values[order]})


def with_scores(problem, device, change):
    """The result for a critic whose every array of scores is changed."""
    score = problem.score or (lambda output: output)
    return solve(problem, device, score=lambda output: jax.tree.map(change, score(output)))


@examples(15)
@given(
    problems(kinds=("r1", "r2", "r1+r2", "zero-gp", "max-gp", "approx-r1"), generated_kinds=False),
    st.sampled_from([-3.0, 0.5, 0.0]),
)
def test_scaling_the_critic_scales_r1_by_the_square(device, problem, factor):
    expected = jax.tree.map(lambda array: factor**2 * array, solve(problem, device))
    assert_agree(with_scores(problem, device, lambda scores: factor * scores), expected)


@examples(15)
@given(problems(), st.sampled_from([-3.0, 0.5]))
def test_a_constant_added_to_the_scores_changes_nothing(device, problem, constant):
    assert_agree(with_scores(problem, device, lambda scores: scores + constant), solve(problem, device))


@examples(15)
@given(problems(losses=ANY_LOSS, reduction="mean", spelling="function"))
def test_torch_func_grad_equals_backward(device, problem):
    setup = Setup(problem, device)
    params = {name: tensor.detach() for name, tensor in setup.critic.named_parameters()}
    gradient = torch.func.grad(lambda params: setup.objective(params=params)[0] / 2)(params)
    assert_agree(solve(problem, device), {"parameters": gradient})


@examples(15)
@given(problems(losses=ANY_LOSS), st.sampled_from([torch.no_grad, torch.inference_mode]))
def test_the_value_needs_no_grad_mode(device, problem, mode):
    setup = Setup(problem, device)
    with mode():
        value, _ = setup.objective()
    assert not value.requires_grad
    assert_agree(solve(problem, device), {"value": value})
