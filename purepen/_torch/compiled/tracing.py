"""Trace and compile a function of tensors, within Dynamo's backend."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat import dynamo, messages
from purepen._torch.compiled.causes import Uncompilable
from purepen._torch.settings import autocast_off, collector_off

aten = torch.ops.aten
_CONVOLUTIONS = aten.convolution.default, aten.convolution_backward.default


def fakes_for(module: GraphModule, *, is_fixed: bool) -> list[Argument]:
    """Fake inputs with symbolic sizes and numbers; or with their values, which Dynamo then guards."""

    def number(value: Argument) -> Argument:
        return int(value) if is_fixed and isinstance(value, torch.SymInt) else value

    def like(t: Tensor) -> Tensor:
        shape, strides = [*map(number, t.shape)], [*map(number, t.stride())]
        return torch.empty_strided(shape, strides, dtype=t.dtype, device=t.device)

    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    with dynamo.fake_mode():
        return [like(t) if isinstance(t, Tensor) else number(t) for t in examples]


def is_symbolic(fakes: Sequence[Argument]) -> bool:
    return any(isinstance(fake, torch.SymInt) for fake in fakes)


def traced(fn: Function, fakes: list[Argument]) -> GraphModule:
    table: Argument = {
        aten.mm.default: _outer_product,
        dynamo.weight_norm_backward: _weight_norm_backward,
        dynamo.lazy_zeros: torch.zeros,  # the derivative of `sgn`, with which fake tensors cannot compute
    }
    # In torch 2.8, a collection makes the tracer forget a tensor that only autograd still holds.
    with collector_off(), dynamo.accepting_real_tensors():
        module: GraphModule = make_fx(fn, table, "symbolic" if is_symbolic(fakes) else "fake")(*fakes)
    vars(module).pop("shape_env", None)  # of which Inductor can make no key for its cache
    # Batch norm's schema does not tell of its writes.
    module.graph.eliminate_dead_code(lambda node: node.is_impure() or "batch_norm." in str(node.target))
    for node in module.graph.find_nodes(op="get_attr"):
        if any(user.target is not aten.lift_fresh_copy.default for user in node.users):
            raise Uncompilable("a custom Function reads a tensor that it is not given")
    module.graph.set_codegen(torch.fx.CodeGen())
    module.recompile()
    return module


def _outer_product(a: Tensor, b: Tensor) -> Tensor:
    """Inductor would ask whether the operands are small, and so compile again when they grow."""
    return a * b if type(a.shape[1]) is int and a.shape[1] == 1 else NotImplemented


def _weight_norm_backward(g: Tensor, v: Tensor, gain: Tensor, norm: Tensor, dim: int) -> Sequence[Tensor]:
    """Inductor would leave it unfused, and log each one."""
    along = (g * (unit := v / norm)).sum_to_size(gain.shape)
    return ((g - unit * along) * (gain / norm)).to(v.dtype), along.to(gain.dtype)


def channels_last(module: GraphModule, fakes: list[Argument]) -> GraphModule:
    """The graph with convolutions in their kernels' layout. Inductor would leave their derivatives alone."""
    convolves = any(node.target in _CONVOLUTIONS for node in module.graph.nodes)
    try:
        return traced(_ChannelsLast(module).run, fakes) if convolves else module
    except RuntimeError as error:
        if not messages.is_about_a_symbol(error):
            raise
        return module  # torch 2.8 cannot trace those strides once an image's size varies


class _ChannelsLast(Interpreter):
    """Results get their old layout back, so that later views stay legal. Inductor fuses both copies away."""

    def run_node(self, node: Node) -> Argument:
        args = self.fetch_args_kwargs_from_env(node)[0]
        if node.target not in _CONVOLUTIONS or not _gains(args[1 + _CONVOLUTIONS.index(node.target)]):
            return super().run_node(node)
        layouts = [torch.channels_last if getattr(arg, "ndim", 0) == 4 else None for arg in args]
        found, likes = node.target(*map(_laid_out, args, layouts)), node.meta["val"]
        if isinstance(found, Tensor):
            return _laid_out(found, dynamo.memory_format(likes))
        return [t if t is None else _laid_out(t, dynamo.memory_format(likes[n])) for n, t in enumerate(found)]


def _gains(weight: Tensor) -> bool:
    """Whether channels-last is faster. On a CPU it is not for a wide convolution along one axis alone."""
    is_slower = weight.is_cpu and weight.shape[-1] == 1 < weight.shape[-2] and weight.shape[0] >= 32
    return weight.ndim == 4 and weight.dtype is not torch.float64 and not is_slower


def _laid_out(value: Argument, layout: torch.memory_format | None) -> Argument:
    return value if layout is None else value.contiguous(memory_format=layout)


def by_inductor(module: GraphModule, fakes: list[Argument], device: torch.device, *, draws: bool) -> Function:
    options = {"fallback_random": True}  # draw dropout as the autograd engine does
    options["inplace_buffers"] = False  # or a result may be kept inside a `cat` that is then reused
    options["triton.mix_order_reduction"] = False  # fails an assertion on a norm's second derivative
    if draws:  # and in the same order, which older compilers do not keep by themselves
        options |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    if device.type == "cpu":
        options["layout_optimization"] = False  # which knows only of the forward convolutions
        # No Python between the kernels. That wrapper can crash on a custom op.
        namespaces = {getattr(node.target, "namespace", "aten") for node in module.graph.nodes}
        options["cpp_wrapper"] = namespaces == {"aten"}
        for node in module.graph.find_nodes(op="placeholder"):
            node.meta.pop("val", None)  # or that wrapper takes the graph for an export, without sizes
    with torch.no_grad(), autocast_off(device), warnings.catch_warnings(action="ignore"):
        return dynamo.inductor(module, fakes, options)
