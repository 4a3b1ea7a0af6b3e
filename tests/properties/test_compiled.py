"""`compile=True` equals the oracle. Each example costs a run of Inductor, so there are few."""

import jax
from hypothesis import given

from tests.properties import twins
from tests.properties.checks import assert_agree, examples
from tests.properties.problems import LOSSES, problems
from tests.properties.running import solve


@examples(1)
@given(problems(each=("convolution", "ReLU in place", "group_norm", "GELU"), losses=(*LOSSES, None)))
def test_a_compiled_torch_critic_equals_the_oracle(device, problem):
    assert_agree(solve(problem, device, compile=True), solve(problem, device, backend="jax"))


@examples(2)
@given(problems(palette=twins.TWINNED, reduction="mean"))
def test_a_compiled_twin_equals_torch(device, problem):
    with jax.enable_x64(True):
        assert_agree(solve(problem, device), twins.value_and_grad(problem, compile=True))
