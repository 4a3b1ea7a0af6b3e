"""Norm layers. Running statistics are torch's to update; here they are only read."""

from typing import Any

from jax import lax
from torch import Tensor

from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, along, translates


def _standardise(x: Array, axes: Ints, eps: float) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(axes, keepdims=True) + eps)


def _per_channel(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * along(weight, 1, x.ndim)
    return x if bias is None else x + along(bias, 1, x.ndim)


def _statistics_in_use(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *options: Any) -> list[Any]:
    training, _, eps = options
    return [x, weight, bias, None if training else (mean, var), eps]


@translates(
    "native_batch_norm", "_native_batch_norm_legit.default", "cudnn_batch_norm", prepare=_statistics_in_use
)
def batch_norm(
    out: Out,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running: tuple[Array, Array] | None,
    eps: float,
) -> Array:
    if running is None:
        return _per_channel(_standardise(x, (0, *range(2, x.ndim)), eps), weight, bias)
    mean, var = (along(statistic, 1, x.ndim) for statistic in running)
    return _per_channel((x - mean) * lax.rsqrt(var + eps), weight, bias)


@translates("native_group_norm")
def group_norm(out: Out, x: Array, weight: Array | None, bias: Array | None, *options: Any) -> Array:
    batch, _, _, groups, eps = options
    return _per_channel(_standardise(x.reshape(batch, groups, -1), (2,), eps).reshape(x.shape), weight, bias)


@translates("native_layer_norm")
def layer_norm(
    out: Out, x: Array, shape: Ints, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    x = _standardise(x, tuple(range(-len(shape), 0)), eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@translates("_weight_norm_interface")
def weight_norm(out: Out, direction: Array, length: Array, dim: int) -> Array:
    axes = tuple(axis for axis in range(direction.ndim) if axis != dim)
    return direction * (length * lax.rsqrt((direction * direction).sum(axes, keepdims=True)))
