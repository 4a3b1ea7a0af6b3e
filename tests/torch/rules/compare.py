"""Compare a function's derivatives under the rules with those of plain torch, and see which rules ran."""

import contextlib
import re
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import purepen
from purepen._torch import arrays
from purepen._torch.rules import table

EAGER = ("grad", "gradient_loss", "penalty")
WAYS = (*EAGER, "vmap")


@contextlib.contextmanager
def rules_reached():
    """The names of the nodes whose rule replaced torch's results, or refused them."""
    reached = set()

    def noting(name, rule):
        def gradients(*args):
            found = NotImplemented
            try:
                return (found := rule.gradients(*args))
            finally:
                reached.update([] if found is None else [name])

        return rule._replace(gradients=gradients)

    with mock.patch.dict(table.RULES, {name: noting(name, rule) for name, rule in table.RULES.items()}):
        table._chosen.cache_clear()
        try:
            yield reached
        finally:
            table._chosen.cache_clear()


def as_if_large():
    """The rules for speed apply to a graph of any size."""
    return mock.patch.object(arrays, "SMALL", 0)


def assert_reached(rule, reached):
    """`rule` is a pattern for a node's name."""
    assert [name for name in reached if re.search(rule, name)], reached


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def derivatives(way, fn, x, *weights):
    """The output, a gradient by `x`, and the gradient of that one's square by `x` and the weights."""
    x, *weights = inputs = [tensor.clone().requires_grad_() for tensor in (x, *weights)]

    def critic(weights, x):
        output = fn(x * 1, *weights)
        slopes = torch.arange(output.numel(), dtype=x.dtype).view(output.shape).cos()
        return (output * slopes).sin().sum().expand(len(x)) / len(x), output.reshape(len(x), -1)

    def loss(scored, gradient):
        return gradient.square().sum(), (scored[1], gradient)

    if way == "penalty":  # whose last pass differs, since no function of the user's sees the gradient
        shown, options = (None, None), {"kind": "r1", "weight": len(x), "detach": False}
        value = purepen.penalty(lambda *args: critic(*args)[0], weights, x, **options)
    elif way in ("gradient_loss", "vmap"):
        options = {"score": lambda scored: scored[0], "method": "vmap" if way == "vmap" else "batch"}
        value, shown = purepen.gradient_loss(critic, weights, x, loss=loss, **options)
    else:
        scored, grad = critic(weights, x), purepen.autograd.grad if way == "grad" else torch.autograd.grad
        value, shown = loss(scored, *grad(scored[0].sum(), x, create_graph=True))
    return [*shown, *torch.autograd.grad(value, inputs, materialize_grads=True)]


def assert_same_to_second_order(fn, x, *weights, rule, ways=WAYS, reference=None, is_large=True):
    """`rule` must run in each of the eager `ways`. Returns the rules that ran under `vmap`.

    With None for `rule`, what is tested is the forward pass, or that torch needs no rule.
    """
    under_vmap = set()
    for way in ways:
        with sdpa_kernel(SDPBackend.MATH):
            rows = [
                derivatives("by hand", reference or fn, rows, *weights)
                for rows in (x.split(1) if way == "vmap" else [x])
            ]
        columns = list(zip(*rows, strict=True))
        expected = [*map(torch.cat, columns[:3]), *map(sum, columns[3:])]
        with rules_reached() as reached, as_if_large() if is_large else contextlib.nullcontext():
            actual = derivatives(way, fn, x, *weights)
        for ours, theirs in zip(actual, expected, strict=True):
            if ours is not None:
                scale = max(theirs.detach().abs().max().item(), 1)
                torch.testing.assert_close(
                    ours, theirs, rtol=0, atol=1e-11 * scale, msg=f"{way}: {{}}".format
                )
        if way == "vmap":
            under_vmap = reached
        elif rule:
            assert_reached(rule, reached)
    return under_vmap


def assert_no_zeros_sent_back(fn, x):
    """The second backward pass of a piecewise-linear function must not run the nodes before it."""
    x, ran = x.clone().requires_grad_(), []
    node = (before := x * 1).grad_fn
    output = fn(before)
    weight = torch.ones_like(output, requires_grad=True)
    with as_if_large():
        (gradient,) = purepen.autograd.grad(output, x, weight, create_graph=True)
    node.register_prehook(ran.append)
    gradient.square().sum().backward()
    assert weight.grad.any()
    assert not ran
