"""A `loss` or `extra` that differentiates by itself, and training on what it returns as `aux`."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
import torch
import torch._dynamo
from torch import nn
from torch.autograd import grad

import purepen
from tests import inductor
from tests.core.routes import draw
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import torchscript


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(2, 8).double(), nn.Linear(8, 1).double()

    def forward(self, x, shift=0.0):
        return self.outer(torch.tanh(self.inner(x) + shift)), x


def first(output):
    return output[0]


def forgiving(y, x):
    """As PINN libraries write it."""
    if not y.requires_grad:
        return torch.zeros_like(x)
    return grad(y.sum(), x, create_graph=True, allow_unused=True, materialize_grads=True)[0]


def residual(output, g, x, by):
    """The direct use of `x` has a derivative too."""
    once = forgiving(g[:, 0] * x[:, 1] + output[0][:, 0], by)
    return (forgiving(once.square(), by) + once).square().mean() + g.square().mean()


def by_hand(net, x, loss, args=()):
    output = net(x, *args)
    return loss(output, grad(output[0].sum(), x, create_graph=True)[0])


@pytest.mark.parametrize("by", ["x", "returned", "column", "argument", "parameter"])
@pytest.mark.parametrize("computes_x", [False, True])
def test_a_loss_may_differentiate_by_the_callers_own_tensors(by, computes_x):
    net, learned = Field(), [draw(*shape).requires_grad_() for shape in ((6, 2), (6, 1), (6, 8), (1,))]
    points, column, shift, scale = learned

    def step(call):
        x = torch.cat([column * scale, column + points[:, 1:]], 1).sin() if computes_x else points

        def loss(output, g):
            ends = {"x": x, "returned": output[1], "column": column, "argument": shift}
            return residual(output, g, x, ends.get(by, net.inner.weight))

        value = call(x, loss)
        return value, grad(value, [*learned, *net.parameters()], materialize_grads=True)

    assert_same(
        step(lambda x, loss: purepen.gradient_loss(net, None, x, loss=loss, score=first, args=(shift,))[0]),
        step(lambda x, loss: by_hand(net, x, loss, (shift,))),
    )


def test_a_loss_may_differentiate_by_computed_params():
    net, x = Field(), draw(6, 2).requires_grad_()

    def step(call):
        params = {name: 2 * p for name, p in net.named_parameters()}
        value = call(params, lambda output, g: residual(output, g, x, params["inner.weight"]))
        return value, grad(value, [x, *net.parameters()], materialize_grads=True)

    assert_same(
        step(lambda params, loss: purepen.gradient_loss(net, params, x, loss=loss, score=first)[0]),
        step(lambda params, loss: by_hand(lambda x: torch.func.functional_call(net, params, x), x, loss)),
    )


def test_an_unused_input_and_batched_cotangents_are_as_in_torch():
    net, x, unused = Field(), draw(6, 2).requires_grad_(), draw(3).requires_grad_()

    def loss(_, g):
        with pytest.raises(RuntimeError, match="not have been used"):
            grad(g.sum(), [x, unused], retain_graph=True)
        rows = torch.eye(2, dtype=g.dtype)[:, None].expand(2, 6, 2)
        hessian, none = grad(
            g, [x, unused], rows, create_graph=True, allow_unused=True, is_grads_batched=True
        )
        assert none is None
        return hessian.square().mean()

    values = purepen.gradient_loss(net, None, x, loss=loss, score=first)[0], by_hand(net, x, loss)
    assert_same(*((value, grad(value, [x, net.inner.weight])) for value in values))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("by", ["x", "returned", "parameter"])
def test_in_validation_too_and_the_results_are_detached(mode, by):
    net, points, target = Field(), draw(6, 2), draw(6, 2)

    def loss_for(x, target):
        def loss(output, g):
            value = residual(output, g * target, x, {"x": x, "returned": output[1]}.get(by, net.inner.weight))
            return value, g

        return loss

    x = points.clone().requires_grad_()
    expected = [part.detach() for part in by_hand(net, x, loss_for(x, target))]
    with mode():
        x = points.clone().requires_grad_()
        found = purepen.gradient_loss(net, None, x, loss=loss_for(x, target.clone()), score=first)
    assert_same(list(found), expected)
    assert not any(part.requires_grad for part in found)


def test_in_validation_the_points_need_not_require_a_gradient():
    net, x = Field(), draw(6, 2)
    loss = lambda output, g: grad(g[:, 0].sum(), output[1])[0].square().mean()  # noqa: E731
    with torch.no_grad():
        value, _ = purepen.gradient_loss(net, None, x, loss=loss, score=first)
    assert_same(value, by_hand(net, x.requires_grad_(), loss))


CUTS = {"chunk_size": {"chunk_size": 2}, "vmap": {"method": "vmap"}, "backend": {"backend": "jax"}}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
@pytest.mark.parametrize("by", ["x", "returned", "parameter"])
@pytest.mark.parametrize("name", CUTS)
def test_an_option_that_cuts_the_graph_is_named(name, by, mode):
    net, x = Field(), draw(6, 2).requires_grad_()

    def loss(output, g):
        return residual(output, g, x, {"x": x, "returned": output[1]}.get(by, net.inner.weight))

    with mode(), pytest.raises(ValueError, match=rf"{name}.* cuts the graph.*purepen\.autograd\.grad"):
        purepen.gradient_loss(net, None, x, loss=loss, score=first, **CUTS[name])


def scriptable(y, x):
    found = torch.autograd.grad([y.sum()], [x], create_graph=True, allow_unused=True)[0]
    return torch.zeros_like(x) if found is None else found


class Differentiator(nn.Module):
    def forward(self, y, x):
        return scriptable(y, x)


class Teacher(nn.Module):
    def forward(self, x):
        return scriptable(x.sin(), x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
def test_a_derivative_in_torchscript_is_right_or_refused():
    net, points = Field(), draw(6, 2).requires_grad_()
    function, module, teacher = map(torchscript().script, (scriptable, Differentiator(), Teacher()))

    def step(call, derivative, **options):
        x = points.sin()
        value = call(x, lambda _, g: (derivative(g, x) - teacher(g)).square().mean(), **options)
        return value, grad(value, [points, net.inner.weight])

    def ours(x, loss, **options):
        return purepen.gradient_loss(net, None, x, loss=loss, score=first, **options)[0]

    assert_same(step(ours, function), step(lambda x, loss: by_hand(net, x, loss), function))
    with pytest.raises(ValueError, match="chunk_size cuts the graph"):
        step(ours, function, chunk_size=2)
    with pytest.raises(ValueError, match=r"TorchScript module.*unscripted"):
        step(ours, module)


def test_a_derivative_on_another_thread_is_right_or_refused():
    net, x = Field(), draw(6, 2).requires_grad_()

    def on_a_thread(y, end):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(grad, y.sum(), end, create_graph=True, materialize_grads=True).result()[0]

    def ours(loss, **options):
        return purepen.gradient_loss(net, None, x, loss=loss, score=first, **options)[0]

    def by_returned(output, g):
        return on_a_thread(g, output[1]).square().mean()

    def beside_the_network(_, g):
        return (g - on_a_thread(x.sin(), x)).square().mean()

    for loss in (by_returned, beside_the_network):
        assert_same(*((v, grad(v, [x, net.inner.weight])) for v in (ours(loss), by_hand(net, x, loss))))
    with pytest.raises(ValueError, match=r"another thread.*calling one"):
        ours(lambda _, g: on_a_thread(g, x).square().mean())
    with pytest.raises(ValueError, match="another thread"):
        ours(by_returned, chunk_size=2)


@pytest.mark.parametrize("by", ["x", "returned"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
@pytest.mark.filterwarnings("ignore:compile=True")
@inductor.left_out()
def test_compiled_code_never_drops_the_link_to_the_callers_points(by, mode):
    net, x = Field(), draw(6, 2).requires_grad_()
    loss = lambda output, g: residual(output, g, x, x if by == "x" else output[1])  # noqa: E731
    try:
        with mode():
            found = purepen.gradient_loss(net, None, x, loss=loss, score=first, compile=True)[0]
    except purepen.UnsupportedCritic as refusal:
        found = str(refusal)
    if isinstance(found, str):
        assert "compile=True" in found
    else:
        assert_same(found.detach(), by_hand(net, x, loss).detach())


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="Dynamo is too old")
@inductor.left_out()
def test_a_loss_that_uses_only_the_returned_input_compiles():
    net, x = Field(), draw(6, 2).requires_grad_()
    loss = lambda output, g: residual(output, g, output[1], output[1])  # noqa: E731
    values = (
        purepen.gradient_loss(net, None, x, loss=loss, score=first, compile=True)[0],
        by_hand(net, x, loss),
    )
    assert_same(*((value, grad(value, [x, net.inner.weight])) for value in values))


def test_detach_float16_and_inference_mode_are_named_too():
    net, x, shift = Field(), draw(6, 2).requires_grad_(), draw(6, 8).requires_grad_()

    def call(x, by, **options):
        purepen.gradient_loss(net, None, x, loss=lambda *a: residual(*a, x, by), score=first, **options)

    with pytest.raises(ValueError, match="detach=True"):
        call(x, x, detach=True)
    with pytest.raises(ValueError, match="detach_args=True"):
        call(x, shift, args=(shift,), detach_args=True)
    with torch.inference_mode(), pytest.raises(ValueError, match="inference mode"):
        call(x, made := shift.clone().requires_grad_(), args=(made,))
    net.float()
    with torch.autocast(x.device.type, torch.float16), pytest.raises(ValueError, match="float16"):
        call(x.float(), x)


def test_backward_in_the_loss_is_refused_where_it_would_miss_x():
    x = draw(6, 2).requires_grad_()
    with pytest.raises(ValueError, match=r"loss calls backward\(\)"):
        purepen.gradient_loss(Field(), None, x, loss=lambda _, g: g.sum().backward(), score=first)


def test_in_chunks_a_loss_may_still_differentiate_what_it_computed_itself():
    net, x, edge = Field(), draw(6, 2).requires_grad_(), draw(3, 2).requires_grad_()

    def loss(_, g):
        unit = g / g.norm()
        return forgiving(net(edge)[0], edge).square().mean() + forgiving(unit**3, unit).mean()

    values = (
        purepen.gradient_loss(net, None, x, loss=loss, score=first, chunk_size=2)[0],
        by_hand(net, x, loss),
    )
    assert_same(*((value, grad(value, [x, edge, net.inner.weight])) for value in values))


def test_extra_may_balance_by_parameter_gradients_but_not_in_chunks():
    net, x = Field(), draw(6, 2)

    def balanced(output, _=None):
        term = output[0].square().mean()
        return term / forgiving(term, net.outer.weight).norm()

    options = {"kind": None, "loss": None, "extra": balanced, "score": first}
    values = purepen.critic_loss(net, None, x, **options)[0], balanced(net(x))
    assert_same(*((value, grad(value, net.inner.weight)) for value in values))
    with pytest.raises(ValueError, match=r"extra takes a derivative.*chunk_size"):
        purepen.critic_loss(net, None, x, chunk_size=2, **options)


def test_extra_may_differentiate_one_output_by_another():
    net = Field()
    real, fake = torch.randn(2, 6, 2, dtype=torch.float64)

    def critic(x):
        features = net.inner(x).tanh()
        return net.outer(features).sin(), features

    def extra(real_output, fake_output):
        return forgiving(*real_output).square().sum()

    total, _ = purepen.critic_loss(
        critic, None, real, fake, loss=None, kind="r1", weight=0.0, score=first, extra=extra
    )
    by_hand = extra(critic(real), None)
    assert_same(*([value, *grad(value, list(net.parameters()))] for value in (total, by_hand)))


def test_a_loss_of_scores_may_differentiate_where_the_passes_would_merge():
    net, (real, fake) = (
        nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 1)).double(),
        draw(2, 512, 64),
    )

    def balanced(real, fake):
        term = (real - fake).square().mean()
        return term / forgiving(term, net[2].weight).norm()

    ours = purepen.critic_loss(net, None, real, fake, kind="r1", extra=balanced)[0]
    theirs = purepen.critic_loss(net, None, real, fake, kind="r1")[0] + balanced(net(real), net(fake))
    assert_same(*((value, grad(value, net[0].weight)) for value in (ours, theirs)))

    penalty = purepen.penalty(net, None, real, kind="r1")
    expected = penalty + balanced(net(real), net(fake))
    expected = expected, grad(expected, net[0].weight)
    for options in ({"loss": None, "extra": balanced}, {"loss": balanced}, {"loss": balanced}):
        total = purepen.critic_loss(net, None, real, fake, kind="r1", **options)[0]
        assert_same((total, grad(total, net[0].weight)), expected)


ROUTES = {"default": {}, "compile": {"compile": True}} | CUTS
REMEDY = re.escape("purepen.autograd.grad")


def rendering(output, g):
    return g.square().mean(), {"image": g * output[0], "logged": g.detach(), "count": (g > 0).sum()}


@pytest.mark.parametrize("name", ROUTES)
@inductor.left_out()
def test_training_on_aux_raises_and_the_rest_of_it_is_constant(name):
    net, x = Field(), draw(6, 2)
    for _ in range(2):  # compiled code is called in another way the second time
        total, aux = purepen.gradient_loss(net, None, x, loss=rendering, score=first, **ROUTES[name])
        assert_same(aux["image"].detach(), by_hand(net, x.clone().requires_grad_(), rendering)[1]["image"])
        with pytest.raises(RuntimeError, match=REMEDY):
            grad(total + aux["image"].sum(), net.inner.weight)
        with pytest.raises(RuntimeError, match=REMEDY):
            aux["image"].sum().backward()
        assert not aux["logged"].requires_grad
        (total * aux["logged"].sum() * aux["count"]).backward()


@pytest.mark.parametrize("name", ROUTES)
@inductor.left_out()
def test_validation_of_points_that_require_a_gradient_under_each_option(name):
    net, x = Field(), draw(6, 2).requires_grad_()
    with torch.no_grad():
        total, aux = purepen.gradient_loss(net, None, x, loss=rendering, score=first, **ROUTES[name])
    assert [total.requires_grad, aux["image"].requires_grad] == [False, False]
    assert_same((total, aux), jax.tree.map(torch.detach, by_hand(net, x, rendering)))


def test_aux_raises_even_if_the_total_trains_nothing():
    colour = nn.Linear(2, 3).double()
    loss = lambda _, g: (g.detach().sum(), colour(g))  # noqa: E731
    _, image = purepen.gradient_loss(lambda x: x.sin().sum(1), None, draw(6, 2), loss=loss)
    with pytest.raises(RuntimeError, match=REMEDY):
        image.sum().backward()


def test_stats_aux_raises_too_and_the_other_stats_are_detached():
    extra = lambda real, fake: (real[0].mean(), fake[0])  # noqa: E731
    _, stats = purepen.critic_loss(Field(), None, draw(6, 2), draw(6, 2), score=first, extra=extra)
    assert not any(t.requires_grad for t in (stats.loss, stats.extra, stats.real_scores, stats.penalty))
    with pytest.raises(RuntimeError, match=REMEDY):
        stats.aux.sum().backward()


def test_unrolled_descent_raises_and_is_right_in_torch_func_in_jax_and_by_the_remedy():
    w, start = draw(2, 3).requires_grad_(), draw(6, 2)

    def unrolled(w, x, tanh=torch.tanh, **options):
        total = 0
        for _ in range(2):
            descend = lambda _, g, x=x: (((x - g) ** 2).mean(), x - g)  # noqa: E731
            value, x = purepen.gradient_loss(lambda w, x: tanh(x @ w), w, x, loss=descend, **options)
            total = total + value
        return total

    x, total = start.clone().requires_grad_(), 0
    for _ in range(2):
        x = x - purepen.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)[0]
        total = total + x.square().mean()
    (expected,) = grad(total, w)

    with pytest.raises(RuntimeError, match=REMEDY):
        grad(unrolled(w, start), w)
    assert_same(torch.func.grad(unrolled)(w.detach(), start), expected)
    with pytest.raises((RuntimeError, ValueError), match=f"{REMEDY}|closes over"):
        torch.func.grad(unrolled)(w.detach(), start, backend="jax")
    with jax.enable_x64(True):
        in_jax = jax.grad(unrolled)(*(jnp.asarray(t.tolist()) for t in (w, start)), jnp.tanh)
    assert_same(torch.tensor(in_jax.tolist(), dtype=w.dtype), expected)


def hooked(computed=False):
    """Points whose second coordinate is fixed, as some atoms of a molecule are."""
    leaf = draw(6, 2).requires_grad_()
    x = 2 * leaf if computed else leaf
    x.register_hook(lambda g: g * g.new_tensor([1.0, 0.0]))
    return leaf, x


def squares(_, g):
    return g.square().sum()


@pytest.mark.parametrize("computed", [False, True], ids=["a leaf", "computed"])
@pytest.mark.parametrize("laplacian", [False, True])
def test_a_hook_on_x_acts_on_the_input_gradient(computed, laplacian):
    net, (leaf, x) = Field(), hooked(computed)
    loss = (lambda _, g: forgiving(g.square(), x).square().sum()) if laplacian else squares
    totals = purepen.gradient_loss(net, None, x, loss=loss, score=first)[0], by_hand(net, x, loss)
    assert_same(*([total, *grad(total, [leaf, net.inner.weight], retain_graph=True)] for total in totals))


def test_a_hook_on_x_that_comes_later_is_not_compiled_away():
    net, (_, x) = Field(), hooked()
    options = {"loss": squares, "score": first, "compile": True}
    with inductor.left_out():
        for _ in range(2):
            purepen.gradient_loss(net, None, x.detach().requires_grad_(), **options)
        with pytest.warns(UserWarning, match="input has a gradient hook"):
            assert_same(purepen.gradient_loss(net, None, x, **options)[0], by_hand(net, x, squares))


@pytest.mark.parametrize("options", [{"chunk_size": 2}, {"method": "vmap"}, {"backend": "jax"}], ids=str)
def test_an_option_that_would_skip_a_hook_on_x_raises(options):
    with pytest.raises(purepen.UnsupportedCritic, match="gradient hook"):
        purepen.gradient_loss(Field(), None, hooked()[1], loss=squares, score=first, **options)
