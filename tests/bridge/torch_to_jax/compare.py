"""Compares a replayed function with torch's own, in value and to second order."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch

from purepen._bridge.torch_to_jax.record import Recording, record
from purepen._bridge.torch_to_jax.replay import replay


def as_list(result) -> list[torch.Tensor]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    half = tensor.dtype in (torch.float16, torch.bfloat16)
    return (tensor.float() if half else tensor).numpy(force=True)


def normal(*shape: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def recorded(fn: Callable, *inputs: torch.Tensor) -> Recording:
    torch.manual_seed(1)
    return record(lambda: as_list(fn(*inputs)), inputs)


def replayed(recording: Recording, *inputs: torch.Tensor) -> list[np.ndarray]:
    with jax.enable_x64():
        arrays = [[jnp.asarray(to_numpy(t)) for t in group] for group in (inputs, recording.captured)]
        return [np.asarray(result) for result in replay(recording.program, *arrays)]


def _probe(outputs, sin):
    """A scalar that weighs every element differently and gives even a linear op a second derivative."""
    total = 0
    for output in outputs:
        weights = np.cos(np.arange(1, 1 + np.prod(output.shape, dtype=int))).reshape(output.shape)
        total += (sin(output) * (torch.tensor(weights) if sin is torch.sin else weights)).sum()
    return total


def _gradients(scalar, leaves):
    if not scalar.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(scalar, leaves, create_graph=True, materialize_grads=True)


def torch_orders(fn, inputs, parameters):
    torch.manual_seed(1)
    leaves = [*inputs, *parameters]
    with torch.backends.cudnn.flags(enabled=False):  # its RNNs and its sampler have one derivative
        outputs = as_list(fn(*inputs))
    first = _gradients(_probe(outputs, torch.sin), leaves)
    return outputs, first, _gradients(_probe(first, torch.sin), leaves)


def numerical_orders(fn, inputs, step=1e-5):
    """Takes the second order from central differences of torch's first, along the probe's gradient."""

    def gradient(points):
        leaves = [point.detach().requires_grad_() for point in points]
        return torch.autograd.grad(_probe(as_list(fn(*leaves)), torch.sin), leaves)

    first = [each.requires_grad_() for each in gradient(inputs)]
    direction = torch.autograd.grad(_probe(first, torch.sin), first)

    def difference(h):
        ahead, behind = (
            gradient([x + s * d for x, d in zip(inputs, direction, strict=True)]) for s in (h, -h)
        )
        return [(a - b) / (2 * h) for a, b in zip(ahead, behind, strict=True)]

    second = [
        (4 * fine - coarse) / 3 for fine, coarse in zip(difference(step), difference(2 * step), strict=True)
    ]
    return as_list(fn(*inputs)), first, second


def jax_orders(recording, inputs, parameters):
    """Constants are arguments too, as they are in use, or XLA would fold them."""
    position = {id(parameter): len(inputs) + n for n, parameter in enumerate(parameters)}

    def orders(leaves, constants):
        def value(leaves):
            pairs = zip(recording.captured, constants, strict=True)
            captured = [leaves[position[id(t)]] if t.requires_grad else c for t, c in pairs]
            outputs = replay(recording.program, leaves[: len(inputs)], captured)
            return _probe(outputs, jnp.sin), outputs

        def gradient(leaves):
            first, outputs = jax.grad(value, has_aux=True)(leaves)
            return _probe(first, jnp.sin), (outputs, first)

        second, (outputs, first) = jax.grad(gradient, has_aux=True)(leaves)
        return outputs, first, second

    with jax.enable_x64():
        arrays = [[to_numpy(t) for t in group] for group in ([*inputs, *parameters], recording.captured)]
        return jax.jit(orders)(*arrays)


def assert_orders_close(actual, expected, tolerance: float) -> None:
    for order, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        for n, (array, tensor) in enumerate(zip(ours, theirs, strict=True)):
            wanted = to_numpy(tensor)
            assert np.isfinite(wanted).all(), f"the reference is not finite in order {order}, tensor {n}"
            scale = max(1.0, np.abs(wanted).max(initial=0))
            message = f"order {order}, tensor {n}"
            np.testing.assert_allclose(
                array, wanted, rtol=0, atol=tolerance * scale, err_msg=message, strict=True
            )


def assert_matches_torch(
    fn: Callable,
    *inputs: torch.Tensor,
    parameters: Sequence[torch.Tensor] = (),
    reference: Callable | None = None,
    tolerance: float = 1e-10,
) -> Recording:
    """`reference` is a plain equivalent, for an `fn` that torch cannot differentiate twice."""
    parameters = list(parameters)
    recording = recorded(fn, *inputs)
    actual = jax_orders(recording, inputs, parameters)
    assert_orders_close(actual[:1], [recording.outputs], tolerance)
    assert_orders_close(actual, torch_orders(reference or fn, inputs, parameters), tolerance)
    return recording
