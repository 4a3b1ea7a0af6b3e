"""From a function of tensors to compiled code, within Dynamo's backend."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat import dynamo, messages, patches
from purepen._torch.compiled.refusals import refused
from purepen._torch.settings import autocast_off, collector_off


def fakes_for(module: GraphModule, *, is_fixed: bool) -> list[Argument]:
    """With the inputs' symbolic sizes and numbers; or with their values, which Dynamo then guards."""

    def number(value: Argument) -> Argument:
        return int(value) if is_fixed and isinstance(value, torch.SymInt) else value

    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    with dynamo.fake_mode():
        return [
            torch.empty_strided(
                [*map(number, t.shape)], [*map(number, t.stride())], dtype=t.dtype, device=t.device
            )
            if isinstance(t, Tensor)
            else number(t)
            for t in examples
        ]


def is_symbolic(fakes: Sequence[Argument]) -> bool:
    return any(isinstance(fake, torch.SymInt) for fake in fakes)


def traced(fn: Function, fakes: list[Argument], inputs: Sequence[Argument]) -> GraphModule:
    """`fakes` stand for `inputs`."""
    # In torch 2.8, a collection makes the tracer forget a tensor that only autograd still holds.
    with collector_off(), dynamo.accepting_real_tensors():
        module: GraphModule = make_fx(fn, tracing_mode="symbolic" if is_symbolic(fakes) else "fake")(*fakes)
    graph = module.graph
    graph.eliminate_dead_code()
    placeholders = dict(zip(map(id, inputs), graph.find_nodes(op="placeholder"), strict=True))
    for node in graph.find_nodes(op="get_attr"):
        # A custom Function runs as it is, so it reads the real tensors that it closes over.
        if (key := id(getattr(module, str(node.target)))) in placeholders:
            node.replace_all_uses_with(placeholders[key])
            delattr(module, str(node.target))
            graph.erase_node(node)
        elif any(user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users):
            raise refused("a custom Function reads a tensor that it is not given", "Pass it in")
    graph.set_codegen(torch.fx.CodeGen())
    module.recompile()
    return module


def by_inductor(
    module: GraphModule, examples: list[Argument], device: torch.device, *, draws: bool
) -> Function:
    options = {"fallback_random": True}  # draw dropout as the autograd engine does
    options["inplace_buffers"] = False  # or a result may be kept inside a `cat` that is then reused
    if draws:  # and in the same order, which older compilers do not keep by themselves
        options |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    if device.type == "cpu":
        options["layout_optimization"] = False  # only the forward convolutions would go channels-last
        # No Python between the kernels. That wrapper can crash on a custom op.
        options["cpp_wrapper"] = all(
            getattr(node.target, "namespace", "aten") == "aten" for node in module.graph.nodes
        )
        for node in module.graph.find_nodes(op="placeholder"):
            node.meta.pop("val", None)  # or that wrapper takes the graph for an export, without sizes
    try:
        with torch.no_grad(), autocast_off(device), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the compiler's own workings
            with patches.without_outer_loop_fusion():
                return dynamo.inductor(module, examples, options)
    except dynamo.Restart:
        raise
    except Exception as error:
        if messages.is_missing_compiler(error):
            raise RuntimeError(
                "compile=True needs a C++ compiler, and none was found. Install one (such as g++), name it "
                "in the CXX environment variable, or leave compile off."
            ) from error
        raise refused(f"Inductor could not compile it ({repr(error)[:200]})", "Simplify it") from error
