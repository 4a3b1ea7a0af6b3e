"""Every rule and every replacement against torch's own op."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.func import jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

from purepen._torch.forward import normalisation
from purepen._torch.forward.table import REPLACEMENTS

from .cases import CASES, KERNELS
from .harness import (
    Replacing,
    assert_matches_finite_differences,
    assert_same,
    by_func,
    by_vmap,
    flat,
    in_a_batch_of_one,
    leaves,
    natively,
    on_nodes,
    penalty_gradients,
    replaced,
)

pytestmark = [
    pytest.mark.usefixtures("exact_kernels"),
    pytest.mark.filterwarnings("ignore:RNN module weights are not part"),  # each weight is an input
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),  # by torch's forward mode
]


def cases(condition=lambda name, case: True):
    chosen = {name: case for name, case in CASES.items() if condition(name, case)}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


both_ways = pytest.mark.parametrize("way", [on_nodes, by_vmap])

# Their native kernels are no float64 reference: see test_special_cases.py.
TESTED_APART = {
    F.hardsigmoid,
    torch._fake_quantize_learnable_per_tensor_affine,
    torch._fake_quantize_learnable_per_channel_affine,
    *(F.conv1d, F.conv2d, F.conv3d),  # and these only on large inputs: see test_narrow.py
}

# The native kernel shares a tie's gradient out only where it is positive; the rule always does.
TIED_SEGMENTS = [CASES["segments-axis"], CASES["segments-min"]]


def test_every_replacement_has_a_case():
    with Replacing() as mode:
        for case in CASES.values():
            vmap(case.fn)(*case.inputs(1))
        for fn in (
            CASES["grid-fixed"].fn,
            torch.det,
            torch.linalg.det,
            torch.Tensor.det,
        ):
            jvp(fn, *[(torch.randn(2, 2, 3, 3),)] * 2)
    norms = set(normalisation.REPLACEMENTS)  # see forward/test_normalisation.py
    assert set(REPLACEMENTS) - norms - mode.used == TESTED_APART


def test_an_ordinary_forward_pass_is_torchs(device):
    with Replacing() as mode:
        for case in CASES.values():
            case.fn(*leaves(case.inputs()))
    recurrent = {torch.rnn_tanh, torch.rnn_relu, torch.gru, torch.lstm} if device.type == "cuda" else set()
    assert mode.used <= {F.mish, *recurrent}  # in place, it may be on a view


@cases()
def test_the_gradient_is_the_native_one(case):
    assert_same(on_nodes(case.fn, case.inputs()), natively(case.fn, case.inputs()))


@pytest.mark.parametrize("case", KERNELS.values(), ids=KERNELS)
def test_a_kernel_called_directly(case):
    assert_same(on_nodes(case.fn, case.inputs()), natively(case.fn, case.inputs()))
    assert_matches_finite_differences(case)
    assert penalty_gradients(case.fn, [0 * x for x in case.inputs()]).isfinite().all()


@cases()
def test_vmap_of_grad_matches_a_native_loop(case):
    batch = case.inputs(2)
    values, gradients = vmap(replaced(case.fn))(*batch), vmap(lambda *xs: by_func(case.fn, xs))(*batch)
    for row in range(2):
        inputs = [x[row] for x in batch]
        assert_same((values[row], gradients[row]), (case.fn(*inputs), natively(case.fn, inputs)))


@both_ways
@cases(lambda name, case: case.true_gradient)
def test_second_and_third_derivatives_match_finite_differences(case, way):
    assert_matches_finite_differences(case, way)


@cases(lambda name, case: not case.true_gradient)
def test_where_the_gradient_is_not_the_derivative_both_ways_agree(case):
    assert_same(*(penalty_gradients(case.fn, case.inputs(), way) for way in (on_nodes, by_vmap)))


# torch has no forward mode for these, and they are replaced only under `vmap`, if at all.
@cases(lambda name, case: case.true_gradient and not name.startswith(("rrelu-in-place", "grid_sampler")))
def test_forward_mode_over_the_gradient(case):
    inputs, direction = leaves(case.inputs()), case.inputs(seed=1)
    along = on_nodes(case.fn, inputs) @ flat(*direction) + 0 * flat(*inputs).sum()
    expected = flat(*torch.autograd.grad(along, inputs))
    assert_same(jvp(lambda *xs: by_func(case.fn, xs), case.inputs(), direction)[1], expected)


@pytest.mark.parametrize(
    "name",
    [
        *("mish", "normalize", "vector-norm-2.5", "std", "weight-norm", "cdist-2", "pdist-2", "lp-pool-1d"),
        *(
            "embedding-sparse",
            "embedding-frequency",
            "bag-max",
            "segments-mean",
            "multi-margin",
            "ctc",
            "gru",
        ),
        *("grid-2d-bilinear-border-False", "grid-fixed", "det-2", "logaddexp"),
    ],
)
def test_a_trace_without_data_holds_for_other_data(name):
    fn, inputs = CASES[name].fn, CASES[name].inputs(seed=1)
    traced = make_fx(lambda *xs: penalty_gradients(replaced(fn), xs), tracing_mode="fake")(
        *CASES[name].inputs()
    )
    assert_same(traced(*inputs), penalty_gradients(fn, inputs))


@cases(lambda name, case: case.on_meta)
def test_needs_neither_the_host_nor_the_data(case):
    inputs = [x.to("meta") for x in case.inputs()]
    result = in_a_batch_of_one(case.fn)(*inputs)
    assert (result.device.type, result.shape) == ("meta", case.fn(*case.inputs()).shape)


@both_ways
@pytest.mark.parametrize("zeroed", ["all", "negative"])
@cases(lambda name, case: not name.startswith("weight-norm"))
def test_zeros_keep_the_native_gradient_and_a_finite_second_derivative(case, zeroed, way):
    inputs = [x * 0 + 0 if zeroed == "all" else x.relu() for x in case.inputs()]
    gradients, native = way(case.fn, inputs), natively(case.fn, inputs)
    if case is CASES["atan2"] and native.isnan().any():
        pytest.skip("in torch 2.8 even an ordinary backward pass is NaN at the origin")
    if case not in TIED_SEGMENTS:
        assert_same(gradients, native)
    assert penalty_gradients(case.fn, inputs, way).isfinite().all()


def test_importing_the_tables_does_not_import_the_compiler():
    tables = "purepen._torch.rules.table, purepen._torch.forward.table"
    code = f"import sys, {tables}; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
