"""What `cuda_graphs.py` uses of `torch.cuda`, on a CPU.

As on a GPU, a capture computes and draws nothing, and a replay runs no Python: it repeats the kernels on the
memory that they had. It also spoils the results of the other graphs in its pool.
"""

import contextlib
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.allocated, self.sharing = [], [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        read = {t.untyped_storage().data_ptr() for t in tensors((args, kwargs))}
        if not op.is_view:
            self.kernels.append(
                (op, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {})), result)
            )
            self.allocated += [t for t in tensors(result) if t.untyped_storage().data_ptr() not in read]
        return result

    def pool(self):
        return self.sharing

    def spoil(self):
        for tensor in self.allocated:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

    def replay(self):
        for graph in self.sharing:
            graph.spoil()
        for op, args, kwargs, result in self.kernels:
            for old, new in zip(tensors(result), tensors(op(*args, **kwargs)), strict=True):
                old.copy_(new)


class Cuda:
    CUDAGraph, Stream, device, stream = Graph, str, contextlib.nullcontext, contextlib.nullcontext
    sync_mode = 0

    def current_stream(self):
        return "the only one"

    def get_sync_debug_mode(self):
        return self.sync_mode

    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode

    def wait(self):
        if self.sync_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        graph.sharing = pool or []
        graph.sharing.append(graph)
        with torch.random.fork_rng([]), graph:
            yield
        graph.spoil()
