"""The same critics written natively in JAX, by hand. They share nothing with the oracle's translations."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from torch import nn

import purepen
from tests.float64 import exact_pooling
from tests.properties.critics import shape_after
from tests.properties.modules import Attention, Checkpointed, Fork, Hardswish, Twice, shaped
from tests.properties.running import cotangent, thresholds

ACTIVATIONS = {
    nn.LeakyReLU: functools.partial(jax.nn.leaky_relu, negative_slope=0.2),
    nn.ReLU: jax.nn.relu,
    nn.SiLU: jax.nn.silu,
    nn.GELU: functools.partial(jax.nn.gelu, approximate=False),
    nn.Tanh: jnp.tanh,
    nn.Sigmoid: jax.nn.sigmoid,
    nn.Softplus: jax.nn.softplus,
    nn.Mish: jax.nn.mish,
    nn.ELU: jax.nn.elu,
    Hardswish: jax.nn.hard_swish,
    nn.Hardtanh: lambda x: jnp.clip(x, -0.7, 1.3),
    nn.Softmax: functools.partial(jax.nn.softmax, axis=1),
}
TWINNED = (
    *("convolution", "linear", "group_norm", "layer_norm", "attention"),
    *("transposed_convolution", "average_pool", "max_pool", "rms_norm", "prelu"),
    *("LeakyReLU in place", "ReLU in place", "SiLU in place"),
    *(module.__name__ for module in ACTIVATIONS),
)
"""The layers that have a twin."""


def solve(problem):
    """As `running.solve`, by `jax.vjp` around the call, under `jit`."""
    arrays = jax.tree.map(jnp.asarray, problem.arrays())

    def objective(params, real, fake, weight):
        options = {**problem.options(), **arrays._replace(real=real, fake=fake)._asdict()}
        options["weight"] = weight if problem.weight_is_array else problem.weight
        if problem.loss is None:
            return purepen.penalty(twin_of(problem.critic), params, **options), {}
        value, stats = purepen.critic_loss(twin_of(problem.critic), params, loss=problem.loss, **options)
        return value, stats._asdict()

    @jax.jit
    def differentiated(*primals):
        value, pull, stats = jax.vjp(objective, *primals, has_aux=True)
        by_params, real, fake, weight = pull(jnp.asarray(cotangent(value), value.dtype))
        inputs = jax.tree.leaves((real, fake, weight if problem.weight_is_array else None))
        return {"value": value, "parameters": by_params, "inputs": inputs, **stats}

    weight = jnp.asarray(problem.weight, problem.dtype)
    with thresholds(problem.large):
        return differentiated(params_of(problem), arrays.real, arrays.fake, weight)


def value_and_grad(problem, **changes):
    """Without `jit`, and scaled as `running.solve` scales it."""
    options = {**problem.options(), **problem.arrays()._asdict(), "weight": problem.weight, **changes}
    del options["reduction"]
    value, gradients = purepen.value_and_grad(twin_of(problem.critic), params_of(problem), **options)
    return {"value": value, "parameters": jax.tree.map(lambda leaf: leaf * cotangent(value), gradients)}


def params_of(problem):
    return jax.device_put(problem.weights())


def twin_of(critic):
    """A function of torch's parameters, by name. The module only says which layers there are."""

    def twin(params, x, labels=None, *, gain=None):
        arrays = {tensor: params[name] for name, tensor in critic.named_parameters()}
        image = x["image"] if isinstance(x, dict) else x
        features = [_apply(body, arrays, image).reshape(len(image), -1) for body in critic.bodies]
        hidden = _apply(critic.hidden, arrays, jnp.concatenate(features, 1))
        if isinstance(x, dict):
            hidden = hidden * _apply(critic.side, arrays, x["side"])
        if labels is not None:
            hidden = hidden * arrays[critic.embedding.weight][labels]
        if gain is not None:
            hidden = hidden * gain[:, None]
        scores = _apply(critic.out, arrays, hidden.reshape(-1, critic.out.in_features))
        return shaped(critic.head, scores, hidden)

    return twin


def _apply(module, arrays, x):
    match module:
        case nn.Sequential():
            return functools.reduce(lambda x, part: _apply(part, arrays, x), module, x)
        case Checkpointed():
            return jax.checkpoint(lambda x: _apply(module.body, arrays, x))(x)
        case Twice():
            return _apply(module.body, arrays, _apply(module.body, arrays, x))
        case Fork():
            a, b = _apply(module.left, arrays, x), _apply(module.right, arrays, x)
            return (
                jnp.concatenate([a, b], 1) if module.join == "cat" else a * b if module.join == "*" else a + b
            )
        case nn.Linear():
            return x @ arrays[module.weight].T + arrays.get(module.bias, 0)
        case nn.Conv1d() | nn.Conv2d() | nn.Conv3d():
            return _convolution(module, arrays, x)
        case nn.ConvTranspose1d() | nn.ConvTranspose2d() | nn.ConvTranspose3d():
            return _transposed_convolution(module, arrays, x)
        case nn.MaxPool1d() | nn.MaxPool2d() | nn.MaxPool3d():
            return _pooled(module, _padded(module, x, -jnp.inf), x, -jnp.inf, lax.max)
        case nn.AvgPool1d() | nn.AvgPool2d() | nn.AvgPool3d():
            counted = _padded(module, jnp.ones_like(x), float(module.count_include_pad))
            total, count = (
                _pooled(module, part, x, 0.0, lax.add) for part in (_padded(module, x, 0.0), counted)
            )
            return total / count
        case nn.RMSNorm():
            squares = (x**2).mean(tuple(range(1, x.ndim)), keepdims=True)
            return x * lax.rsqrt(squares + module.eps) * arrays[module.weight]
        case nn.PReLU():
            return jnp.where(x > 0, x, x * _by_channel(arrays[module.weight], x))
        case nn.GroupNorm():
            z = _standardised(x.reshape(len(x), module.num_groups, -1), module.eps).reshape(x.shape)
            return z * _by_channel(arrays.get(module.weight, 1), x) + _by_channel(
                arrays.get(module.bias, 0), x
            )
        case nn.LayerNorm():
            z = _standardised(x.reshape(-1, math.prod(module.normalized_shape)), module.eps).reshape(x.shape)
            return z * arrays.get(module.weight, 1) + arrays.get(module.bias, 0)
        case Attention():
            return _attention(module, arrays, x)
    return ACTIVATIONS[type(module)](x)


def _by_channel(numbers, x):
    return jnp.reshape(numbers, (-1, *[1] * (x.ndim - 2)))


def _standardised(x, eps):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + eps)


def _convolution(module, arrays, x):
    padding = "SAME" if module.padding == "same" else [(amount, amount) for amount in module.padding]
    y = lax.conv_general_dilated(
        x, arrays[module.weight], module.stride, padding, None, module.dilation, None, module.groups
    )
    return y + _by_channel(arrays.get(module.bias, 0), x)


def _transposed_convolution(module, arrays, x):
    weight, groups = arrays[module.weight], module.groups
    by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    kernel = jnp.flip(by_group.reshape(-1, *by_group.shape[2:]), tuple(range(2, x.ndim)))
    axes = zip(module.kernel_size, module.dilation, module.padding, module.output_padding, strict=True)
    padding = [(step * (taps - 1) - cut, step * (taps - 1) - cut + more) for taps, step, cut, more in axes]
    y = lax.conv_general_dilated(
        x, kernel, [1] * len(padding), padding, module.stride, module.dilation, None, groups
    )
    return y + _by_channel(arrays[module.bias], x)


def _padded(pool, x, value):
    return jnp.pad(x, [(0, 0), (0, 0), *((amount, amount) for amount in pool.padding)], constant_values=value)


def _pooled(pool, padded, x, neutral, join):
    """With `ceil_mode` a last window may stick out, so take some too many and keep as many as torch does."""
    spare = [(0, 0), (0, 0), *((0, step) for step in pool.stride)]
    windows = (1, 1, *pool.kernel_size), (1, 1, *pool.stride), spare
    found = exact_pooling(lambda padded: lax.reduce_window(padded, neutral, join, *windows))(padded)
    return found[tuple(map(slice, shape_after(pool, x.shape)))]


def _attention(module, arrays, x):
    tokens = x.reshape(*x.shape[:2], -1).mT
    parts = _apply(module.project, arrays, tokens).reshape(*tokens.shape[:2], 3, 2, 2)
    logits = jnp.einsum("bqhd,bkhd->bhqk", parts[:, :, 0], parts[:, :, 1]) * (module.scale or 2**-0.5)
    seen = jnp.tri(
        tokens.shape[1], k={None: tokens.shape[1], "causal": 0, "mask": -1}[module.masking], dtype=bool
    )
    weights = jax.nn.softmax(jnp.where(seen, logits, -1e30)) * seen
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, parts[:, :, 2]).reshape(*tokens.shape[:2], 4)
    return x + _apply(module.out, arrays, mixed).mT.reshape(x.shape)
