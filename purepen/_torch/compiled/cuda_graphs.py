"""`compile="reduce-overhead"`: compiled code as a CUDA graph. Dynamo's guards still run at each call.

A graph reads parameters where they lie, and copies of the other inputs. Its results are copied out at once,
so all of a device's graphs can share one pool of memory.
"""

import collections
import functools
import threading
import warnings
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, cuda, nn
from torch.fx import GraphModule, Node

from purepen._core.errors import warn
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.compat import dynamo, messages
from purepen._torch.settings import collector_off, ensuring

MOST_GRAPHS, _MOST_COUNTED = 16, 4096
_graphs: collections.OrderedDict[Hashable, "_Graph"] = collections.OrderedDict()
_lock = threading.RLock()
_last_streams: dict[torch.device, cuda.Stream] = {}
_capture_stream = functools.cache(lambda device: cuda.Stream(device))


class Graphed:
    """`code`, which is replayed once it has run twice on the same sizes and parameters."""

    def __init__(self, code: Function, traced: GraphModule, device: torch.device) -> None:
        self._code, self._device = code, device
        self._uses_host = any(_varies_on_host(node, device) for node in traced.graph.nodes)
        self._is_unfit, self._runs, self._captures = False, collections.Counter[Hashable](), 0

    def __call__(self, *inputs: Argument) -> Sequence[Argument]:
        if self._is_unfit or xp.is_capturing(self._device):
            return self._code(*inputs)
        key = self, dynamo.cudnn_settings(), *map(_fixed_by_a_graph, inputs)
        with _lock, torch.no_grad(), cuda.device(self._device):
            if graph := _graphs.get(key):
                _graphs.move_to_end(key)
                return graph.replay(inputs)
            if len(self._runs) > _MOST_COUNTED:
                self._runs.clear()
            self._runs[key[1:]] += 1
            # A capture is slow, so where sizes or addresses never settle, captures grow ever rarer.
            if self._runs[key[1:]] < 2 << self._captures // MOST_GRAPHS:
                return self._code(*inputs)
            results, waited = self._watched(inputs)
            self._is_unfit = waited or self._uses_host
            if self._is_unfit:
                warn('compile="reduce-overhead" makes no CUDA graph of a critic whose passes need the CPU.')
                return results
            _graphs[key], self._captures = _Graph(self._code, inputs, self._device), self._captures + 1
            del self._runs[key[1:]]
            if len(_graphs) > MOST_GRAPHS:
                _graphs.popitem(last=False)
            return results

    def _watched(self, inputs: Sequence[Argument]) -> tuple[Sequence[Argument], bool]:
        """The results, and whether the host waited for the device, which would wreck a capture."""

        def run() -> Sequence[Argument]:
            cuda.set_sync_debug_mode("warn")
            return self._code(*inputs)

        with warnings.catch_warnings(record=True, action="always") as said:
            results = ensuring(run, functools.partial(cuda.set_sync_debug_mode, cuda.get_sync_debug_mode()))
        return results, any(messages.is_about_waiting(warning.message) for warning in said or ())


class _Graph:
    def __init__(self, code: Function, inputs: Sequence[Argument], device: torch.device) -> None:
        self._graph, self._device = cuda.CUDAGraph(), device
        copied = {n: t for n, t in enumerate(inputs) if isinstance(t, Tensor) and type(t) is not nn.Parameter}
        own = {n: t.new_empty_strided(t.shape, t.stride()) for n, t in copied.items()}
        self._slots = {n: _memory_of(t) for n, t in own.items()}
        pool = next((other._graph.pool() for other in _graphs.values() if other._device == device), None)
        capture = cuda.graph(self._graph, pool, _capture_stream(device), capture_error_mode="thread_local")
        # A capture that fails does not put the stream back, and freeing a graph during one would spoil it.
        with cuda.stream(cuda.current_stream()), collector_off(), capture:
            self._results = code(*[own.get(n, value) for n, value in enumerate(inputs)])

    def replay(self, inputs: Sequence[Argument]) -> list[Argument]:
        stream = cuda.current_stream()
        if (last := _last_streams.get(self._device, stream)) != stream:
            stream.wait_stream(last)
        _last_streams[self._device] = stream
        dynamo.copy_all([(slot, _memory_of(inputs[n])) for n, slot in self._slots.items()])
        self._graph.replay()
        results = [torch.empty_like(t) if isinstance(t, Tensor) else t for t in self._results]
        dynamo.copy_all([pair for pair in zip(results, self._results, strict=True) if pair[0] is not pair[1]])
        return results


def _fixed_by_a_graph(value: Argument) -> Hashable:
    if type(value) is nn.Parameter:
        return value.data_ptr()
    return (value.shape, value.stride()) if isinstance(value, Tensor) else value


def _memory_of(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last. An expanded tensor cannot be written to."""
    if tensor.is_contiguous():
        return tensor
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1,), (1,))


def _varies_on_host(node: Node, device: torch.device) -> bool:
    """Whether a graph would freeze a tensor of the CPU's. Constant numbers, such as attention's, are safe."""
    value, tags = node.meta.get("val"), getattr(node.target, "tags", ())
    if not isinstance(value, Tensor) or value.device == device or value.is_meta:
        return False
    return node.op == "placeholder" or value.ndim > 0 or torch.Tag.nondeterministic_seeded in tags
