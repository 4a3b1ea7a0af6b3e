"""Formulas for the GPU kernels that round something to float32, for the tests that compare float64."""

import contextlib
import functools

import jax
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from purepen._bridge.jax_to_torch import float64, pooling
from purepen._jax.jaxprs import equations


def hardsigmoid(x, inplace=False):
    """The slope of torch's kernel is the float32 nearest to 1/6, whatever the dtype."""
    clamped = F.hardtanh(x, -3, 3)
    return clamped.detach() / 6 + 0.5 + (clamped - clamped.detach()) * 0.1666666716337204


FORMULAS = {
    F.hardsigmoid: hardsigmoid,
    F.hardswish: lambda x, inplace=False: x * F.relu6(x + 3) / 6,
    torch._weight_norm: lambda v, g, dim=0: v * (g / torch.norm_except_dim(v, 2, dim)),
}


class _SpelledOut(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_spelled = func in FORMULAS and args[0].dtype == torch.float64
        return (FORMULAS[func] if is_spelled else func)(*args, **(kwargs or {}))


@functools.cache
def _kernels_round(device):
    one = torch.ones(1, 2, dtype=torch.float64, device=device)
    pairs = (F.hardswish, [one]), (torch._weight_norm, [one, one[:, :1]])
    return any((op(*args) - FORMULAS[op](*args)).abs().max() > 1e-12 for op, args in pairs)


def exact_kernels(device):
    return _SpelledOut() if _kernels_round(device) else contextlib.nullcontext()


def jax_rounds_pooling():
    return jax.config.jax_default_device != "cpu"


def exact_pooling(fn):
    """`fn`, of one JAX array, with `crosscheck`'s max pooling where JAX's rounds its second derivative."""

    def call(x):
        if jax_rounds_pooling() and x.dtype == "float64":
            traced = jax.make_jaxpr(fn)(x)
            if any(map(pooling.is_pooling, equations(traced.jaxpr))):
                return float64.run(traced, x)[0]
        return fn(x)

    return call
