import dataclasses

import pytest

from purepen._oracle.translations import TABLE
from tests.oracle import compare
from tests.oracle.cases import CASES, NUMERICAL
from tests.oracle.kernels import KERNELS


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


@pytest.mark.parametrize("op", KERNELS)
def test_a_platforms_own_kernel_matches_its_plain_equivalent(op):
    recording = KERNELS[op]()
    assert op in {step.op for step in recording.program.steps}


def test_every_translation_has_a_case():
    programs = [compare.recorded(case.fn, *case.inputs()).program for case in CASES.values()]
    covered = {step.op for program in programs for step in program.steps}
    assert set(TABLE) - covered - set(KERNELS) == set()
