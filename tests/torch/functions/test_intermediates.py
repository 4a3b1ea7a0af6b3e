"""Custom Functions whose backward uses a value that their forward computed."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._torch.compat import patches
from tests.torch.critics.checks import assert_same, check, unchanged
from tests.torch.critics.functions import BiasAct
from tests.torch.critics.harness import USE_BATCH, Case, op_case, result, textbook

REAL, FAKE, ALPHA = Case("data", nn.Identity).data()


def function(name, forward, backward, setup_context=None):
    methods = {"forward": forward, "backward": backward, "setup_context": setup_context}
    members = {key: staticmethod(method) for key, method in methods.items() if method}
    return type(name, (torch.autograd.Function,), members | {"generate_vmap_rule": bool(setup_context)})


def stashing(name, value, stash, gradient=torch.mul):
    """It keeps `stash(x)` as an attribute."""

    def forward(ctx, x):
        ctx.stash = stash(x)
        return value(x)

    return function(name, forward, lambda ctx, g: gradient(g, ctx.stash))


def normalise(ctx, x):
    variance = x.var(1, correction=0, keepdim=True) + 1e-6
    ctx.save_for_backward(y := (x - x.mean(1, True)) / variance.sqrt(), variance)
    return 2 * y


def normalise_backward(ctx, g):
    y, variance = ctx.saved_tensors
    return 2 * (g - y * (g * y).mean(1, True) - g.mean(1, True)) / variance.sqrt()


def overwrite(ctx, x):
    ctx.slope = x.mul(2).cos_().mul_(2)
    ctx.mark_dirty(x.mul_(2).sin_())
    return x


def with_slope(ctx, x):
    ctx.mark_non_differentiable(slope := x.cos())
    ctx.save_for_backward(slope)
    return x.sin(), slope


def noisy(ctx, x):
    noise = torch.rand_like(x)
    ctx.slope = (x * noise).cos() * noise
    return (x * noise).sin()


def by_slope(ctx, g):
    return g * ctx.slope


Sine = stashing("Sine", torch.sin, torch.cos)
Modern = function(
    "Modern", lambda x: x.sin(), by_slope, lambda ctx, inputs, _: setattr(ctx, "slope", inputs[0].cos())
)
Overwriting, Noisy = function("Overwriting", overwrite, by_slope), function("Noisy", noisy, by_slope)
Norm = function("Norm", normalise, normalise_backward)
Pair = function("Pair", with_slope, lambda ctx, g, _: g * ctx.saved_tensors[0])
Nested = stashing("Nested", torch.sin, lambda x: {"a": [x.cos()]}, lambda g, kept: g * kept["a"][0])
Backwards = stashing("Backwards", torch.sin, torch.cos, lambda g, slope: -g * slope)
REPAIRED = {
    "an attribute": (lambda x: Sine.apply(x), torch.sin),
    "saved tensors": (lambda x: Norm.apply(x), lambda x: 2 * F.layer_norm(x, (4,), eps=1e-6)),
    "setup_context": (lambda x: Modern.apply(x), torch.sin),
    "in place": (lambda x: Overwriting.apply(x * 1), lambda x: (2 * x).sin()),
    "a constant output": (lambda x: Pair.apply(x)[0], torch.sin),
    "in a dict": (lambda x: Nested.apply(x), torch.sin),
    "in a checkpoint": (lambda x: checkpoint(Sine.apply, x, use_reentrant=False), torch.sin),
}


@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 2}, {"compile": True}, {"reduction": "none"}], ids=str
)
@pytest.mark.parametrize("name", REPAIRED)
def test_the_whole_second_derivative(name, options, graphs):
    check(op_case(name, *REPAIRED[name]), "yes", **options)


def test_its_draws_are_repeated():
    critics = [
        op_case("", op).critic()
        for op in (lambda x: Noisy.apply(x), lambda x: (x * torch.rand_like(x)).sin())
    ]
    assert_same(*(purepen.value_and_grad(critic, None, REAL, kind="r1", key=3) for critic in critics))


def test_a_deliberately_different_backward_is_kept():
    reversed_slope = function(
        "Plain",
        lambda ctx, x: ctx.save_for_backward(x) or x.sin(),
        lambda ctx, g: -g * ctx.saved_tensors[0].cos(),
    )
    check(op_case("", lambda x: Backwards.apply(x), reversed_slope.apply), "yes")


def test_under_vmap_it_is_refused_and_each_samples_gradient_is_right():
    ours, plain = (op_case("", op).critic() for op in REPAIRED["setup_context"])
    with pytest.raises(purepen.UnsupportedCritic, match=f"Modern.*{USE_BATCH}"):
        purepen.penalty(ours, None, REAL, kind="r1", method="vmap")
    assert_same(*(purepen.per_sample_grads(critic, None, REAL, kind="r1") for critic in (ours, plain)))


def in_numpy(x):
    return np.cos(x.detach().cpu().numpy())


def drawing_in_numpy(x):
    return x.cos() * x.new_tensor(np.random.default_rng().random(x.shape))


LOSSY = [
    stashing("Foreign", torch.sin, lambda x: x.new_tensor(in_numpy(x))),
    stashing("Array", torch.sin, in_numpy, lambda g, slope: g * g.new_tensor(slope)),
    stashing("Detached", torch.sin, lambda x: x, lambda g, x: g * x.detach().cos()),
    stashing("Unrepeatable", torch.sin, drawing_in_numpy),
]


@pytest.mark.parametrize("lossy", LOSSY, ids=lambda lossy: lossy.__name__)
def test_what_cannot_be_recomputed_is_refused_by_name(lossy):
    critic = op_case("", lambda x: lossy.apply(x)).critic()
    with unchanged(critic), pytest.raises(purepen.UnsupportedCritic, match=f"{lossy.__name__}.*difference"):
        purepen.penalty(critic, None, REAL, kind="r1")


def test_the_remedy_works_and_one_derivative_needs_none():
    ours, plain = (op_case("", op).critic() for op in (lambda x: LOSSY[0].apply(x), torch.sin))
    found = purepen.value_and_grad(ours, None, REAL, kind="r1", second_derivative="difference")
    torch.testing.assert_close(found, purepen.value_and_grad(plain, None, REAL, kind="r1"))
    assert_same(*(purepen.input_gradients(critic, None, REAL) for critic in (ours, plain)))

    def on_a_weight(op):
        return purepen.value_and_grad(lambda w, x: (x @ op(2 * w)).tanh(), REAL[0], REAL, kind="r1")

    assert_same(on_a_weight(lambda w: LOSSY[0].apply(w)), on_a_weight(torch.sin))


def dropping(draw):
    def forward(ctx, x):
        ctx.slope = (draw(x) > 0.5).to(x) * 2
        return x * ctx.slope

    return function("Dropout", forward, by_slope)


def quantised(x):
    return (x * 128).round() / 128


AS_THEY_ARE = {
    "a float mask": stashing("Mask", F.relu, lambda x: (x > 0).to(x)),
    "a mask from NumPy": stashing("Mask", F.relu, lambda x: x.new_tensor(x.detach().cpu().numpy() > 0)),
    "dropout": dropping(torch.rand_like),
    "reversal": function("Reversal", lambda ctx, x: x.view_as(x), lambda ctx, g: -g),
    "straight through": function("Round", lambda ctx, x: x.round(), lambda ctx, g: g),
    "clipped, straight through": stashing("Sign", torch.sign, lambda x: (x.abs() < 0.5).to(x)),
    "a quantised slope": stashing("Quantised", torch.square, lambda x: 2 * quantised(x)),
    "a rounded backward": stashing("Half", torch.sin, lambda x: x, lambda g, x: g * x.bfloat16().cos().to(g)),
    "fused bias and activation": BiasAct,
}


@pytest.mark.parametrize("rows", [3, 10_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", AS_THEY_ARE)
def test_constants_stay_constant(name, dtype, rows):
    fresh = type(name, (AS_THEY_ARE[name],), {})  # so that it is tried on these inputs
    op = (lambda x: fresh.apply(x, x[0].detach())) if "fused" in name else (lambda x: fresh.apply(x))
    data = *torch.randn(2, rows, 4, dtype=dtype), torch.rand(rows, dtype=dtype)
    found = []
    for call in lambda D: purepen.penalty(D, None, *data[:2], alpha=data[2]), lambda D: textbook(D, *data):
        critic = op_case("", op).critic().to(dtype)
        found.append(result(call(critic), critic.parameters()))
    torch.testing.assert_close(*found)


def test_trying_a_function_leaves_nothing_behind():
    calls = torch.zeros(())

    def forward(ctx, x):
        calls.add_(1)
        return x * 2

    counting = function("Counting", forward, lambda ctx, g: 2 * g)
    purepen.penalty(
        lambda w, x: counting.apply(x @ w).sin(), REAL[0].clone().requires_grad_(), REAL, kind="r1"
    )
    assert calls == 1


class Held(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    backward = staticmethod(by_slope)


def test_an_apply_that_is_held_by_name_is_repaired_or_refused():
    case = op_case("", Held.apply, torch.sin, culprit="Held.*afresh")
    check(case, "raises" if patches.APPLY_IS_NATIVE else "yes")


def test_each_mode_and_each_output_of_a_function_is_tried():
    def forward(ctx, x, mode):
        ctx.slope = x.new_tensor(in_numpy(x)) if mode else 1
        return 2 * x, x.sin() if mode else x * 1

    modal = function("Modal", forward, lambda ctx, g, h: (2 * g + h * ctx.slope, None))
    check(op_case("", lambda x: modal.apply(x, 0)[1], torch.clone), "yes")
    check(op_case("", lambda x: modal.apply(x, 1)[1], torch.sin, culprit="Modal"), "raises")


def test_a_function_is_tried_again_once_its_effect_fades_in():
    def forward(ctx, x, gain):
        ctx.slope = 1 + gain * x.cos() if gain else 1.0
        return x + gain * x.sin()

    fading = function("Fading", forward, lambda ctx, g: (g * ctx.slope, None))
    check(op_case("", lambda x: fading.apply(x, 0.0), torch.clone), "yes")
    check(op_case("", lambda x: fading.apply(x, 0.5), lambda x: x + 0.5 * x.sin()), "yes")
