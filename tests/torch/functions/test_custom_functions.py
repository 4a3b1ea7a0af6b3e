"""Custom autograd functions: what they close over, and those with no second derivative."""

import pytest
import torch
from torch import nn
from torch.distributions import Dirichlet

import purepen
from tests.torch.critics import functions
from tests.torch.critics.checks import assert_same, check
from tests.torch.critics.control import warmed_up
from tests.torch.critics.functions import Cube, OnceCube, Scale, cube_case
from tests.torch.critics.harness import (
    USE_BATCH,
    Case,
    around,
    float64_by_default,
    op_case,
    quietly,
    result,
    textbook,
    torchscript,
)

REAL, FAKE, ALPHA = Case("data", nn.Identity).data()
METHODS = ("batch", "vmap")


class VmappableScale(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x, scale: x * scale)
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    backward = staticmethod(Scale.backward)


class Reversal(torch.autograd.Function):
    """The identity, with a gradient that is deliberately not the identity's."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -0.5 * dy


@pytest.mark.parametrize("derive", [lambda leaf: leaf, torch.exp], ids=["leaf", "non-leaf"])
@pytest.mark.parametrize(
    ("scale", "options"),
    [
        (Scale.apply, {}),
        (Scale.apply, {"chunk_size": 2}),
        (Scale.apply, {"backend": "jax"}),
        (VmappableScale.apply, {"method": "vmap"}),
    ],
    ids=["batch", "chunks", "jax", "vmap"],
)
def test_a_closed_over_tensor_gets_its_gradient_once(derive, scale, options):
    def run(penalise, scale):
        leaf, calls = torch.linspace(0.5, 2, 4, dtype=torch.float64, requires_grad=True), []
        leaf.register_hook(calls.append)
        tensor = derive(leaf)
        value = penalise(lambda x: (scale(x.sin(), tensor).tanh() * tensor).sum(1))
        return result(value + tensor.sum(), [leaf]), len(calls)

    def ours(critic):
        return purepen.penalty(lambda _, x: critic(x), None, REAL, FAKE, alpha=ALPHA, **options)

    assert_same(run(ours, scale), run(lambda critic: textbook(critic, REAL, FAKE, ALPHA), torch.mul))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("place", ["first", "middle", "last"])
def test_once_differentiable_is_named_and_approx_r1_works(place, method):
    once, twice = (cube_case(function, place).critic() for function in (OnceCube, Cube))
    for function in (purepen.penalty, purepen.value_and_grad):
        with pytest.raises(ValueError, match=r"OnceCube.*approx-r1"):
            function(once, None, REAL, kind="r1", method=method)
    with pytest.raises(ValueError, match=r"OnceCube.*approx-r1"):
        purepen.per_sample_grads(once, None, REAL, kind="r1")
    with pytest.raises(ValueError, match=r"OnceCube.*approx-r1"):
        purepen.critic_loss(once, None, REAL, FAKE, kind="r1", method=method)
    options = {"kind": "approx-r1", "key": 0, "method": method}
    assert_same(*(purepen.value_and_grad(critic, None, REAL, **options) for critic in (once, twice)))


@pytest.mark.parametrize("method", METHODS)
def test_once_differentiable_is_fine_off_the_path_from_the_input(method):
    def build(cube):
        return lambda: around(lambda hidden, bias: hidden * cube(bias), bias=functions.bias())

    check(Case("on a weight", build(OnceCube.apply), build(lambda x: x**3)), "yes", method=method)


def test_once_differentiable_is_fine_for_input_gradients():
    once, twice = (cube_case(function, "middle").critic() for function in (OnceCube, Cube))
    assert_same(*(purepen.input_gradients(critic, None, REAL) for critic in (once, twice)))


def test_torch_s_own_once_differentiable_function_is_named():
    critic = op_case("Dirichlet", lambda hidden: Dirichlet(hidden.exp()).rsample()).critic()
    with pytest.raises(ValueError, match=r"_Dirichlet.*approx-r1"):
        purepen.penalty(critic, None, REAL, kind="r1")


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("method", METHODS)
def test_an_op_without_a_second_derivative_is_named(method):
    critic = op_case("gamma", lambda hidden: torch.distributions.Gamma(hidden.exp(), 1.0).rsample()).critic()
    with pytest.raises(ValueError, match=r"standard_gamma.*approx-r1"):
        purepen.penalty(critic, None, REAL, kind="r1", method=method)


def test_a_deliberately_different_backward_is_followed():
    check(op_case("reversal", lambda hidden: hidden.sin() + Reversal.apply(hidden)), "yes")


def test_crosscheck_names_a_backward_that_is_not_its_forward_s_derivative():
    critic = op_case("custom", lambda hidden: hidden.sin() + Reversal.apply(hidden)).critic()
    report = purepen.crosscheck(critic, None, REAL, kind="r1")
    assert report.rows
    assert not report.ok
    assert "Suspect Reversal" in str(report)


class Rounded(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g)


def reversed_by_a_hook(hidden):
    (hidden := hidden * 1).register_hook(lambda g: -g)
    return hidden


@pytest.mark.parametrize(
    ("op", "culprit", "method"),
    [
        (lambda hidden: Reversal.apply(hidden), "Reversal", "batch"),
        (lambda hidden: Rounded.apply(hidden), "Rounded", "batch"),
        (lambda hidden: Rounded.apply(hidden), "Rounded", "vmap"),
        (reversed_by_a_hook, "hook", "batch"),
    ],
)
def test_the_oracle_refuses_to_train_by_another_gradient(op, culprit, method):
    critic = op_case("custom", lambda hidden: hidden.sin() + op(hidden)).critic()
    with pytest.raises(purepen.UnsupportedCritic, match=f'{culprit}.*backend="torch"'):
        purepen.critic_loss(critic, None, REAL, FAKE, kind=None, backend="jax", method=method)


def test_an_optimised_script_is_right_by_default_and_refused_under_vmap():
    def gate(x):
        return x.tanh() * (2 * x).sigmoid()

    with quietly(), float64_by_default():
        case = op_case("gate", warmed_up(torchscript().script(gate)), gate)
    check(case, "yes")
    with pytest.raises(ValueError, match=USE_BATCH):
        check(case, "yes", method="vmap")


class DoubledInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, g):
        return 2 * g


def test_a_function_may_overwrite_a_view():
    def critic(w, x):
        return DoubledInPlace.apply((x * w)[:, :1])

    assert purepen.penalty(critic, torch.tensor(3.0, requires_grad=True), torch.ones(2, 2), kind="r1") == 36
