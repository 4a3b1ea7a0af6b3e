"""Every critic that works eagerly is compiled, but for those that are listed here."""

import contextlib

import pytest
import torch

from tests.torch.critics.cases import cases_where
from tests.torch.critics.checks import check

pytestmark = pytest.mark.usefixtures("exact_kernels")

UNCOMPILED = (
    "Python branches on data-if",
    "Packed sequences",
    "Writes to its weights",
    "Batch norm in training mode-cumulative",
    "TorchScript",
    "Backward hooks-full",
    "Activation checkpointing, reentr-sequential",
    "Activation checkpointing, non-re-sequential",
)
if torch.__version__ < "2.9":
    UNCOMPILED += ("MultiheadAttention, TransformerE-encoder",)


@pytest.mark.parametrize(("case", "outcome"), cases_where("batch", "yes"))
def test_critic(case, outcome, graphs, request):
    is_uncompiled = request.node.callspec.id.startswith(UNCOMPILED)
    with pytest.warns(UserWarning, match="runs uncompiled") if is_uncompiled else contextlib.nullcontext():
        check(case, outcome, compile=True)
    assert bool(graphs) != is_uncompiled
