"""A torch critic equals its twin, written natively in JAX; and both stay near float64 in float32."""

import jax
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.properties import textbook, twins
from tests.properties.checks import FLOAT32, assert_agree, errors, examples
from tests.properties.critics import PLAIN
from tests.properties.interacting import INTERACTING
from tests.properties.problems import LOSSES, NAMES, problems
from tests.properties.running import solve

# A finite difference of float32 scores loses as many digits as its step has zeros, on any backend.
DIFFERENTIAL = [name for name in NAMES if name != "approx-r1"]


@pytest.mark.parametrize("kind", ["dragan", "approx-r1", "max-gp"])
@examples(1)
@given(data=st.data())
def test_the_kinds_with_array_functions_of_their_own_equal_a_native_twin(device, kind, data):
    problem = data.draw(
        problems(each=["SiLU"], ranks=[2, 3], kinds=[kind], reduction="mean", chunk_size=None)
    )
    with jax.enable_x64(True):
        assert_agree(solve(problem, device), twins.solve(problem))


@examples(2)
@given(problems(palette=INTERACTING + PLAIN, losses=(None, *LOSSES), method="batch", chunk_size=None))
def test_interacting_samples_equal_the_oracle(device, problem):
    assert_agree(solve(problem, device), solve(problem, device, backend="jax"))


@examples(7)
@given(problems(palette=twins.TWINNED, losses=(None, None, None, *LOSSES)))
def test_torch_equals_a_native_twin(device, problem):
    with jax.enable_x64(True):
        assert_agree(solve(problem, device), twins.solve(problem))


@pytest.mark.parametrize("backend", ["torch", "jax", "twin"])
def test_float32_stays_near_float64(device, backend):
    palette = twins.TWINNED if backend == "twin" else PLAIN

    @examples(30 if backend == "torch" else 2)
    @given(problems(palette=palette, kinds=DIFFERENTIAL, losses=(None, *LOSSES[:2])))
    def check(problem):
        single, truth = problem.but(dtype="float32"), textbook.solve(problem, device)
        is_well_conditioned = max(errors(textbook.solve(single, device), truth).values()) <= FLOAT32 / 50
        assume(is_well_conditioned)
        found = twins.solve(single) if backend == "twin" else solve(single, device, backend=backend)
        assert str(found["value"].dtype).endswith("float32")
        assert_agree(found, truth, FLOAT32)

    check()
