"""Let R1's passes carry the adversarial loss's gradient too.

Say that each sample has one score, and that every node after the first parameter keeps rows (see `rows.py`).
Then the loss's cotangent at each of them is the input-gradient pass's, times the loss's derivative by that
sample's score. So the loss needs no backward pass: each node where a parameter enters takes its share from
the cotangent that it has already seen. For a convolution or a linear layer that is free, since one weight
gradient, taken against `tangent + derivative * input`, serves both.

It saves time only if the critic is piecewise linear. Otherwise the penalty's own gradient goes back through
the forward graph, and the loss's may as well go with it.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from purepen._core.evaluation import Scores
from purepen._torch import arrays as xp
from purepen._torch import graph, rows
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.functions.checks import Gradients, is_native
from purepen._torch.seen import Obstacle, Seen

Root = tuple[Tensor | GradientEdge, Tensor]
"""Where a backward pass starts, and with what."""
_LAYER = "PurepenLayerBackward"
_CURVED, _MIXES = "is not piecewise linear", "takes samples out of their rows, or mixes them"
_SPARSE = "has a sparse gradient"


def pays(data: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Every layer then needs our own Function, which on a small critic costs more time than a pass."""
    return max(data.numel(), len(data) * sum(tensor.numel() for tensor in parameters) // 128) >= xp.SMALL


class Merge:
    """Of one evaluation. If no `obstacle` shows by the end of `listening`, the loss may use `scores`."""

    def __init__(self, scores: Scores, x: Sequence[Tensor], part: graph.Part, seen: Seen) -> None:
        """`part` is the graph of its pass."""
        self.obstacle: Obstacle | None = None
        self._entries: dict[Node, list[int]] = {}  # where parameters enter, and as which operands
        self._doubted: list[Node] = []
        self._region: set[Node] = set()
        self._shares: list[Tensor] = []
        self._cotangents: dict[Node, Gradients] = {}
        self._size = 0
        if not isinstance(scores, Tensor) or scores.numel() != scores.shape[0]:
            self.obstacle = Obstacle("a sample has several scores")
        elif seen.float16:
            self.obstacle = Obstacle("float16 scales the two passes apart")
        elif seen.hook:
            self.obstacle = Obstacle("a hook on the graph would never see the loss's gradient")
        else:
            self.scores = scores.detach().requires_grad_()
            try:
                self._survey(x, part, has_hidden_code=seen.custom)
            except (AttributeError, RuntimeError):  # the latter for a nested tensor
                self.obstacle = Obstacle("the graph does not show its shapes or arguments")

    def _survey(self, x: Sequence[Tensor], part: graph.Part, *, has_hidden_code: bool) -> None:
        live, self._size = part.after(filter(None, part.edges(x))), len(part.nodes) + len(part.ends)
        for node in live.intersection(part.parents):
            parents = [parent for parent, _ in node.next_functions]
            if others := [n for n, parent in enumerate(parents) if parent is not None and parent not in live]:
                self._entries[node] = others
        self._region = part.after(self._entries)
        later = {node for node in self._region if not self._region.isdisjoint(part.parents[node])}
        can_ask = self.scores.is_cpu and not private.is_tracing()  # elsewhere the host would have to wait
        for node in filter(self._region.__contains__, part.parents):
            name, edges = node.name(), [edge for edge in node.next_functions if edge[0] in live]
            operands = [private.output_shapes(parent)[number] for parent, number in edges if node in later]
            # CopySlices wraps an op done in place on a view, which may be anyone's Function.
            is_ordinary = is_native(node) and not (has_hidden_code and name.endswith("CopySlices"))
            if _is_product(node, live):
                return self._refuse(node, _CURVED)
            if not rows.are_by_sample([*private.output_shapes(node), *operands], self.scores.shape[0]):
                return self._refuse(node, _MIXES)
            if rows.plainly_keeps_rows(node, operands) if operands else (is_ordinary or name == _LAYER):
                continue
            if not is_ordinary:
                return self._refuse(node, "is not known to be piecewise linear")
            if not can_ask:
                return self._refuse(node, "is not known to be piecewise linear and to keep samples apart")
            self._doubted.append(node)
        return None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Around the pass from the scores to the input."""
        layers = [] if self.obstacle else [node for node in self._entries if node.name() == _LAYER]
        handles = []
        try:
            for node in () if self.obstacle else self._entries:
                if node in layers:
                    node.shares = self._shares
                else:
                    handles.append(node.register_prehook(functools.partial(self._keep, node)))
            for node in () if self.obstacle else self._doubted:
                handles.append(node.register_hook(functools.partial(self._examine, node)))
            yield
        finally:  # each would tie a node to itself, in a cycle that no collector sees
            for handle in handles:
                handle.remove()
            for node in layers:
                node.shares = None
            self._entries = {node: self._entries[node] for node in self._cotangents}
            self._doubted, self._region = [], set()

    def roots(self, by_score: Tensor) -> Iterator[Root]:
        """The loss's gradient, where it leaves the data's path."""
        for share in self._shares:
            yield share, rows.of_rows(by_score, share)
        for node, given in self._cotangents.items():
            g = given[0]
            if private.adds_unscaled(node) and g is not None and not g.is_complex():
                yield _to_bias(GradientEdge(*node.next_functions[self._entries[node][0]]), g, by_score)
            else:
                starts = [None if g is None else rows.scaled(g, by_score) for g in given]
                yield from _through(node, starts, self._entries[node], self._size)

    def _keep(self, node: Node, given: Gradients) -> None:
        if _has_sparse(given):
            self._refuse(node, _SPARSE)
        elif not self.obstacle and any(g is not None for g in given):
            self._cotangents[node] = [None if g is None else g.detach() for g in given]

    def _examine(self, node: Node, results: Gradients, given: Gradients) -> None:
        if self.obstacle:
            return
        made, before = ([g for g in gradients if g is not None] for gradients in (results, given))
        on_path = [None if n in self._entries.get(node, ()) else g for n, g in enumerate(results)]
        if not self._region.isdisjoint(graph.nodes_behind(made, [g.grad_fn for g in before])):
            self._refuse(node, _CURVED)
        elif _has_sparse([*given, *on_path]):
            self._refuse(node, _SPARSE)
        elif before and not rows.is_seen_to_keep_rows(node, given, on_path, self.scores.shape[0]):
            self._refuse(node, _MIXES)

    def _refuse(self, node: Node, reason: str) -> None:
        self.obstacle = Obstacle(reason, node.name(), node.metadata.get("traceback_", ()))
        self._cotangents.clear()


def roots(merges: Sequence[Merge], value: Tensor, cotangent: Tensor) -> list[Root]:
    """Those of the backward pass from `value`, in whose graph the `merges` cut the scores off."""
    scores = [merge.scores for merge in merges]
    found = private.gradients([value], scores, [cotangent], keep=True, record=False) if merges else []
    pairs = [(merge, by_score) for merge, by_score in zip(merges, found, strict=True) if by_score is not None]
    return [
        (value, cotangent),
        *(root for merge, by_score in pairs for root in merge.roots(by_score.flatten())),
    ]


def _to_bias(bias: GradientEdge, g: Tensor, by_score: Tensor) -> Root:
    """The commonest share. Summing first spares a tensor the size of the activations."""
    shape = private.output_shapes(bias.node)[bias.output_nr]
    within_rows = ((1,) * (g.ndim - len(shape)) + shape)[1:]
    return bias, rows.scaled(g.sum_to_size(g.shape[0], *within_rows), by_score).sum_to_size(shape)


def _through(node: Node, given: Gradients, operands: Sequence[int], graph_size: int) -> list[Root]:
    """What this node alone gives those operands.

    The engine computes nothing else, but first walks the whole graph. That pays only beside a large tensor.
    """
    starts = {GradientEdge(node, number): g for number, g in enumerate(given) if g is not None}
    ends = [GradientEdge(*node.next_functions[number]) for number in operands]
    found: list[Tensor | None] = []
    if is_native(node) and sum(g.numel() for g in starts.values()) < 256 * graph_size:
        with torch.no_grad():
            found += results if isinstance(results := node(*given), tuple) else [results]
    if not found or any(found[number] is None for number in operands):  # as within the caller's own pass
        found.clear()
        with node.register_hook(lambda results, _: found.extend(results) or (None,) * len(results)):  # type: ignore[func-returns-value]
            private.gradients(list(starts), ends, list(starts.values()), keep=True, record=False)
    return [
        (end, g.sum_to_size(private.output_shapes(end.node)[end.output_nr]))
        for end, number in zip(ends, operands, strict=True)
        if (g := found[number]) is not None
    ]


def _has_sparse(gradients: Gradients) -> bool:
    return any(g is not None and g.layout is not torch.strided for g in gradients)


def _is_product(node: Node, live: set[Node]) -> bool:
    """Whether an op that is linear in each operand alone is not so in the data."""
    name, moves = node.name(), [parent in live for parent, _ in node.next_functions]
    if name.startswith(("MulBackward", "BmmBackward")):
        return sum(moves) > 1
    return (name == _LAYER or name.startswith("DivBackward")) and any(moves[1:])
