"""A checkpoint that can be differentiated any number of times: its backward is itself such a checkpoint."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from purepen._core.errors import UnsupportedCritic
from purepen._torch import graph
from purepen._torch.arrays import Argument, Context
from purepen._torch.backward import pruning
from purepen._torch.compat import private
from purepen._torch.functions import checks
from purepen._torch.rules.common import batched
from purepen._torch.rules.hooks import Hooks
from purepen._torch.rules.table import rules_for

Results: TypeAlias = Sequence[Tensor | None]
Pure: TypeAlias = Callable[..., Results]
"""A function of tensors alone. None among its results is zero."""


class Recipe:
    """How to make a `PurepenRecomputed`'s results from its inputs. The first time, they may be `known`."""

    def __init__(self, fn: Pure, known: Results | None = None) -> None:
        self.fn, self.known = fn, known

    def results(self, *tensors: Tensor) -> Results:
        known, self.known = self.known, None
        if known is not None:
            return known
        # Detached again, since autograd forbids in-place ops on a view that a Function returns.
        results = self.fn(*map(Tensor.detach, tensors))
        return [result if result is None else result.detach() for result in results]

    def gradients(self, tensors: Sequence[Tensor], wanted: list[bool], cotangents: Results) -> Results:
        pullback = functools.partial(pulled, self.fn, wanted, [c is not None for c in cotangents])
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        return private.apply(PurepenRecomputed, Recipe(pullback), *tensors, *given)


class PurepenRecomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(recipe: Recipe, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(recipe.results(*tensors))

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Argument, ...], output: object) -> None:
        ctx.recipe, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Context, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * (1 + len(tensors))
        wanted = _wanted(tensors, [node for node, _ in ctx.next_functions[-len(tensors) :]])
        found = iter(ctx.recipe.gradients(tensors, wanted, cotangents))
        return None, *(next(found) if is_wanted else None for is_wanted in wanted)


def _wanted(tensors: Sequence[Tensor], nodes: Sequence[private.Node]) -> list[bool]:
    """Which need a gradient. torch is slow to say so of a parameter, so one answers for its whole pass."""
    found, task = [], private.running_pass()
    for tensor, node in zip(tensors, nodes, strict=True):
        is_parameter = node is not None and type(tensor) is nn.Parameter
        found.append((is_parameter and task in _training) or private.will_run(node))
        if is_parameter and found[-1]:
            _training[:] = [task]
    return found


_training: list[int] = []
"""The last backward pass that wanted a parameter's gradient."""


def pulled(fn: Pure, wanted: Sequence[bool], given: Sequence[bool], *tensors: Tensor) -> Results:
    """The gradients of `fn`'s `wanted` arguments. The cotangents of its `given` results follow those."""
    arguments, cotangents = list(tensors[: len(wanted)]), tensors[len(wanted) :]
    positions = [position for position, is_wanted in enumerate(wanted) if is_wanted]

    reached: set[int] = set()

    def of_wanted(*chosen: Tensor) -> Argument:
        for position, tensor in zip(positions, chosen, strict=True):
            arguments[position] = tensor
        first_node = private.next_node_number()
        results = list(itertools.compress(fn(*arguments), given))
        if private.in_transform():
            _note_gradients(chosen, reached)
            nodes = graph.Subgraph([t for t in results if t is not None], range(first_node, 2**64 - 1)).nodes
            Hooks(rules_for(is_last=False, prunes=False)).put_on(nodes)
            writes = [node for node in nodes if "CopySlices" in node.name()]
            if writes and (mapped := list(filter(batched, tensors))):
                for node in writes:
                    node.register_prehook(functools.partial(_batched_like, mapped))
        return results

    chosen = [arguments[position] for position in positions]
    if private.in_transform():
        found = torch.func.vjp(of_wanted, *chosen)[1](list(cotangents))
        return [gradient if number in reached else None for number, gradient in enumerate(found)]
    again = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    with torch.enable_grad():
        chosen = list(map(graph.tracked, chosen))
        pairs = [pair for pair in zip(of_wanted(*chosen), cotangents, strict=True) if _is_tracked(pair[0])]
    if not pairs:
        return [None] * len(chosen)
    outputs, starts = map(list, zip(*pairs, strict=True))
    if not again:
        return private.gradients(outputs, chosen, starts, keep=False, record=False)
    ends = graph.edges(chosen)
    nodes = graph.nodes_behind(outputs, ends)
    with Hooks(rules_for(is_last=False, prunes=pruning.is_safe(nodes))) as hooks:
        hooks.put_on(nodes)
        if custom := checks.custom_nodes(nodes):
            found = _checked(custom, outputs, chosen, list(map(graph.tracked, starts)))
        else:
            found = private.gradients(outputs, chosen, starts, keep=True, record=True)
    if not hooks.pruned:
        return found
    stops = dict(zip(ends, chosen, strict=True))
    return pruning.with_zeros(found, ends, pruning.parents_first(nodes), hooks.pruned, stops)


def _note_gradients(tensors: Sequence[Tensor], reached: set[int]) -> None:
    """Add to `reached` the position of each tensor with a gradient. `torch.func` gives the rest zeros."""

    def note(position: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            reached.add(position)

    for position, tensor in enumerate(tensors):
        tensor.register_hook(functools.partial(note, position))


def _batched_like(tensors: Sequence[Tensor], cotangents: Results) -> tuple[Tensor | None, ...]:
    """The cotangents with the tensors' `vmap` axes, which the backward of an in-place op on a view needs."""
    return tuple(
        g if g is None else g + sum(t.new_zeros((), dtype=g.dtype) for t in tensors) for g in cotangents
    )


def _checked(
    custom: list[private.Node], outputs: list[Tensor], inputs: list[Tensor], starts: list[Tensor]
) -> Results:
    """The first derivative through other people's Functions, with the checks that an engine would make."""
    functions = checks.CustomFunctions()
    functions.check_first_pass(custom)
    known = graph.nodes_behind(outputs)
    found = private.gradients(outputs, inputs, starts, keep=True, record=True)
    nodes = graph.nodes_behind((gradient for gradient in found if gradient is not None), known)
    if not set(map(id, graph.leaves_among(nodes))) <= set(map(id, starts)):
        raise UnsupportedCritic(
            "critic_fn has a custom Function, in a checkpoint or a fully_shard unit, whose backward reads a "
            "trainable tensor that its forward was not given. Pass that tensor to apply, and save it there."
        )
    functions.check_second_pass(custom)
    return found


def _is_tracked(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad
