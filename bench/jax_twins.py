"""The sequential workloads written natively in JAX, and the penalty as a JAX user would write it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from torch import nn

import purepen
from bench.harness import Workload
from purepen._core.options import Backend

WORKLOADS = ("tiny", "mlp", "dcgan", "audio")


def steps(work: Workload, *, own_convolutions: bool = False) -> dict[str, Callable[[], list[Array]]]:
    """On a CPU a convolution is slices and a matrix product, unless JAX's own are asked for."""
    device = jax.devices("cpu" if work.real.is_cpu else "gpu")[0]
    tensors = [*work.critic.parameters(), work.real, work.fake, work.alpha]
    *params, real, fake, alpha = (jax.device_put(tensor.detach().cpu().numpy(), device) for tensor in tensors)
    critic = functools.partial(
        _critic, list(work.critic.children()), work.real.is_cpu and not own_convolutions
    )

    def by_hand(params: list[Array], real: Array, fake: Array, alpha: Array) -> Array:
        alpha = alpha.reshape(-1, *[1] * (real.ndim - 1))
        gradient = jax.grad(lambda x: critic(params, x).sum())(alpha * real + (1 - alpha) * fake)
        return ((jnp.linalg.norm(gradient.reshape(len(real), -1), axis=1) - 1) ** 2).mean()

    def ours(params: list[Array], real: Array, fake: Array, alpha: Array, backend: Backend = "jax") -> Array:
        return purepen.penalty(critic, params, real, fake, alpha=alpha, backend=backend)

    def step(penalty: Callable[..., Array]) -> Callable[[], list[Array]]:
        jitted = jax.jit(jax.value_and_grad(penalty))
        return lambda: jax.tree.leaves(jax.block_until_ready(jitted(params, real, fake, alpha)))

    found = {"JAX by hand": step(by_hand), "JAX critic": step(ours)}
    return found | (
        {'backend="torch"': step(functools.partial(ours, backend="torch"))} if own_convolutions else {}
    )


def _critic(layers: list[nn.Module], by_matmul: bool, params: list[Array], x: Array) -> Array:
    remaining = iter(params)
    for layer in layers:
        if isinstance(layer, nn.Linear):
            x = x @ next(remaining).T + next(remaining)
        elif isinstance(layer, nn.Conv1d | nn.Conv2d):
            x = (_conv_by_matmul if by_matmul else _conv)(x, next(remaining), layer)
            x += next(remaining).reshape(-1, *[1] * (x.ndim - 2))
        elif isinstance(layer, nn.LeakyReLU):
            x = jax.nn.leaky_relu(x, layer.negative_slope)
        else:
            x = _PLAIN[type(layer)](x)
    return x


_PLAIN: dict[type, Callable[[Array], Array]] = {
    nn.ReLU: jax.nn.relu,
    nn.Flatten: lambda x: x.reshape(len(x), -1),
    nn.AdaptiveAvgPool1d: lambda x: x.mean(2, keepdims=True),
}


def _conv(x: Array, weight: Array, layer: Any) -> Array:
    return jax.lax.conv_general_dilated(x, weight, layer.stride, [(pad, pad) for pad in layer.padding])


def _conv_by_matmul(x: Array, weight: Array, layer: Any) -> Array:
    """On a CPU, JAX's own convolution is very slow to differentiate twice."""
    x = jnp.pad(jnp.moveaxis(x, 1, -1), [(0, 0), *((pad, pad) for pad in layer.padding), (0, 0)])
    spans = [size - kernel + 1 for size, kernel in zip(x.shape[1:-1], layer.kernel_size, strict=True)]
    taps = [
        jax.lax.slice(
            x,
            (0, *start, 0),
            (len(x), *(a + b for a, b in zip(start, spans, strict=True)), x.shape[-1]),
            (1, *layer.stride, 1),
        )
        for start in itertools.product(*map(range, layer.kernel_size))
    ]
    return jnp.moveaxis(
        jnp.concatenate(taps, -1) @ jnp.moveaxis(weight, 1, -1).reshape(len(weight), -1).T, -1, 1
    )
