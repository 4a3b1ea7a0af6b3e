"""Let R1's passes carry the adversarial loss's gradient too.

Say that each sample has one score, and that every node after the first parameter keeps rows (see `rows.py`).
Then the loss's cotangent at each of them is the input-gradient pass's, times the loss's derivative by that
sample's score. So the loss needs no backward pass: each node where a parameter enters takes its share from
the cotangent that it has already seen. For a convolution or a linear layer that is free, since one weight
gradient, taken against `tangent + derivative * input`, serves both.

It saves time only if the critic is piecewise linear. Otherwise the penalty's own gradient goes back through
the forward graph, and the loss's may as well go with it.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from purepen._core.evaluation import Scores
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.backward import rows
from purepen._torch.compat import private
from purepen._torch.compat.private import NODE_TYPES, Node
from purepen._torch.functions.checks import is_native
from purepen._torch.rules.convolution import Convolution, convolution_of
from purepen._torch.rules.rule import Gradients, Rule, closed_form
from purepen._torch.rules.table import RULES
from purepen._torch.traits import Observations, Obstacle

Root = tuple[Tensor | GradientEdge, Tensor]
"""Where a backward pass starts, and with what."""
_CURVED, _MIXES = "is not piecewise linear", "takes samples out of their rows, or mixes them"
_SPARSE = "has a sparse gradient"
_CONVOLUTION, _ADDMM, _MM, _MUL = (
    NODE_TYPES[f"{name}Backward0"] for name in ("Convolution", "Addmm", "Mm", "Mul")
)
_LAYERS = {_CONVOLUTION: (0, 1, 2), _ADDMM: (1, 2, 0), _MM: (0, 1, None)}
"""The positions of a layer's input, weight and bias among its node's operands."""


def pays(data: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Every layer then needs our own Function, which on a small critic costs more time than a pass."""
    rows = data.shape[0] if data.ndim else 1
    return max(data.numel(), rows * sum(map(Tensor.numel, parameters)) // 128) >= xp.SMALL


class Merge:
    """The merge of one evaluation. If its first pass meets no `obstacle`, the loss may use `scores`.

    Attributes:
        rules: Those that single nodes take in that pass.
        needs_graph: Whether a node of the forward graph has to run again after it.
    """

    def __init__(self, scores: Scores, x: Sequence[Tensor], part: graph.Subgraph, seen: Observations) -> None:
        """`part` is the graph of its forward pass."""
        self.obstacle: Obstacle | None = None
        self.rules: dict[Node, Rule] = {}
        self.needs_graph = False
        self._entries: dict[Node, list[int]] = {}  # where parameters enter, and as which operands
        self._region: dict[Node, Sequence[rows.Metadata]] = {}
        self._shares: list[Tensor] = []
        self._sums: list[tuple[GradientEdge, Tensor, torch.Size]] = []
        self._cotangents: list[tuple[Node, Gradients, list[int]]] = []
        self._size = len(part.nodes) + len(part.ends)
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
        if self.obstacle:
            self.forget_graph()

    def _survey(self, x: Sequence[Tensor], part: graph.Subgraph, *, has_hidden_code: bool) -> None:
        live, region, samples = set(part.edges(x)) - {None}, self._region, self.scores.shape[0]
        can_ask = self.scores.is_cpu and not private.is_tracing()  # elsewhere the host would have to wait
        for node, parents in part.parents.items():
            if live.isdisjoint(parents):
                continue
            live.add(node)
            if not (is_later := not region.keys().isdisjoint(parents)) and live.issuperset(parents):
                continue
            region[node], moving, operands, others = node._input_metadata, [], [], []
            for position, (parent, number) in enumerate(node.next_functions):
                if parent in live:
                    moving.append(position)
                    operands.append((region.get(parent) or parent._input_metadata)[number])
                elif parent is not None:
                    others.append(position)
            kind, operands = type(node), operands if is_later else []
            if kind in rows.PRODUCTS and not (len(moving) == 1 and moving[0] in rows.PRODUCTS[kind]):
                return self._refuse(node, _CURVED)
            if not rows.are_by_sample([*region[node], *operands], samples):
                return self._refuse(node, _MIXES)
            is_plain = rows.plainly_keeps_rows(node, region[node], operands, moving)
            # CopySlices wraps an op done in place on a view, which may be anyone's Function.
            if not is_plain and (not is_native(node) or (has_hidden_code and "CopySlices" in node.name())):
                return self._refuse(node, "is not known to be piecewise linear")
            if is_later and not (is_plain or can_ask):
                return self._refuse(node, "is not known to be piecewise linear and to keep samples apart")
            if others:
                self._entries[node] = others
            if others and is_plain and (kind is _MUL or (kind in rows.UNSCALED and rows.is_unscaled(node))):
                self.rules[node] = Rule(self._layer if kind in _LAYERS else self._elementwise, "speed")
            elif others or not is_plain:
                self.needs_graph, own = True, RULES.get(kind.__name__)
                if own and own.is_unrecorded:
                    return self._refuse(node, _CURVED)
                other = functools.partial(self._other, own, is_later and not is_plain)
                self.rules[node] = Rule(other, own.reason if own else "speed")
        return None

    def forget_graph(self) -> None:
        """Drop the nodes after the pass. Their hooks hold this object, in a cycle that no collector sees."""
        self.rules, self._entries, self._region = {}, {}, {}

    def _layer(self, node: Node, given: Gradients, results: Gradients) -> Gradients | None:
        (g,), (at, weight_at, bias_at), entries = given, _LAYERS[kind := type(node)], self._entries[node]
        assert g is not None
        if bias_at in entries:
            self._note_sum(node.next_functions[bias_at], g, trailing=g.ndim - 2)
        is_shared = weight_at in entries
        layer: Convolution | _Dense
        if kind is _CONVOLUTION:
            layer, weight, x = convolution_of(node), node._saved_weight, node._saved_input
        elif is_shared:
            layer, weight = _DENSE, node._saved_mat2
            x = node._saved_mat1 if kind is _ADDMM else node._saved_self
        else:
            return None
        both = results[at], g.new_empty(g.shape[0]) if is_shared else None
        found = list(results)
        kept = x.detach() if is_shared else None
        found[at], share = closed_form(both, functools.partial(_second, layer), None, g, weight, kept)
        self._shares += [] if share is None else [share]
        return found

    def _elementwise(self, node: Node, given: Gradients, results: Gradients) -> None:
        """The rule for a node at which a bias or a gain enters."""
        (g,), (position,) = given, self._entries[node]
        assert g is not None
        if node.name() == "MulBackward0":
            g = g.detach() * (node._saved_self if position else node._saved_other).detach()
        self._note_sum(node.next_functions[position], g)

    def _note_sum(self, edge: tuple[Node, int], g: Tensor, trailing: int = 0) -> None:
        """Keep each row's share of an operand that is broadcast to `g`, less `trailing` axes."""
        shape = edge[0]._input_metadata[edge[1]].shape
        padded = (*[1] * (g.ndim - trailing - len(shape)), *shape, *[1] * trailing)
        self._sums.append((GradientEdge(*edge), g.detach().sum_to_size(g.shape[0], *padded[1:]), shape))

    def _other(
        self, own: Rule | None, is_doubted: bool, node: Node, given: Gradients, results: Gradients
    ) -> Gradients | None:
        """The rule for a node that will run again for its share, or must be asked whether it keeps rows."""
        found = own.gradients(node, given, results) if own else None
        entries, results = self._entries.get(node, []), results if found is None else found
        if self.obstacle:
            return found
        made, before = ([g for g in gradients if g is not None] for gradients in (results, given))
        on_path = [None if n in entries else g for n, g in enumerate(results)]
        if any(g.layout is not torch.strided for g in (*before, *on_path) if g is not None):
            self._refuse(node, _SPARSE)
        elif is_doubted and not self._region.keys().isdisjoint(
            graph.nodes_behind(made, [g.grad_fn for g in before])
        ):
            self._refuse(node, _CURVED)
        elif is_doubted and not rows.is_seen_to_keep_rows(node, given, on_path, self.scores.shape[0]):
            self._refuse(node, _MIXES)
        elif entries:
            self._cotangents.append((node, [None if g is None else g.detach() for g in given], entries))
        return found

    def _refuse(self, node: Node, reason: str) -> None:
        self.obstacle = Obstacle(reason, node.name(), node.metadata.get("traceback_", ()))

    def roots(self, by_score: Tensor) -> Iterator[Root]:
        """The loss's gradient, where it leaves the data's path."""
        for share in self._shares:
            yield share, rows.of_rows(by_score, share)
        for edge, sums, shape in self._sums:
            scaled = rows.scaled(sums, by_score)
            yield (
                edge,
                (scaled if scaled.numel() == torch.Size(shape).numel() else scaled.sum(0)).reshape(shape),
            )
        for node, given, entries in self._cotangents:
            starts = [None if g is None else rows.scaled(g, by_score) for g in given]
            yield from _through(node, starts, entries, self._size)


class _Dense:
    """A matrix product, with `Convolution`'s methods."""

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight

    def weight_gradient(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """The weight's gradient, laid out as `weight` is, which for a linear layer is transposed."""
        return x.T @ g if weight.is_contiguous() else (g.T @ x).T


_DENSE = _Dense()


def _second(
    layer: Convolution | _Dense,
    needs: Sequence[bool],
    t: Tensor | None,
    by_row: Tensor | None,
    g: Tensor,
    weight: Tensor,
    x: Tensor,
) -> Gradients:
    """The derivative of a layer's input gradient along `t`, and its share of the loss.

    A share has no value. Its cotangent `by_row` is the loss's derivative by each row's score.
    """
    against, by_weight = t, None
    if by_row is not None:
        factors = by_row.view(-1, *[1] * (x.ndim - 1))
        against = x * factors if t is None else torch.addcmul(t, x, factors)
    if needs[1] and against is not None:
        by_weight = layer.weight_gradient(g, against, weight)
    del against
    return layer(t, weight) if needs[0] and t is not None else None, by_weight, None


def roots(merges: Sequence[Merge], value: Tensor, cotangent: Tensor) -> list[Root]:
    """The roots of the backward pass from `value`, in whose graph the `merges` cut the scores off."""
    scores = [merge.scores for merge in merges]
    found = private.gradients([value], scores, [cotangent], keep=True, record=False) if merges else []
    pairs = [(merge, by_score) for merge, by_score in zip(merges, found, strict=True) if by_score is not None]
    return [
        (value, cotangent),
        *(root for merge, by_score in pairs for root in merge.roots(by_score.flatten())),
    ]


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
