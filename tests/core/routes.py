"""Every way to a value and its gradients, for a function that is written once for both frameworks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from tests import inductor


def namespace(array):
    return torch if isinstance(array, torch.Tensor) else jnp


def draw(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def by_backward(fn, learned, given):
    learned = jax.tree.map(lambda tensor: tensor.detach().requires_grad_(), learned)
    value, aux = fn(learned, *given)
    leaves, structure = jax.tree.flatten(learned)
    gradients = torch.autograd.grad(value.mean(), leaves, materialize_grads=True)
    return value.detach(), jax.tree.unflatten(structure, gradients), aux


def in_torch_func(fn, learned, given):
    gradients, (value, aux) = torch.func.grad_and_value(lambda learned: fn(learned, *given), has_aux=True)(
        learned
    )
    return value, gradients, aux


def in_jax(fn, learned, given):
    def mean(learned, given):
        value, aux = fn(learned, *given)
        return value.mean(), (value, aux)

    with jax.enable_x64(True):
        arrays = jax.tree.map(lambda tensor: jnp.array(tensor.numpy(force=True)), (learned, given))
        gradients, (value, aux) = jax.jit(jax.grad(mean, has_aux=True))(*arrays)
        return jax.tree.map(lambda array: torch.tensor(np.array(array)), (value, gradients, aux))


def _route(run, **options):
    """`fn(learned, *given, **options)` returns a value and `aux`. This gives those and the gradients."""
    return lambda fn, learned, *given: run(functools.partial(fn, **options), learned, given)


WHOLE = {
    "default": _route(by_backward),
    "compile": _route(inductor.left_out()(by_backward), compile=True),
    "oracle": _route(by_backward, backend="jax"),
    "torch.func": _route(in_torch_func),
    "torch.func, oracle": _route(in_torch_func, backend="jax"),
    "JAX": _route(in_jax),
    "JAX, oracle": _route(in_jax, backend="torch"),
}
SPLIT = {
    "vmap": _route(by_backward, method="vmap"),
    "chunks": _route(by_backward, chunk_size=4),
    "chunks, vmap": _route(by_backward, chunk_size=4, method="vmap"),
    "chunks, oracle": _route(by_backward, chunk_size=3, backend="jax"),
    "chunks, torch.func": _route(in_torch_func, chunk_size=4),
    "JAX, vmap": _route(in_jax, method="vmap"),
    "JAX, chunks": _route(in_jax, chunk_size=4),
    "JAX, chunks, vmap, oracle": _route(in_jax, chunk_size=4, method="vmap", backend="torch"),
}
ALL = WHOLE | SPLIT


def over(routes, *, but=()):
    chosen = {name: route for name, route in routes.items() if name not in but}
    return pytest.mark.parametrize("route", chosen.values(), ids=chosen)


def input_gradient(fn, x, score=lambda output: output):
    """By hand, in torch: the output and its scores' gradient, with a graph."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    output = fn(x)
    return output, torch.autograd.grad(score(output).sum(), x, create_graph=True)[0]


by_hand = _route(by_backward)
