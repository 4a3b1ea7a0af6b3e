"""Every critic that works eagerly is compiled, but for those that are listed here."""

import contextlib
import dataclasses

import pytest

import purepen
from tests.torch.critics.cases import cases_where
from tests.torch.critics.checks import check

pytestmark = pytest.mark.usefixtures("exact_kernels")

REFUSED = (
    "Python branches on data-if",
    "Packed sequences",
    "Writes to its weights",
    "Batch norm in training mode-cumulative",
)
UNCOMPILED = ("TorchScript", "Backward hooks-full")


@pytest.mark.parametrize(("case", "outcome"), cases_where("batch", "yes"))
def test_critic(case, outcome, graphs, request):
    name = request.node.callspec.id
    if name.startswith(REFUSED):
        expected = pytest.raises(purepen.UnsupportedCritic, match="compile=True")
    elif name.startswith(UNCOMPILED):
        expected = pytest.warns(UserWarning, match="runs uncompiled")
    else:
        expected = contextlib.nullcontext()
    with expected:
        check(dataclasses.replace(case, batch_norm=False) if name in REFUSED else case, outcome, compile=True)
    assert bool(graphs) != name.startswith(REFUSED + UNCOMPILED)
