"""The derivatives that the user's `loss` or `extra` takes itself, such as a Laplacian: right, or refused.

A call's graph starts at leaves that stand for the caller's tensors, so a derivative by one of those tensors
is continued from its leaf by the chain rule. Some options also cut the graph between the network and the
loss. A derivative across that cut would be taken for zero, so it is refused.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from purepen._core.arrays import Array, Tree
from purepen._core.errors import UnsupportedCritic
from purepen._core.objectives import GradientLoss, OnPacked
from purepen._core.options import Function, Options
from purepen._core.problem import Problem
from purepen._core.trees import Packed, inexact_in
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.attempt import Attempt
from purepen._torch.compat import messages, patches, private, trees
from purepen._torch.compat.private import Node, pytree
from purepen._torch.traits import Restart

_MERGED = "sharing the penalty's backward pass", "Compute that loss in extra="
_BY_HAND = "or run the network yourself, and take its gradients with purepen.autograd.grad"


def needs_graph(attempt: Attempt, problem: Problem, options: Options) -> bool:
    """Whether `gradient_loss` must record a graph for its loss, in a call whose result gets none."""
    if not isinstance(problem.objective, GradientLoss):
        return False
    return attempt.traits.inner_gradient or any(map(xp.is_trainable, xp.flatten(options.real)[0]))


def allowed_in(problem: Problem, attempt: Attempt, options: Options, *, is_detached: bool = False) -> Problem:
    """The problem, with functions that may differentiate. If it `is_detached`, its value gets no graph."""
    objective, copies = problem.objective, dict[int, Tensor]()
    if is_detached:
        objective = dataclasses.replace(objective, is_detached=True)  # type: ignore[call-arg]
        for given, copy in zip(xp.flatten(options.real)[0], problem.batches[0].x, strict=True):
            if xp.is_trainable(given) and given.is_inference() and not options.detach:
                copies[id(given)] = copy.requires_grad_()
    watched = functools.partial(_Watched, attempt=attempt, problem=problem, options=options, copies=copies)
    return problem._replace(objective=objective.with_functions(lambda own: watched(own.name, own.function)))  # type: ignore[attr-defined]


def refuse_to_compile(
    module: fx.GraphModule, stretches: Mapping[str, list[fx.Node]], inputs: Arguments
) -> None:
    """Compiled code does not know that a tensor which a loss closes over is the `x` behind its arguments.

    `stretches` holds the nodes of each of the user's functions in Dynamo's graph, which takes the `inputs`.
    """
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    for name in stretches.keys() & {"loss", "extra"}:
        read = [values.get(operand) for node in stretches[name] for operand in node.all_input_nodes]
        reads_data = any(xp.is_trainable(value) and not isinstance(value, nn.Parameter) for value in read)
        if reads_data and any(node.target is torch.autograd.grad for node in stretches[name]):
            raise UnsupportedCritic(
                f"{name} takes a derivative and closes over a tensor that requires a gradient, whose link to "
                "the network compile=True would cut. Have the network return its input, and use only that"
            )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Watched(OnPacked):
    """`copies` holds, by its id, the ordinary copy of each tensor of `x` that was made in inference mode."""

    attempt: Attempt
    problem: Problem
    options: Options
    copies: dict[int, Tensor]

    def __call__(self, first: Packed, second: Packed | None) -> tuple[Array, Tree]:
        stand_ins, options = self.attempt.stand_ins, self.options
        # FSDP2's parameters are in no graph by hand either.
        gathered = set(stand_ins.tensors if self.attempt.parameters.units else ())
        origins = {leaf: own for leaf, own in stand_ins.origins.items() if leaf not in gathered}
        detached = [options.real, options.fake] if options.detach else []
        detached += [options.args, options.kwargs] if options.detach_args else []
        detached = list(filter(xp.is_trainable, pytree.tree_leaves(detached) if detached else ()))
        arguments = list(filter(xp.is_trainable, inexact_in(xp, (first, second))))
        cut = self._cut(arguments)
        if not (cut or origins or detached or self.attempt.traits.inner_gradient):
            return super().__call__(first, second)
        with _Derivatives(self, arguments, cut, origins, detached):
            return super().__call__(first, second)

    def _cut(self, arguments: Sequence[Tensor]) -> tuple[str, str] | None:
        """What has cut the graph between the network and the function's arguments, and the remedy."""
        if self.problem.chunk_size:
            return "chunk_size", "Leave it out, and call purepen on each part of the batch"
        if self.problem.method == "vmap":
            return 'method="vmap"', 'Use method="batch"'
        if self.options.backend == "jax":
            return 'backend="jax"', 'Use backend="torch"'
        if self.attempt.seen.float16:
            return "the scaling that float16 needs", "Use bfloat16 or float32"
        is_of_scores = self.name == "loss" and not self.problem.objective.shows_gradients
        if is_of_scores and any(_cloned_leaf(scores) is not None for scores in arguments):
            return _MERGED
        return None


class _Derivatives(patches.LossListener):
    """Continues or refuses the derivatives that one call of the user's function takes.

    Attributes:
        origins: The caller's tensor for each leaf that stands for one.
        detached: The caller's tensors that `detach` or `detach_args` has made constants.
    """

    def __init__(
        self,
        function: _Watched,
        arguments: list[Tensor],
        cut: tuple[str, str] | None,
        origins: dict[Tensor, Tensor],
        detached: list[Tensor],
    ) -> None:
        self.function, self.arguments, self.cut = function, arguments, cut
        self.origins, self.detached, self.first_node = origins, detached, private.next_node_number()
        self.depth = private.count_transforms()
        super().__init__()

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        kwargs = kwargs or {}
        if copies := self.function.copies:
            args, kwargs = pytree.tree_map(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
        strays = self.function.attempt.seen.strays
        if strays and not strays.keys().isdisjoint(map(id, trees.tensors((args, kwargs)))):
            raise UnsupportedCritic(
                f"{self.function.name} reads a tensor that the critic stored in a trial pass, which purepen "
                "runs before it splits the batch. Have critic_fn return that tensor, or leave out the option."
            )
        if func is torch.autograd.grad:
            return self._grad(*args, **kwargs)
        if func is torch.autograd.backward or func is Tensor.backward:
            self._check_backward(pytree.tree_leaves(args[0]))
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not messages.is_about_saving_an_inference_tensor(error):
                raise
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: xp.convert("", t, None), (args, kwargs))
        return func(*args, **kwargs)

    def before_unseen(self, operands: Arguments, where: str, remedy: str) -> None:
        if not self._reach_arguments(operands):
            return
        callers = graph.behind(_nodes([*self.origins.values(), *self.detached]))
        if self.cut or not set(callers).isdisjoint(_nodes(operands)):
            raise UnsupportedCritic(
                f"{self.function.name} takes a derivative {where}, where it would miss the network. "
                f"{remedy}; {_BY_HAND}."
            )

    def _grad(self, outputs: Arguments, inputs: Arguments, **options: Argument) -> Sequence[Tensor | None]:
        if any(private.is_of_deeper_transform(end, self.depth) for end in inputs):
            return torch.autograd.grad(outputs, inputs, **options)  # torch.func's, by its own arguments
        self._check_grad(outputs, inputs)
        inputs = [self._callers_own(end) for end in inputs]
        ends = set(_nodes(inputs))
        on_the_way = {
            leaf: own
            for leaf, own in self.origins.items()
            if leaf.requires_grad and not ends.isdisjoint(graph.behind(_nodes([own])))
        }
        if not on_the_way:
            return torch.autograd.grad(outputs, inputs, **options)
        options["retain_graph"] = True
        grad = functools.partial(torch.autograd.grad, **options)
        or_none = functools.partial(grad, allow_unused=True, materialize_grads=False)
        found = list(or_none(outputs, [*inputs, *on_the_way]))
        found, of_leaves = found[: len(inputs)], found[len(inputs) :]
        if pairs := [
            (own, g) for own, g in zip(on_the_way.values(), of_leaves, strict=True) if g is not None
        ]:
            starts, cotangents = zip(*pairs, strict=True)
            more = or_none(starts, inputs, grad_outputs=cotangents)
            found = [a if b is None else b if a is None else a + b for a, b in zip(found, more, strict=True)]
        # For an input that was not used, torch gives its own None, zeros or error.
        return tuple(
            grad(outputs, [end])[0] if g is None else g for g, end in zip(found, inputs, strict=True)
        )

    def _callers_own(self, end: Argument) -> Argument:
        """An input that the network returned is our copy, where by hand it is the caller's very tensor."""
        leaf = _cloned_leaf(end) if any(end is argument for argument in self.arguments) else None
        return end if leaf is None else self.origins.get(leaf, end)

    def _check_grad(self, outputs: Arguments, inputs: Arguments) -> None:
        if any(isinstance(end, Tensor) and end.is_inference() for end in inputs):
            raise self._refusal("inference mode", "Pass that tensor in x, or use torch.no_grad()")
        if not ((self.cut or self.detached) and self._reach_arguments(outputs)):
            return
        ends = _nodes(inputs)
        own = range(self.first_node, private.next_node_number())
        if self.cut and not all(private.node_number(end) in own for end in ends):
            may_restart = self.cut is _MERGED and not self.function.attempt.traits.inner_gradient
            raise Restart("inner_gradient") if may_restart else self._refusal(*self.cut)
        parameters = _nodes(self.function.attempt.parameters.tensors)
        if set(graph.behind(_nodes(self.detached))).intersection(ends).difference(parameters):
            raise self._refusal("detach=True or detach_args=True", "Pass False")

    def _check_backward(self, outputs: Arguments) -> None:
        if (self.cut or self.origins) and self._reach_arguments(outputs):
            raise UnsupportedCritic(
                f"{self.function.name} calls backward() on what the network gave it, whose graph is the "
                "call's own. Return that term, or take its derivative with torch.autograd.grad."
            )

    def _reach_arguments(self, outputs: Arguments) -> bool:
        return graph.reaches(graph.behind(_nodes(outputs)), self.arguments)

    def _refusal(self, cause: str, remedy: str) -> UnsupportedCritic:
        return UnsupportedCritic(
            f"{self.function.name} takes a derivative through the network, but {cause} cuts the graph that "
            f"it needs. {remedy}; {_BY_HAND}."
        )


def _nodes(ends: Arguments) -> list[Node]:
    return [node for node in map(graph.node_of, ends) if node is not None]


def _cloned_leaf(tensor: Tensor) -> Tensor | None:
    if (node := tensor.grad_fn) is None or node.name() != "CloneBackward0":
        return None
    return next(iter(graph.leaves_among([node.next_functions[0][0]])), None)
