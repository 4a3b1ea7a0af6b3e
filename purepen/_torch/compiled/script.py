"""What Dynamo follows: all of the user's code that a call runs, in its order, and nothing of our engine.

Marks in the graph show where the engine takes over. Dynamo runs them only on fake tensors, for their shapes.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from purepen._core.arrays import Tree
from purepen._core.evaluation import Batch, Evaluation, Scalars, Scores
from purepen._core.options import Function
from purepen._core.samples import rows_of
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.compat.private import pytree

F = TypeVar("F")
allow_in_graph: Callable[[F], F] = torch.compiler.allow_in_graph


@allow_in_graph
def problem(batches: Sequence[Sequence[Tree]], scalars: Sequence[Tree], numbers: dict[str, Tree]) -> None:
    """Makes the problem's arrays inputs of the graph, so that Dynamo guards their sizes too."""


@allow_in_graph
def given(like: Tensor, tracked: bool = False) -> Tensor:
    """The next tensor that the engine gives to a function of the user's."""
    return (like.detach().requires_grad_() if tracked else like).clone()


@allow_in_graph
def returned(name: str, first: Tree, others: list[Tensor]) -> None:
    """Ends a pass, with its scores and whole output; or a loss, with its value and `aux`."""


@allow_in_graph
def aside() -> None:
    """Begins what only Dynamo is to see of a custom Function. The Function's own mark ends it."""


def passes(
    critic_fn: Function,
    leading: tuple[object, ...],
    evaluations: list[Evaluation],
    batches: list[Batch],
    scalars: Scalars,
    numbers: dict[str, Argument],
    examples: list[Batch],
    functions: dict[str, Function],
    shows_gradients: bool,
) -> dict[str, Tree] | None:
    """The trees whose structure the call's result needs, by name. None if Dynamo has no code for this call.

    The critic sees tensors like the `examples`.
    """
    if not torch.compiler.is_dynamo_compiling():
        return None
    problem([tuple(batch) for batch in batches], tuple(scalars), numbers)
    trees: dict[str, Tree] = {}
    outputs, scores = {}, {}
    for number, evaluation in enumerate(evaluations):
        x, arrays = examples[number].x, examples[number].arrays
        data, args, kwargs = evaluation.operands(xp, [given(t, True) for t in x], [given(t) for t in arrays])
        place, points = evaluation.place, tensors_in(data)
        outputs[place] = critic_fn(*leading, data, *args, **kwargs)
        scores[place] = _scores(evaluation, outputs[place], rows_of(x))
        returned(place, scores[place], tensors_in(outputs[place]))
        if evaluation.keeps_output and not functions:
            trees[place] = outputs[place]
    for name, function in functions.items():
        if shows_gradients:
            found = function(outputs["real"], xp.unflatten(evaluation.structure, [given(t) for t in points]))
        elif name == "loss":
            found = function(_given_wide(scores["real"]), _given_wide(scores["fake"]))
        else:
            found = function(outputs["real"], outputs.get("fake"))
        value, trees[name] = found if isinstance(found, (tuple, list)) and len(found) == 2 else (found, None)
        returned(name, value, tensors_in(trees[name]))
    return trees


def tensors_in(tree: Tree) -> list[Tensor]:
    """The tree's tensors in the order of `trees.packed`, which Dynamo cannot follow."""
    if isinstance(tree, Tensor) or tree is None:
        return [] if tree is None else [tree]
    found = []
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, types.SimpleNamespace):
            found += tensors_in(list(leaf.__dict__.values()))
        elif hasattr(type(leaf), "__dataclass_fields__"):
            found += tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def _scores(evaluation: Evaluation, output: Tree, rows: int) -> Scores:
    """The scores, as `Evaluation.output` shapes them. The engine checks them."""
    found = tensors_in(picked := output if evaluation.score is None else evaluation.score(output))
    if evaluation.needs_batch and evaluation.segments is None and rows == evaluation.pack:
        # Dynamo can get `in` wrong between symbolic sizes.
        found = [t if t.ndim and (t.shape[0] == rows or t.shape[0] == 1) else t[None] for t in found]
    if evaluation.score is None or isinstance(picked, Tensor):
        (only,) = found
        return only
    return found


def _given_wide(scores: Scores) -> Scores:
    return given(xp.widen(scores)) if isinstance(scores, Tensor) else [given(xp.widen(t)) for t in scores]


# Dynamo follows these in place of what it would get wrong or refuse.


def through(wrapper: DistributedDataParallel, *args: Argument, **kwargs: Argument) -> Argument:
    if wrapper._forward_pre_hooks or wrapper._forward_hooks:
        raise ValueError("Put the hook on the wrapper's module, and not on DistributedDataParallel.")
    return wrapper.module(*args, **kwargs)


def identify(module: torch.nn.Module) -> int:
    """Has Dynamo guard that it is this very module."""
    return id(module)


class Context:
    """A custom Function's `ctx`."""

    def __init__(self, args: Sequence[Argument]) -> None:
        self.needs_input_grad = tuple([xp.is_trainable(arg) for arg in args])
        self.saved_tensors: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def _ignore(self, *args: object) -> None:
        pass

    mark_dirty = mark_non_differentiable = save_for_forward = set_materialize_grads = _ignore


def custom_function(
    mark: Function, forward: Function, setup_context: Function | None, back: Function | None, *args: Argument
) -> Argument:
    """Dynamo's own graph of a Function has no second derivative, so its `mark` stands for the real `apply`.

    Dynamo still follows its code, on copies, and so guards what that reads.
    """
    operands = [list(arg) if type(arg) is list else arg for arg in args]
    ctx = Context(args)
    aside()
    with torch.no_grad():
        copies = tuple([arg.clone() if isinstance(arg, Tensor) else arg for arg in args])
        if setup_context is None:
            output = forward(ctx, *copies)
        else:
            output = forward(*copies)
            setup_context(ctx, copies, output)
        if back is not None and any(ctx.needs_input_grad):
            parts = output if isinstance(output, tuple) else (output,)
            back(ctx, *[torch.ones_like(t) if isinstance(t, Tensor) else None for t in parts])
    return mark(output, *operands)


def mark_for(function: type[torch.autograd.Function]) -> Function:
    def apply(*operands: Argument) -> Argument:
        return function.apply(*(list(arg) if isinstance(arg, list) else arg for arg in operands))

    def mark(output: Tree, *operands: Argument) -> Tree:
        """Ties `output` to the operands, for Dynamo's own view of what requires a gradient."""
        for operand in filter(xp.is_trainable, operands):
            output = pytree.tree_map_only(xp.is_inexact, functools.partial(_tied, operand), output)
        return output

    mark.stands_for = apply  # type: ignore[attr-defined]
    return allow_in_graph(mark)


def _tied(operand: Tensor, output: Tensor) -> Tensor:
    return output + operand.sum().real.to(output)
