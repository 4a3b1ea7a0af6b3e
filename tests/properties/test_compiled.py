"""`compile=True` equals the oracle. Each example costs a run of Inductor, so there are few."""

import jax
import pytest
from hypothesis import given

from tests import inductor
from tests.properties import twins
from tests.properties.checks import assert_agree, examples
from tests.properties.problems import LOSSES, problems
from tests.properties.running import solve

# Each size gets a new copy of the critic, which compiles again if a function closes over it.
may_compile_again = pytest.mark.filterwarnings("ignore:compile=True keeps compiling")


def assert_agree_at_each_size(problem, device):
    for samples in (problem.samples, 6, 7):
        sized = problem.but(shape=(samples * problem.critic.pack, *problem.shape[1:]))
        assert_agree(solve(sized, device, compile=True), solve(sized, device, backend="jax"))


@may_compile_again
@examples(1)
@given(
    problems(each=("convolution", "ReLU in place", "group_norm", "GELU"), losses=(*LOSSES, None), mask=None)
)
def test_a_compiled_torch_critic_equals_the_oracle_as_the_batch_changes(device, problem):
    assert_agree_at_each_size(problem, device)


@may_compile_again
@examples(8)
@given(problems(losses=(*LOSSES, None), mask=None))
def test_the_traced_engine_equals_the_oracle_as_the_batch_changes(device, problem):
    """Without Inductor. The second size is traced symbolically, and that trace serves the third."""
    with inductor.left_out():
        assert_agree_at_each_size(problem, device)


@examples(2)
@given(problems(palette=twins.TWINNED, reduction="mean"))
def test_a_compiled_twin_equals_torch(device, problem):
    with jax.enable_x64(True):
        assert_agree(solve(problem, device), twins.value_and_grad(problem, compile=True))
