"""The penalty, as pure functions of `torch.func.grad` and `vmap`. `_jax/definition.py` is its twin.

With this `term`, it is R1. A linear critic's gradient is its weight, so R1 is 3² + 4² and its gradient 2w:

>>> import torch
>>> def r1(w, x):
...     return penalties(lambda x: (x @ w, ()), lambda gradients, _: (gradients**2).sum(1), x).mean(), ()
>>> value, pullback, _ = value_and_pullback(lambda w: r1(w, torch.ones(8, 2)), torch.tensor([3.0, 4.0]))
>>> value.item(), pullback(torch.tensor(1.0))[0].tolist()
(25.0, [6.0, 8.0])
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from torch import Tensor
from torch.func import grad, vjp, vmap

from purepen._core.arrays import Tree
from purepen._core.terms import add_up
from purepen._torch.compat.private import pytree

T = TypeVar("T")


def input_gradient(critic: Callable[..., Tree], x: Tree, *args: Tree) -> tuple[Tree, Tree]:
    """`critic` gives scores and any other output. This gives their sum's gradient by `x`, and that output."""

    def total(x: Tree) -> tuple[Tree, Tree]:
        scores, output = critic(x, *args)
        return add_up([array.sum() for array in pytree.tree_leaves(scores)]), output

    return grad(total, has_aux=True)(x)


def penalties(critic: Callable[..., Tree], term: Callable[[Tree, Tree], T], x: Tree, *args: Tree) -> T:
    """`term` of each sample's own input gradient and output."""
    return term(*vmap(partial(input_gradient, critic), randomness="different")(x, *args))


def value_and_pullback(penalty: Callable[[Tree], tuple[Tensor, Tree]], params: Tree) -> Tree:
    """The penalty, the function that gives its gradient by `params`, and what it returned beside itself."""
    return vjp(penalty, params, has_aux=True)


def per_sample_grads(penalty: Callable[[Tree, Tree], Tensor], params: Tree, samples: Tree) -> Tree:
    """The gradient of each sample's own penalty by `params`."""
    return vmap(grad(penalty), in_dims=(None, 0), randomness="different")(params, samples)
