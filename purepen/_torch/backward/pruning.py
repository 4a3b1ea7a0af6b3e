"""Zeros where torch gives zeros, and None where it gives None. An optimiser tells the two apart.

The second derivative of a ReLU or a pooling is zero, but torch sends that zero to the op's input, and on to
every parameter behind it. The rules save that pass, so those parameters must get their zeros from here.
"""

import functools
import operator
import re
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from purepen._torch.arrays import Context, is_small
from purepen._torch.backward.zeros import referred_to
from purepen._torch.compat import private
from purepen._torch.compat.private import LeafNode, Node
from purepen._torch.rules.rule import Gradients

Order = list[tuple[Node, list[Node]]]
"""A graph's nodes, each with its parents, and after them."""

_RESCALES = re.compile(r"Mul|Div|ToCopy|View|Reshape|Unsqueeze|Squeeze|Expand|TBack")


def is_safe(nodes: Collection[Node], ends: Collection[Node] = ()) -> bool:
    """Whether dense zeros at the leaves and `ends` will do.

    They would make a sparse embedding's gradient dense, and miss the other parts of an input that was split.
    """
    if any(end is not None and len(private.output_shapes(end)) > 1 for end in ends):
        return False
    return not any(map(private.has_sparse_gradient, [n for n in nodes if type(n) in private.EMBEDDINGS]))


def has_computed_bias(order: Order, ends: Collection[Node]) -> bool:
    """Whether a term that gets only zeros is more than a cast or scaled leaf, as in unrolled descent.

    The caller may then ask for that term's own gradient, and `with_zeros` would pass it by.
    """
    live, derived = set(ends), set[Node]()
    for node, parents in order:
        if not live.isdisjoint(parents):
            live.add(node)
            if derived and not derived.isdisjoint(set(parents) - live - set(referred_to(node, live))):
                return True
        elif parents and (len(parents) > 1 or parents[0] in derived or not _RESCALES.match(node.name())):
            derived.add(node)
    return False


def with_zeros(
    results: Gradients,
    ends: Sequence[Node],
    order: Order,
    pruned: Collection[Node],
    stops: Mapping[Node, Tensor],
) -> Gradients:
    """`results`, each of which sends zeros wherever the `pruned` nodes on the way to its end would have.

    `order` is the graph of the pass, and `stops` are the tensors at its ends.
    """
    leaves: list[Node] = [node for node, _ in order if type(node) is LeafNode]
    tensors = {node: node.variable for node in leaves} | dict(stops)
    # Sets of those tensors, as bits: the ones behind each node, and the ones that its gradient owes zeros.
    behind, owed = {node: 1 << bit for bit, node in enumerate(tensors)}, dict[Node, int]()
    pruned, live, weights = set(pruned), set(ends), 0
    for node, parents in order:
        for parent in parents:
            behind[node] = behind.get(node, 0) | behind.get(parent, 0)
        if not live.isdisjoint(parents):
            live.add(node)
            for factor in () if live.issuperset(parents) else set(referred_to(node, live)) - live:
                weights |= behind.get(factor, 0)
    for node, parents in reversed(order):
        own = owed.get(node, 0) | (behind.get(node, 0) if node in pruned else 0)
        for parent in parents:
            owed[parent] = owed.get(parent, 0) | own
    owing = {n: owed[end] for n, end in enumerate(ends) if results[n] is not None and owed.get(end)}
    if not owing:
        return results
    everything = functools.reduce(operator.or_, owing.values())
    others = [tensor if everything >> bit & 1 else None for bit, tensor in enumerate(tensors.values())]
    with torch.enable_grad():
        return _owing(results, owing, others, weights)


def _owing(results: Gradients, owed: dict[int, int], others: Gradients, weights: int) -> Gradients:
    """`results`, of which those at the places in `owed` send zeros to some of the `others`."""
    found = PurepenZeros.apply(list(owed.values()), weights, *map(results.__getitem__, owed), *others)
    return list((dict(enumerate(results)) | dict(zip(owed, found, strict=True))).values())


def parents_first(nodes: Collection[Node]) -> Order:
    """The nodes' own numbers would not give the order, since each thread has its own."""
    parents = {node: [parent for parent, _ in node.next_functions if parent is not None] for node in nodes}
    waiting = dict.fromkeys(parents, 0)
    for own in parents.values():
        for parent in own:
            waiting[parent] = waiting.get(parent, 0) + 1
    order = [node for node, count in waiting.items() if not count]
    for node in order:
        for parent in parents.get(node, ()):
            waiting[parent] -= 1
            if not waiting[parent]:
                order.append(parent)
    return [(node, parents.get(node, [])) for node in reversed(order)]


class PurepenZeros(torch.autograd.Function):
    """Returns its first tensors. Each of those has a number, whose bits choose among the other tensors.

    The bits of `weights` mark the tensors that get a true gradient too, to which their zeros are only added.
    """

    @staticmethod
    def forward(ctx: Context, owed: list[int], weights: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.owed, ctx.weights, ctx.others = owed, weights, tensors[len(owed) :]
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors[: len(owed)])

    @staticmethod
    def backward(ctx: Context, *tangents: Tensor | None) -> Gradients:
        owing = {n: ctx.owed[n] for n, tangent in enumerate(tangents) if tangent is not None}
        chosen = functools.reduce(operator.or_, owing.values(), 0)
        with private.temporarily_clear_interpreter_stack():
            zeros = [
                _zeros(t, ctx.weights >> n & 1) if chosen >> n & 1 else None for n, t in enumerate(ctx.others)
            ]
            if not (chosen and torch.is_grad_enabled()):
                return None, None, *tangents, *zeros
            # As torch's do, these results depend on the same tensors. A tangent does so by a zero that is
            # added to it, since a Function cannot take one that is batched.
            owing |= {n: chosen for n, zero in enumerate(zeros, len(tangents)) if zero is not None}
            links = [t if t is None else torch.zeros((), dtype=t.dtype, device=t.device) for t in tangents]
            found = _owing([*links, *zeros], owing, ctx.others, ctx.weights)
        linked = [t if t is None or z is None else t + z for t, z in zip(tangents, found, strict=False)]
        return None, None, *linked, *found[len(tangents) :]


def _zeros(like: Tensor, is_added_to: bool) -> Tensor:
    """Dense zeros for every weight would hold the model's size again, all through the backward pass."""
    is_plain = type(like) in (Tensor, torch.nn.Parameter) and like.layout is torch.strided
    if is_added_to and is_plain and not is_small(like):
        return like.new_zeros(()).expand_as(like)
    return torch.zeros_like(like)
