"""`second_derivative="difference"`: the whole pass is one tape, which is replayed at two shifted points."""

import functools
import itertools
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.difference import shifted
from purepen._core.errors import UnsupportedCritic
from purepen._torch import arrays as xp
from purepen._torch import graph, zeros
from purepen._torch.compat import private
from purepen._torch.compat.features import find
from purepen._torch.compat.private import pytree
from purepen._torch.tape.recomputed import Pure, PurepenRecomputed, Recipe, Results, pulled
from purepen._torch.tape.recorder import Recorder, Span, fault_of
from purepen._torch.tape.tape import Tape

_KINKS = re.compile(
    r"_*((leaky_|p|r)?relu6?|hard(tanh|swish|sigmoid|shrink)|softshrink|threshold|selu|abs(olute)?|clip"
    r"|clamp(_min|_max)?|[af]?(max|min)(imum)?|\w*max_pool\w*)_*"
)
_CUDNN = {"cudnn.conv": re.compile("conv"), "cudnn.rnn": re.compile("(lstm|gru|rnn_tanh|rnn_relu)$")}


class Unrepeatable(UnsupportedCritic):
    def __init__(self, fault: str) -> None:
        super().__init__(
            'second_derivative="difference" repeats the ops of critic_fn at two other points, but it '
            f'{fault}. Leave that out, or use second_derivative="exact" or kind="approx-r1".'
        )


def differenced(recorder: Recorder, span: Span, data: Tree, result: Tree) -> tuple[Tree, str | None]:
    """`result`, whose second derivative by `data` is a difference; and an op behind it that has a kink."""
    if private.in_forward_mode():
        raise Unrepeatable("is being differentiated in forward mode")
    x, (leaves, structure) = pytree.tree_leaves(data), pytree.tree_flatten(result)
    outputs = list({id(t): t for t in leaves if xp.is_float(t) and recorder.made(span, t)}.values())
    tape, is_data = recorder.close(span, outputs), [any(t is leaf for leaf in x) for t in span.tensors]
    others = [tensor for tensor, given in zip(span.tensors, is_data, strict=True) if not given]
    others += [t for t in leaves if isinstance(t, Tensor) and not any(t is made for made in outputs)]
    if fault := fault_of(span, tape, outputs):
        raise Unrepeatable(fault)
    if graph.reaches(graph.nodes_behind(others), [leaf for leaf in x if leaf.requires_grad]):
        raise Unrepeatable("computes part of its scores in vmap, on another thread or in an extension")
    if not outputs:
        return result, None
    ops = [getattr(op, "__name__", "") for op in tape.ops_after(is_data)]
    known = None if private.in_transform() else [tensor.detach() for tensor in outputs]
    reached = [True] * len(span.tensors)
    if known is not None:
        spared = set(graph.nodes_behind(outputs)) - zeros.behind_gradient(outputs, x, zeros.by_formula)
        reached = [spared.isdisjoint(zeros.edges([tensor])) for tensor in span.tensors]
    found = PurepenRecomputed.apply(_Scores(tape, known, _epsilon(recorder, ops), reached), *span.tensors)
    new = dict(zip(map(id, outputs), found, strict=True))
    scores = pytree.tree_unflatten([new.get(id(leaf), leaf) for leaf in leaves], structure)
    return scores, next(filter(_KINKS.fullmatch, ops), None)


def _epsilon(recorder: Recorder, ops: Sequence[str]) -> float:
    """Of the coarsest arithmetic in the pass. TF32 has float16's digits."""
    dtypes = set(recorder.dtypes)
    if recorder.device.type == "cuda" and torch.float32 in dtypes:
        kinds = ["cuda.matmul", *(kind for kind, names in _CUDNN.items() if any(map(names.match, ops)))]
        if any(map(_allows_tf32, kinds)):
            dtypes.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def _allows_tf32(kind: str) -> bool:
    """Where torch has `fp32_precision`, reading `allow_tf32` raises once the two have been mixed."""
    precision = find(f"backends.{kind}.fp32_precision")
    if precision is not None:
        return precision == "tf32"
    return (torch.backends.cuda.matmul if kind == "cuda.matmul" else torch.backends.cudnn).allow_tf32


class _Scores(Recipe):
    """`reached` tells the inputs on which the input gradient may depend."""

    def __init__(self, tape: Tape, known: Results | None, epsilon: float, reached: list[bool]) -> None:
        super().__init__(tape, known)
        self._epsilon, self._reached = epsilon, reached

    def gradients(self, tensors: Sequence[Tensor], wanted: list[bool], cotangents: Results) -> Results:
        if not torch.is_grad_enabled():
            return super().gradients(tensors, wanted, cotangents)
        with torch.no_grad():
            found = super().gradients(tensors, wanted, cotangents)
        positions = itertools.compress(range(len(wanted)), wanted)
        known = {at: g.detach() for at, g in zip(positions, found, strict=True) if g is not None}
        weights = [cotangent for cotangent in cotangents if cotangent is not None]
        total = functools.partial(_total, self.fn, [cotangent is not None for cotangent in cotangents])
        recipe = _InputGradient(total, list(known), self._epsilon, self._reached)
        results = iter(PurepenRecomputed.apply(recipe, *tensors, *weights, *known.values()))
        return [None if g is None else next(results) for g in found]


def _total(tape: Pure, given: list[bool], *tensors: Tensor) -> list[Tensor]:
    """The `given` scores, summed with the weights that follow the tape's inputs."""
    scores: Tree = itertools.compress(tape(*tensors[: -sum(given)]), given)
    pairs = zip(scores, tensors[-sum(given) :], strict=True)
    return [torch.stack([(xp.widen(array) * weight).sum() for array, weight in pairs]).sum()]


class _InputGradient(Recipe):
    """Its inputs are `total`'s arguments, then the gradients of those at `positions`, which it passes on."""

    def __init__(self, total: Pure, positions: list[int], epsilon: float, reached: list[bool]) -> None:
        super().__init__(lambda *tensors: [g.clone() for g in tensors[len(tensors) - len(positions) :]])
        self._total, self._positions, self._epsilon, self._reached = total, positions, epsilon, reached

    def gradients(self, tensors: Sequence[Tensor], wanted: list[bool], cotangents: Results) -> Results:
        count = len(tensors) - len(self._positions)
        arguments = list(tensors[:count] if private.in_transform() else map(Tensor.detach, tensors[:count]))
        moving = [
            p for p in zip(self._positions, tensors[count:], cotangents, strict=True) if p[2] is not None
        ]
        positions, g, v = map(list, zip(*moving, strict=True))

        def gradients_at(point: list[Tensor], wanted: list[bool], weight: Tensor) -> Tree:
            moved = dict(zip(positions, point, strict=True))
            return pulled(
                self._total, wanted, [True], *(moved.get(*pair) for pair in enumerate(arguments)), weight
            )

        by_data, one = [at in positions for at in range(count)], xp.widen(v[0].new_ones(()))
        x = [arguments[at] for at in positions]
        *points, weight = shifted(xp, x, g, v, lambda point: gradients_at(point, by_data, one), self._epsilon)
        # Weighted from the start, since sharded parameters' gradients are summed over the ranks.
        reached = [*self._reached, *[True] * (count - len(self._reached))]
        asked = [is_wanted and is_reached for is_wanted, is_reached in zip(wanted, reached, strict=False)]
        ends = zip(points, (weight, -weight), strict=True) if any(asked) else ()
        sides = [gradients_at(point, asked, factor) for point, factor in ends]
        sums = (None if ahead is None else ahead + behind for ahead, behind in zip(*sides, strict=True))
        return [next(sums) if is_asked else None for is_asked in itertools.compress(asked, wanted)]
