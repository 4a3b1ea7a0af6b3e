"""Inductor takes seconds for each graph, so most tests of `compile=True` run the traced graph as it is."""

import contextlib
from unittest import mock

import torch


@contextlib.contextmanager
def left_out():
    """Yields the code of the graphs that would have been compiled."""
    from purepen._torch.compat import dynamo

    def uncompiled(module, *_):
        # As Inductor does: a kernel's result may be laid out otherwise than the tracer predicted.
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default
        module.recompile()
        handed.append(module.code)
        return torch.no_grad()(module)

    handed = []
    forget_compiled_calls()
    try:
        with mock.patch.object(dynamo, "inductor", uncompiled):
            yield handed
    finally:
        forget_compiled_calls()


def forget_compiled_calls():
    from purepen._torch.compiled import call

    call._scripts.clear()
    call._repeatable.clear()
