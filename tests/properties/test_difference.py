"""On a smooth critic, the central difference is the exact gradient but for its own small error."""

import jax
from hypothesis import given

from tests.properties import textbook, twins
from tests.properties.checks import DIFFERENCES, assert_agree, examples
from tests.properties.problems import LOSSES, problems
from tests.properties.running import solve

SMOOTH = ("convolution", "linear", "group_norm", "layer_norm", "attention", "SiLU", "GELU", "Tanh")


@examples(60)
@given(problems(palette=(*SMOOTH, "encoder", "average_pool"), losses=(None, *LOSSES)))
def test_the_difference_equals_the_textbook(device, problem):
    found = solve(problem, device, second_derivative="difference")
    assert_agree(found, textbook.solve(problem, device), DIFFERENCES)


@examples(15)
@given(problems(palette=(*SMOOTH, "dropout", "attention_with_dropout", "spectral_norm")))
def test_the_difference_repeats_draws_and_state(device, problem):
    assert_agree(solve(problem, device, second_derivative="difference"), solve(problem, device), DIFFERENCES)


@examples(2)
@given(problems(palette=SMOOTH, reduction="mean", kinds=["r1", "wgan-gp"]))
def test_a_native_twins_difference_equals_torch(device, problem):
    with jax.enable_x64(True):
        found = twins.value_and_grad(problem, second_derivative="difference")
    expected = solve(problem, device)
    assert_agree(found, {name: expected[name] for name in found}, DIFFERENCES)
