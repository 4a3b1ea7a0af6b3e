"""Every rewrite against the op it replaces."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from .cases import CASES
from .harness import (
    REWRITES,
    Rewriting,
    assert_same,
    flat,
    penalty_gradients,
    rewritten,
    score,
    value_and_gradients,
)

pytestmark = [
    pytest.mark.usefixtures("exact_kernels"),
    pytest.mark.filterwarnings("ignore:RNN module weights are not part"),  # each weight is an input
]

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

# Their native kernels are no float64 reference, or have no vmap rule: see test_special_cases.py.
TESTED_APART = {
    F.hardsigmoid,
    torch.ops.aten.scaled_dot_product_attention.default,
    torch.embedding_bag,
    torch.native_channel_shuffle,
    torch._fake_quantize_learnable_per_tensor_affine,
    torch._fake_quantize_learnable_per_channel_affine,
}

# The native kernel shares a tie's gradient out only where it is positive; the rewrite always does.
TIED_SEGMENTS = {"segments-axis", "segments-min"}


def in_a_batch_of_one(fn):
    """``fn`` rewritten, and under ``vmap``, since some rewrites leave every other call to torch."""
    return lambda *inputs: vmap(rewritten(fn))(*(x[None] for x in inputs))[0]


def test_every_entry_has_a_case():
    with Rewriting() as mode:
        for case in CASES.values():
            vmap(case.fn)(*case.inputs(1))
    assert set(REWRITES) - mode.used == TESTED_APART


@every_case
def test_value_and_gradient_are_the_native_ones(case):
    inputs = case.inputs()
    assert_same(value_and_gradients(rewritten(case.fn), inputs), value_and_gradients(case.fn, inputs))


@every_case
def test_vmap_of_grad_matches_a_native_loop(case):
    def scored(*inputs):
        value = rewritten(case.fn)(*inputs)
        return score(value), value

    batch = case.inputs(2)
    gradients, values = vmap(grad(scored, tuple(range(len(batch))), has_aux=True))(*batch)
    for row in range(2):
        expected = value_and_gradients(case.fn, [x[row] for x in batch])
        assert_same((values[row], tuple(g[row] for g in gradients)), expected)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.true_gradient])
def test_second_and_third_derivatives_match_finite_differences(name):
    case = CASES[name]
    fn = in_a_batch_of_one(case.fn)
    point, direction = case.inputs(), case.inputs(seed=1)

    def derivatives(step):
        t = torch.tensor(step, dtype=torch.float64, requires_grad=True)
        found = [score(fn(*(x + t * d for x, d in zip(point, direction, strict=True))))]
        for _ in range(3 if step == 0 else 2):
            found += torch.autograd.grad(found[-1] + 0 * t**4, t, create_graph=True)
        return torch.stack(found).detach()

    step = 1e-6
    numerical = (derivatives(step) - derivatives(-step)) / (2 * step)
    torch.testing.assert_close(derivatives(0.0)[1:], numerical, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.on_meta])
def test_needs_neither_the_host_nor_the_data(name):
    case = CASES[name]
    inputs = [x.to("meta") for x in case.inputs()]
    result = in_a_batch_of_one(case.fn)(*inputs)
    assert (result.device.type, result.shape) == ("meta", case.fn(*case.inputs()).shape)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("weight-norm")])
@pytest.mark.parametrize("zeroed", ["all", "negative"])
def test_zeros_keep_the_native_gradient_and_a_finite_second_derivative(name, zeroed):
    case = CASES[name]
    inputs = [x * 0 + 0 if zeroed == "all" else x.relu() for x in case.inputs()]
    fn = in_a_batch_of_one(case.fn)
    value, gradients = value_and_gradients(fn, inputs)
    native_value, native_gradients = value_and_gradients(case.fn, inputs)
    assert_same(value, native_value)
    if "tan2" in name:  # torch 2.8's own is NaN at the origin
        pairs = zip(native_gradients, gradients, strict=True)
        native_gradients = tuple(torch.where(native.isnan(), ours, native) for native, ours in pairs)
    if name not in TIED_SEGMENTS:
        assert_same(gradients, native_gradients)
    assert flat(*penalty_gradients(fn, inputs)).isfinite().all()


def test_importing_the_table_does_not_import_the_compiler():
    code = "import sys, purepen._torch.rules.table; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
