"""`second_derivative="difference"`: the whole pass is one tape, which is replayed at two shifted points."""

import functools
import itertools
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.difference import shifts
from purepen._core.errors import UnsupportedCritic
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree
from purepen._torch.tape.recomputed import Pure, PurepenRecomputed, Recipe, Results, pulled
from purepen._torch.tape.recorder import Recorder, Span, fault_of
from purepen._torch.tape.tape import Tape

_KINKS = re.compile(
    r"_*((leaky_|p|r)?relu6?|hard(tanh|swish|sigmoid|shrink)|softshrink|threshold|selu|abs(olute)?|clip"
    r"|clamp(_min|_max)?|[af]?(max|min)(imum)?|\w*max_pool\w*)_*"
)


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
        raise Unrepeatable("computes part of its scores on another thread or in an extension")
    if not outputs:
        return result, None
    ops = [getattr(op, "__name__", "") for op in tape.ops_after(is_data)]
    known = None if private.in_transform() else [tensor.detach() for tensor in outputs]
    found = PurepenRecomputed.apply(_Scores(tape, known, _epsilon(recorder, ops)), *span.tensors)
    new = dict(zip(map(id, outputs), found, strict=True))
    scores = pytree.tree_unflatten([new.get(id(leaf), leaf) for leaf in leaves], structure)
    return scores, next(filter(_KINKS.fullmatch, ops), None)


def _epsilon(recorder: Recorder, ops: Sequence[str]) -> float:
    """Of the coarsest arithmetic in the pass. TF32 has float16's digits."""
    dtypes = set(recorder.dtypes)
    if recorder.device.type == "cuda" and torch.float32 in dtypes:
        convolves = any(op.startswith("conv") for op in ops)
        if torch.backends.cuda.matmul.allow_tf32 or (convolves and torch.backends.cudnn.allow_tf32):
            dtypes.add(torch.float16)
    return max(torch.finfo(dtype).eps for dtype in dtypes)


class _Scores(Recipe):
    def __init__(self, tape: Tape, known: Results | None, epsilon: float) -> None:
        super().__init__(tape, known)
        self._epsilon = epsilon

    def of_gradients(self, wanted: list[bool], given: list[bool]) -> Recipe:
        return _InputGradient(self.fn, wanted, given, self._epsilon)


class _InputGradient(Recipe):
    def __init__(self, tape: Pure, wanted: list[bool], given: list[bool], epsilon: float) -> None:
        super().__init__(functools.partial(pulled, tape, wanted, given))
        self._tape, self._wanted, self._given, self._epsilon = tape, wanted, given, epsilon

    def gradients(self, tensors: Sequence[Tensor], wanted: list[bool], cotangents: Results) -> Results:
        positions = [position for position, is_wanted in enumerate(self._wanted) if is_wanted]
        moving = {at: v for at, v in zip(positions, cotangents, strict=True) if v is not None}
        steps, weight = shifts(xp, [tensors[at] for at in moving], list(moving.values()), self._epsilon)
        sides = []
        for sign in (1, -1):
            point = list(tensors if private.in_transform() else map(Tensor.detach, tensors))
            for at, step in zip(moving, steps, strict=True):
                point[at] = (point[at] + sign * step).to(point[at].dtype)
            # Weighted from the start, since sharded parameters' gradients are summed over the ranks.
            sides.append(pulled(self._total, wanted, [True], *point, sign * weight))
        return [None if ahead is None else ahead + behind for ahead, behind in zip(*sides, strict=True)]

    def _total(self, *tensors: Tensor) -> list[Tensor]:
        """The scores, summed with the weights that follow the tape's inputs."""
        inputs, weights = tensors[: len(self._wanted)], tensors[len(self._wanted) :]
        scores: Tree = itertools.compress(self._tape(*inputs), self._given)
        return [torch.stack([(xp.widen(a) * w).sum() for a, w in zip(scores, weights, strict=True)]).sum()]
