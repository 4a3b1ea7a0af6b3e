import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from purepen._bridge.torch_to_jax.translations import TABLE
from purepen._core.errors import UnsupportedCritic
from tests.bridge.torch_to_jax import compare
from tests.bridge.torch_to_jax.cases import CASES, NUMERICAL
from tests.bridge.torch_to_jax.kernels import KERNELS, with_stand_in


@pytest.mark.usefixtures("exact_kernels")
@pytest.mark.parametrize("name", CASES)
def test_matches_torch_to_second_order(name):
    case = CASES[name]
    inputs = case.inputs()
    if case.reference is NUMERICAL:
        actual = compare.jax_orders(compare.recorded(case.fn, *inputs), inputs, [])
        expected = compare.numerical_orders(case.fn, inputs)
        compare.assert_orders_close(actual[:2], expected[:2], 1e-10)
        # Rounding of about 1e-15 in the gradients, over a step of 1e-5, with a hundredfold margin.
        compare.assert_orders_close(actual[2:], expected[2:], 1e-8)
    else:
        compare.assert_matches_torch(case.fn, *inputs, reference=case.reference)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("convolution")])
def test_the_convolutions_of_other_platforms_match_torch(name):
    case = CASES[name]
    inputs = case.inputs()
    recording = compare.recorded(case.fn, *inputs)
    elsewhere = recording._replace(program=dataclasses.replace(recording.program, device="cuda"))
    expected = compare.torch_orders(case.fn, inputs, [])
    compare.assert_orders_close(compare.jax_orders(elsewhere, inputs, []), expected, 1e-10)


@pytest.mark.usefixtures("explicit_devices")
@pytest.mark.parametrize("op", KERNELS)
def test_a_platforms_own_kernel_matches_its_plain_equivalent(op):
    recording = KERNELS[op]()
    assert op in {step.op for step in recording.program.steps}


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("width", "factor"), [(2, 1.05), (2, 41), (130, 41), (130, 20.5)])
def test_nearest_resizing_rounds_as_each_of_torchs_kernels_does(mode, dtype, width, factor):
    x = compare.normal(1, 1, 2, width, dtype=dtype)
    size = {"scale_factor": (factor, 1)} if factor < 2 else {"size": (int(2 * factor), width)}
    recording = compare.recorded(lambda x: F.interpolate(x, mode=mode, **size), x)
    np.testing.assert_array_equal(compare.replayed(recording, x)[0], recording.outputs[0].cpu())


@pytest.mark.usefixtures("explicit_devices")
def test_dropout_inside_a_fused_attention_kernel_is_refused():
    with pytest.raises(UnsupportedCritic, match="sdpa_kernel"):
        with_stand_in("_scaled_dot_product_flash_attention", lambda q, *_: q * 1, [(1, 1, 2, 2)] * 3, 0.5)


def test_every_translation_has_a_case():
    programs = [compare.recorded(case.fn, *case.inputs()).program for case in CASES.values()]
    with torch.device("cpu"):  # a GPU has other attention kernels
        attention = CASES["fused_attention"]
        programs.append(compare.recorded(attention.fn, *attention.inputs()).program)
    covered = {step.op for program in programs for step in program.steps}
    assert set(TABLE) - covered - set(KERNELS) == set()
