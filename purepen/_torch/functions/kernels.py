"""`second_derivative="difference"`: a kernel that lacks one is a checkpoint, whose second is a difference."""

import contextlib
import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._core import difference
from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import Arguments, Keywords
from purepen._torch.checkpoint.blocks import Checkpoints
from purepen._torch.checkpoint.recomputed import PurepenRecomputed, Recipe, Results, pulled
from purepen._torch.checkpoint.recorder import Span
from purepen._torch.checkpoint.tape import Tape
from purepen._torch.compat import private
from purepen._torch.compat.collectives import count_collectives
from purepen._torch.compat.private import pytree
from purepen._torch.functions.precision import in_full_float32
from purepen._torch.random.generators import rewound

_lacking: dict[Function, bool] = {}


def lacks_second_derivative(op: Function, args: Arguments, kwargs: Keywords) -> bool:
    """Whether a custom op has no second derivative. It is tried once, on copies."""
    operands = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if xp.is_trainable(leaf)]
    if not (operands and torch.is_grad_enabled()):
        return False
    if op not in _lacking:
        _lacking[op] = True
        args, kwargs = pytree.tree_map_only(Tensor, graph.fresh, (args, kwargs))
        x = list(filter(xp.is_trainable, pytree.tree_leaves((args, kwargs))))
        with contextlib.suppress(RuntimeError), rewound(x[0].device):
            outputs = list(filter(xp.is_trainable, pytree.tree_leaves(op(*args, **kwargs))))
            weights = [torch.ones_like(output, requires_grad=True) for output in outputs]
            first = [
                g
                for g in torch.autograd.grad(outputs, x, weights, True, True, allow_unused=True)
                if g is not None
            ]
            torch.autograd.grad(first, weights, list(map(torch.ones_like, first)))
            _lacking[op] = False
    return _lacking[op]


def differenced(checkpoints: Checkpoints, span: Span, name: str, operands: Tree, result: Tree) -> Tree:
    """`result`, of the one kernel that `span` holds."""
    if private.in_forward_mode():
        span.fault = "is differentiated in forward mode"
    elif not (private.in_transform() or graph.comes_from(result, operands)):
        span.fault = "closes over a trainable tensor"
    result, fault = checkpoints.replaced(span, result, functools.partial(_Kernel, name))
    if fault:
        raise _unrepeatable(name, fault)
    return result


def _unrepeatable(name: str, fault: str) -> UnsupportedCritic:
    return UnsupportedCritic(
        f'second_derivative="difference" runs {name} again at other points, but it {fault}. Leave that out, '
        'or use kind="approx-r1".'
    )


class _Kernel(Recipe):
    def __init__(self, name: str, tape: Tape, known: Results | None) -> None:
        super().__init__(tape, known)
        self._name, self._tape = name, tape

    def gradients(self, tensors: Sequence[Tensor], wanted: list[bool], cotangents: Results) -> Results:
        given = [cotangent is not None for cotangent in cotangents]
        recipe = _Gradient(self._name, self._tape, wanted, given)
        return PurepenRecomputed.apply(recipe, *tensors, *itertools.compress(cotangents, given))


class _Gradient(Recipe):
    """A kernel's first derivative: from its inputs and the `given` cotangents, the `wanted` gradients."""

    def __init__(self, name: str, tape: Tape, wanted: list[bool], given: list[bool]) -> None:
        super().__init__(functools.partial(pulled, tape, wanted, given))
        self._name, self._tape, self._wanted, self._given = name, tape, wanted, given

    def results(self, *tensors: Tensor) -> Results:
        try:
            return self._whole(super().results(*tensors))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or private.in_transform():
                raise
            raise _unrepeatable(self._name, f"fails on copies of its inputs ({error})") from error

    def gradients(self, tensors: Sequence[Tensor], wanted: list[bool], cotangents: Results) -> Results:
        count, tensors = len(self._wanted), [t if private.in_transform() else t.detach() for t in tensors]
        directions = zip(itertools.compress(range(count), self._wanted), cotangents, strict=True)
        moving = {position: v for position, v in directions if v is not None}
        asked = [position in moving or wanted[position] for position in range(count)]

        def at(point: list[Tensor]) -> difference.Reading:
            moved, outputs = dict(zip(moving, point, strict=True)), list[Tensor]()

            def kernel(*inputs: Tensor) -> list[Tensor]:
                outputs[:] = self._tape(*inputs, checks=False)
                return outputs

            collectives = count_collectives()
            found = pulled(kernel, asked, self._given, *(moved.get(*pair) for pair in enumerate(tensors)))
            if count_collectives() != collectives:  # every rank sees this before any chooses a step
                raise _unrepeatable(self._name, "communicates with other ranks, which take other steps")
            kept = [output.detach() for output in itertools.compress(outputs, self._given)]
            return difference.Reading(list(self._whole(found)), kept)

        positions = list(itertools.compress(range(count), asked))
        epsilon = max(torch.finfo(tensor.dtype).eps for tensor in tensors if tensor.is_floating_point())
        x, v, own = [tensors[n] for n in moving], list(moving.values()), list(map(positions.index, moving))
        # A difference magnifies rounding, and TF32's would then be over 1%.
        found = in_full_float32(
            lambda: difference.along(xp, at, x, v, own, tensors[count:], epsilon, self._name)
        )
        by_position = dict(zip([*positions, *range(count, len(tensors))], found, strict=True))
        return [by_position[position] for position in itertools.compress(range(len(tensors)), wanted)]

    def _whole(self, gradients: Results) -> list[Tensor]:
        if any(gradient is None for gradient in gradients):
            raise _unrepeatable(self._name, "gives no gradient to a copy of an input")
        return [gradient for gradient in gradients if gradient is not None]
