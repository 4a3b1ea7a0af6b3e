"""From a function of tensors to compiled code."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import HALF, Argument
from purepen._torch.compat import messages, patches, private
from purepen._torch.compiled.state import layout, refused
from purepen._torch.generators import rewound
from purepen._torch.ops import REBIND
from purepen._torch.settings import NO_CHANGE, autocast_off, collector_off

CACHE_SIZE = 32
# Relative. Another order of summation moves a few activations across their kinks, so it cannot be tight.
_ALLOWED, _ALLOWED_IN_HALF = 1e-2, 0.2
_OUTSIDE = (
    "If that is an augmentation, keep it outside the call: penalty(critic, None, augment(real), ...) "
    "penalises the gradient by the augmented images. For the gradient through the augmentation, make its "
    "choices first and hand them to the critic as tensors, with args=(choices,)"
)


class Graph:
    """What `fn` does to the `inputs` that it closes over. Equal graphs share their compiled code.

    Attributes:
        used: The numbers of the inputs that it reads, which are the compiled code's arguments.
        draws: Whether it draws from the global generators.
    """

    def __init__(
        self, fn: Callable[[], list[Tensor]], inputs: Sequence[Tensor], written: Collection[Tensor] = ()
    ) -> None:
        """`fn` puts back the inputs that it has `written` to. The graph writes to copies."""
        try:
            # In torch 2.8, a collection makes the tracer forget a tensor that only autograd still holds.
            with collector_off(), _NoHostReads():
                self._module: GraphModule = make_fx(lambda *inputs: fn())(*inputs)
        except RuntimeError as error:
            if messages.is_host_read_in_trace(error):
                raise refused(
                    "it branches on a tensor's value, or takes a Python number from one", _OUTSIDE
                ) from error
            raise
        graph = self._module.graph
        graph.eliminate_dead_code()
        placeholders = graph.find_nodes(op="placeholder")
        self.used = [number for number, node in enumerate(placeholders) if node.users]
        addresses = set(xp.addresses(list(written)))
        changing = [number for number in self.used if xp.address(inputs[number]) in addresses]
        if len({xp.address(inputs[number]) for number in changing}) < len(changing):
            raise refused("it overwrites a tensor that it also holds a view of")
        for node in (placeholders[number] for number in changing):
            with graph.inserting_before(placeholders[-1].next):
                copy = graph.call_function(torch.ops.aten.clone.default, (node,))
            node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
        self.draws = any(map(_draws, graph.nodes))
        for node in graph.nodes:
            node.meta.clear()  # it may hold the tensors that were traced
            if node.op == "placeholder" and not node.users:
                graph.erase_node(node)
        graph.set_codegen(torch.fx.CodeGen())
        self._module.recompile()
        self._layouts = [layout(inputs[number])[:4] for number in self.used]
        self._key = (self._module.code, *self._layouts, *self._literals())

    def _literals(self) -> list[str]:
        """The values of tensors that the critic builds from Python numbers. No other may be baked in."""
        literals = []
        for node in self._module.graph.find_nodes(op="get_attr"):
            if any(user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users):
                raise refused("it reads a tensor by a route that cannot be followed, such as TorchScript")
            literals.append(repr(getattr(self._module, str(node.target)).tolist()))
        return literals

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._key == other._key

    def compile(self) -> Callable[..., Sequence[Tensor]]:
        examples = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype, device in self._layouts
        ]
        options = {"fallback_random": True}  # draw dropout as the autograd engine does
        options["inplace_buffers"] = False  # or a result may be kept inside a `cat` that is then reused
        if self.draws:  # and in the same order, which older compilers do not keep by themselves
            options |= {"reorder_for_locality": False, "reorder_for_peak_memory": False}
        if examples[0].is_cpu:  # there only the forward convolutions would go channels-last
            options["layout_optimization"] = False
        try:
            with torch.no_grad(), autocast_off(examples[0].device), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about the compiler's own workings
                with patches.without_outer_loop_fusion():
                    return private.inductor_compile(self._module, examples, options)
        except Exception as error:
            if messages.is_missing_compiler(error):
                raise RuntimeError(
                    "compile=True needs a C++ compiler, and none was found. Install one (such as g++), name "
                    "it in the CXX environment variable, or leave compile off."
                ) from error
            raise refused(f"Inductor could not compile it ({str(error).splitlines()[0]})") from error

    def checked(self, code: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Function:
        """`code` if it agrees with the graph on `inputs`; else, with a warning, the graph uncompiled."""
        arguments, results = [inputs[number] for number in self.used], []
        for fn in (code, self._module):
            with (
                torch.no_grad(),
                autocast_off(inputs[0].device),
                rewound(arguments[0].device) if self.draws else NO_CHANGE,
            ):
                results.append(
                    [output.cpu().double() for output in fn(*arguments) if output.is_floating_point()]
                )
        allowed = (
            _ALLOWED_IN_HALF
            if "float16" in self._module.code or any(a.dtype in HALF for a in arguments)
            else _ALLOWED
        )
        largest = max(float(output.norm()) for output in results[1])
        # An output far below the others may be zero but for rounding, as a bias's gradient before a norm is.
        if not any(
            (a - b).norm() > allowed * max(b.norm(), 1e-2 * largest) for a, b in zip(*results, strict=True)
        ):
            return code
        warnings.warn(
            "compile=True: the compiled code disagrees with the graph that it was made from, so the graph "
            "runs uncompiled. Either Inductor is at fault, or this critic is very sensitive to rounding.",
            stacklevel=2,
        )
        return self._module


def _draws(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    # A fused attention kernel's only positional float is its dropout rate.
    return "attention" not in str(node.target) or any(type(arg) is float and arg for arg in node.args)


@functools.lru_cache(CACHE_SIZE)
def compiled(graph: Graph) -> Callable[..., Sequence[Tensor]]:
    return graph.compile()


class _NoHostReads(TorchFunctionMode):
    """The tracer would bake in whatever these return, or miss what they do."""

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Argument] = (),
        kwargs: dict[str, Argument] | None = None,
    ) -> Argument:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__):
            raise refused(f"it takes values out of torch with {func.__name__}()", _OUTSIDE)
        if func == REBIND:
            raise refused("it assigns to a tensor's .data")
        return func(*args, **(kwargs or {}))
