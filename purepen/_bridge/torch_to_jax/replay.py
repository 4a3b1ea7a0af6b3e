"""Evaluate a recorded program with JAX, so that JAX alone differentiates it."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from purepen._bridge.torch_to_jax.program import TENSOR, AtenCall, AtenProgram, Spec
from purepen._bridge.torch_to_jax.translations import TABLE, Out
from purepen._core.errors import UnsupportedCritic

_DTYPES = {torch.float64: jnp.float64, torch.complex128: jnp.complex128}


def replay(
    program: AtenProgram, inputs: Sequence[jax.Array], captured: Sequence[jax.Array]
) -> list[jax.Array]:
    """The program's outputs: a pure function of the arrays, differentiable to any order.

    Each result has the dtype that it had in torch, except that half precision is computed as float32.
    """
    values: list[jax.Array | AtenCall] = [*inputs, *captured]
    for step in program.steps:
        values += _evaluate(step, (_read(values[number]) for number in step.reads), program.device)
    return [_read(values[number]) for number in program.outputs]


def _read(value: jax.Array | AtenCall) -> jax.Array:
    if isinstance(value, AtenCall):
        raise UnsupportedCritic(
            f"The critic uses an auxiliary result of aten.{value.op}, which has no JAX translation. "
            'Write that step with other torch operations, or use backend="torch".'
        )
    return value


def _evaluate(step: AtenCall, operands: Iterator[jax.Array], device: str) -> list[jax.Array | AtenCall]:
    """The step's results, with the step itself in place of any that its translation leaves out."""
    args = _thaw(step.args, operands)
    shape, dtype = next(spec for spec in step.results if spec is not None)
    out = Out(shape, _jax_dtype(dtype), dtype, device, next(operands, None))
    is_empty = 0 in shape and len(step.results) == 1
    returned = jnp.zeros(shape, out.dtype) if is_empty else TABLE[step.op].function(out, *args)
    results = list(returned) if isinstance(returned, (list, tuple)) else [returned]
    results += [None] * (len(step.results) - len(results))
    return [
        step if result is None or spec is None else _conform(result, spec, step)
        for result, spec in zip(results, step.results, strict=True)
    ]


def _thaw(arg: Any, operands: Iterator[jax.Array]) -> Any:
    if arg is TENSOR:
        return next(operands)
    return tuple([_thaw(item, operands) for item in arg]) if type(arg) is tuple else arg


def _jax_dtype(dtype: torch.dtype) -> Any:
    return _DTYPES.get(dtype, jnp.complex64 if dtype.is_complex else jnp.float32)


def _conform(result: jax.Array, spec: Spec, step: AtenCall) -> jax.Array:
    shape, dtype = spec
    if result.shape != shape:
        raise AssertionError(f"aten.{step.op}{step.args} gave shape {shape}, its translation {result.shape}")
    return result.astype(_jax_dtype(dtype))
