"""Every derivative rule is reached, and equals the oracle, which uses none of them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import purepen
from purepen._torch.rules.table import RULES
from tests.properties.checks import assert_agree, examples
from tests.properties.critics import PLAIN
from tests.properties.layers import names_of
from tests.properties.problems import problems
from tests.properties.running import solve
from tests.torch.rules.compare import rules_reached

FAMILIES = [
    *((family, rank) for family in ("linear", "pooling") for rank in (3, 4, 5)),
    *((family, 3) for family in ("norm", "attention", "piecewise", "smooth", "in place")),
]
# The oracle compiles once for these, whichever route torch takes.
DIRECT = {"kinds": ["wgan-gp"], "chunk_size": None, "method": "batch"}


@pytest.mark.parametrize(("family", "rank"), FAMILIES)
@examples(1)
@given(data=st.data())
def test_a_family_of_layers_equals_the_oracle_by_every_route(device, family, rank, data):
    problem = data.draw(problems(each=names_of(family), ranks=[rank], **DIRECT))
    expected = solve(problem, device, backend="jax")
    for method in ("batch", "vmap"):
        for large in (False, True):
            assert_agree(solve(problem.but(method=method, large=large), device), expected)


def test_the_generated_layers_reach_every_rule_for_speed(device):
    @examples(1)
    @given(st.data())
    def run(data):
        for rank in (3, 4, 5):
            solve(data.draw(problems(each=PLAIN, ranks=[rank], **DIRECT)).but(large=True), device)

    with rules_reached() as reached:
        run()
    missed = {name for name, rule in RULES.items() if rule.reason in ("speed", "zeros")} - reached
    # The first example pads by reflection, and its attention is a fused kernel's.
    assert [name for name in missed if not name.startswith(("ReplicationPad", "SafeSoftmax"))] == []


def test_large_tensors_take_their_routes_unpatched(device):
    critic = nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8192, 1))
    critic.to(device, torch.float64)
    real = torch.randn(4, 3, 32, 32, dtype=torch.float64, device=device)
    with rules_reached() as reached:
        found = purepen.value_and_grad(critic, None, real, kind="r1")
    assert reached == {"ConvolutionBackward0", "ReluBackward0"}
    expected = purepen.value_and_grad(critic, None, real, kind="r1", backend="jax")
    assert_agree(dict(zip("vg", found, strict=True)), dict(zip("vg", expected, strict=True)))
