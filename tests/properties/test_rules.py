"""Every derivative rule is reached, and equals the oracle, which uses none of them."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import purepen
from purepen._torch import ops
from purepen._torch.rules import table
from purepen._torch.rules.fast import kernels, piecewise
from tests.properties.checks import assert_agree, examples
from tests.properties.critics import PLAIN
from tests.properties.layers import names_of
from tests.properties.problems import problems
from tests.properties.running import solve
from tests.torch.rules.fast.compare import FOR_MERGING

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


def test_the_generated_layers_reach_every_rule(device):
    reached = set()

    @examples(1)
    @given(st.data())
    def run(data):
        for rank in (3, 4, 5):
            solve(data.draw(problems(each=PLAIN, ranks=[rank], **DIRECT)).but(large=True), device)

    with _noting_rules(reached):
        run()
    wanted = {op for op, rule in table.rules_for(2).items() if rule.reason == "speed"}
    wanted -= {
        *FOR_MERGING,
        torch.ops.aten.scaled_dot_product_attention.default,
    }  # only exported graphs use it
    wanted -= {torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d}  # spellings of grid_sample
    assert [op.__name__ for op in wanted - reached] == []


def test_large_tensors_take_their_routes_unpatched(device):
    critic = nn.Sequential(nn.Conv2d(3, 32, 4, 2, 1), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(8192, 1))
    critic.to(device, torch.float64)
    real = torch.randn(4, 3, 32, 32, dtype=torch.float64, device=device)
    by_phase = kernels.Convolution._input_gradient_by_phase
    with (
        mock.patch.object(
            piecewise.PurepenRectifier, "apply", wraps=piecewise.PurepenRectifier.apply
        ) as relu,
        mock.patch.object(
            kernels.Convolution, by_phase.__name__, autospec=True, side_effect=by_phase
        ) as conv,
    ):
        found = purepen.value_and_grad(critic, None, real, kind="r1")
    assert relu.called
    assert conv.called == (device.type == "cpu")
    expected = purepen.value_and_grad(critic, None, real, kind="r1", backend="jax")
    assert_agree(dict(zip("vg", found, strict=True)), dict(zip("vg", expected, strict=True)))


@contextlib.contextmanager
def _noting_rules(reached):
    """Add to `reached` each op whose rule takes a call, rather than leave it to torch."""
    rules_for = table.rules_for

    def noting(op, rule):
        def noted(*args, **kwargs):
            result = rule(*args, **kwargs)
            if result is not NotImplemented:
                reached.add(op)
            return result

        return noted

    @functools.cache
    def noted_rules(order, **options):
        found = rules_for(order, **options)
        return {op: rule._replace(replacement=noting(op, rule.replacement)) for op, rule in found.items()}

    with (
        mock.patch.object(table, "rules_for", noted_rules),
        mock.patch.object(ops, "known", functools.cache(ops.Known)),
    ):
        yield
