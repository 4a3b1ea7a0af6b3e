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


def fakes_for(module: GraphModule) -> list[Argument]:
    """With the symbolic sizes of the graph's inputs."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    with dynamo.fake_mode():
        return [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
            if isinstance(t, Tensor)
            else t
            for t in examples
        ]


def compiled(
    fn: Function, fakes: list[Argument], inputs: Sequence[Argument], device: torch.device, *, draws: bool
) -> Function:
    """`fakes` stand for `inputs`."""
    # In torch 2.8, a collection makes the tracer forget a tensor that only autograd still holds.
    with collector_off(), dynamo.accepting_real_tensors():
        module: GraphModule = make_fx(fn, tracing_mode="symbolic")(*fakes)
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
    return by_inductor(module, fakes, device, draws=draws)


def by_inductor(module: GraphModule, examples: list[Argument], device: torch.device, *, draws: bool) -> Function:
    options = {"fallback_random": True}  # draw dropout as the autograd engine does
    options["inplace_buffers"] = False  # or a result may be kept inside a `cat` that is then reused
    if draws:  # and in the same order, which older compilers do not keep by themselves
        options |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
    if device.type == "cpu":  # there only the forward convolutions would go channels-last
        options["layout_optimization"] = False
    try:
        with torch.no_grad(), autocast_off(device), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the compiler's own workings
            with patches.without_outer_loop_fusion():
                return dynamo.inductor(module, examples, options)
    except Exception as error:
        if messages.is_missing_compiler(error):
            raise RuntimeError(
                "compile=True needs a C++ compiler, and none was found. Install one (such as g++), name it "
                "in the CXX environment variable, or leave compile off."
            ) from error
        raise refused(f"Inductor could not compile it ({str(error).splitlines()[0]})", "Simplify it") from error
