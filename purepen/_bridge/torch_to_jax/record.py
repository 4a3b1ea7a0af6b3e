"""Run a torch function once and record the differentiable part of it as ATen ops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._bridge.torch_to_jax.functions import FunctionWatch
from purepen._bridge.torch_to_jax.program import AtenProgram
from purepen._bridge.torch_to_jax.recorder import AtenRecorder
from purepen._bridge.torch_to_jax.tracker import Tracker


class Recording(NamedTuple):
    program: AtenProgram
    captured: list[Tensor]
    """What the program reads besides its inputs, in order of first use: the very tensor for one that
    requires grad and was made outside the function, and a copy as it was when read for any other."""
    outputs: list[Tensor]
    """What the function returned, detached."""
    connected: bool
    """Whether any output depends differentiably on any input."""


def record(fn: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    """Runs `fn` for real. Grad mode must be on, and `inputs` must require grad.

    Whatever autograd would not differentiate (random draws, detached values, indices) is computed by
    torch and captured as a constant. If `fn` changes an input, or a parameter that it has already
    read, in place, the program sees the change and the tensor gets its value back.

    Raises:
        UnsupportedCritic: an output needs an op that has no translation, or a value that left torch.
    """
    tracker = Tracker(inputs)
    recorder = AtenRecorder(tracker)
    # A cast that autocast cached earlier would hide the parameter that it came from.
    cache_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with FunctionWatch(tracker), recorder:
            results = list(fn())
        tracker.scope = None
        recorder.check_initialised(results)
        values = [tracker.read(result) for result in results]
        outputs = [result.detach().clone() for result in results]
    finally:
        tracker.close()
        torch.set_autocast_cache_enabled(cache_enabled)
    device = next((tensor.device.type for tensor in (*inputs, *outputs)), "cpu")
    program, captured, connected = tracker.graph.link(values, device)
    return Recording(program, captured, outputs, connected)
