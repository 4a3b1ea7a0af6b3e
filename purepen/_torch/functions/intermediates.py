"""Custom autograd Functions whose backward uses an intermediate value of their forward.

To autograd that value is a constant, so part of the second derivative is lost. The repair runs `forward` once
more, with a graph, and puts that run's values in the context. The user's `backward` still runs, so a gradient
reversal or a straight-through estimator stays what it is. Each Function is tried once, against a finite
difference of its backward, to see whether it needs the repair and whether that is enough.
"""

import contextlib
import enum
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from purepen._core.errors import UnsupportedCritic
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import Argument, Arguments, Context
from purepen._torch.compat import patches, private
from purepen._torch.compat.private import pytree
from purepen._torch.functions.checks import NoAccumulation, RefusedByVmap
from purepen._torch.random.generators import FullPosition, rewound
from purepen._torch.settings import autocast_off
from purepen._torch.state.leaks import LeakFinder
from purepen._torch.state.undo import UndoLog


class Verdict(enum.Enum):
    SOUND = enum.auto()
    REPAIRABLE = enum.auto()
    LOSSY = enum.auto()
    ONCE = enum.auto()
    """The Function has no second derivative, or cannot be tried. `checks.py` refuses it if one is needed."""


LACKING = (Verdict.LOSSY, Verdict.ONCE)
_verdicts: weakref.WeakKeyDictionary[type, dict[Hashable, Verdict]] = weakref.WeakKeyDictionary()


def twice_differentiable(function: type[Function], verdict: Verdict | None) -> type[Function]:
    """`function`, or a subclass that has its whole second derivative, or one that refuses to give any."""
    if verdict is Verdict.REPAIRABLE:
        return _repaired(function)
    return _refusing(function) if verdict is Verdict.LOSSY else function


def refuse_unless_sound(function: type[Function], args: Arguments, obstacle: str) -> None:
    """Raise if a Function needs the repair, where it cannot have it. `obstacle` says why, and what to do."""
    if verdict_on(function, args) in (Verdict.REPAIRABLE, Verdict.LOSSY):
        raise RefusedByVmap(
            f"The backward of {function.__name__} uses a value that its forward computed, which autograd "
            f"takes for a constant. purepen cannot recompute that value {obstacle}, or save only the "
            "Function's inputs and outputs."
        )


def forward_of(function: type[Function], ctx: Context, args: Arguments) -> Argument:
    """Run a Function's forward, whether or not it has a `setup_context`."""
    if function.setup_context is Function.setup_context:
        return function.forward(ctx, *args)
    function.setup_context(ctx, tuple(args), output := function.forward(*args))
    return output


def spare_context(args: Arguments) -> Context:
    ctx: Context = FunctionCtx()
    ctx.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    return ctx


def _subclass(function: type[Function], **methods: Argument) -> type[Function]:
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(function.__name__, (function,), {**members, patches.OURS: True})


@functools.lru_cache(128)
def _refusing(function: type[Function]) -> type[Function]:
    """A subclass that raises in a backward pass that records a graph. Off the data's path there is none."""

    def backward(ctx: Context, *cotangents: Tensor) -> Argument:
        if torch.is_grad_enabled():
            raise UnsupportedCritic(
                f"The backward of {function.__name__} uses a value that changes with its input, and that "
                "cannot be recomputed with a graph, so its second derivative would be wrong. Compute the "
                'value with torch ops, or pass second_derivative="difference".'
            )
        return function.backward(ctx, *cotangents)

    return _subclass(function, backward=backward)


@functools.lru_cache(128)
def _repaired(function: type[Function]) -> type[Function]:
    def forward(ctx: Context, *args: Argument) -> Argument:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not any(tensor.requires_grad for tensor in tensors):
            return forward_of(function, ctx, args)
        device, spare = tensors[0].device, spare_context(args)
        with torch.enable_grad():
            copies = _copied(args)
        start, output = FullPosition(device), forward_of(function, ctx, args)
        constants = set(map(id, ctx.non_differentiable or ()))
        known = {id(leaf) for leaf in pytree.tree_leaves((args, output))} - constants

        def is_intermediate(value: object) -> bool:
            return xp.is_inexact(value) and id(value) not in known

        def with_graph(own: Argument, twin: Argument) -> Argument:
            if not (is_intermediate(own) and twin.requires_grad):
                return own
            ctx.is_repaired = True
            return twin

        held = {name: v for name, v in vars(ctx).items() if any(map(is_intermediate, pytree.tree_leaves(v)))}
        if held or any(map(is_intermediate, ctx.to_save or ())):
            with contextlib.suppress(RuntimeError):  # as from numpy() or out=; the trial then decides
                with torch.enable_grad(), rewound(device, start), _saving_copies():
                    forward_of(function, spare, copies)
                if ctx.to_save:
                    ctx.save_for_backward(*map(with_graph, ctx.to_save, spare.to_save))
                ctx.__dict__.update(pytree.tree_map(with_graph, held, {n: getattr(spare, n) for n in held}))
        return output

    return _subclass(function, forward=forward, setup_context=Function.setup_context)


def _saving_copies() -> contextlib.ExitStack:
    """A forward is free to work in place. Within `torch.func.grad`, no such hook can be set."""
    stack = contextlib.ExitStack()
    with contextlib.suppress(RuntimeError):
        stack.enter_context(
            torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)
        )
    return stack


def _copied(args: Arguments) -> list[Argument]:
    """Copies of the arguments, with their lists and dicts, which a Function may fill."""
    return pytree.tree_map_only(Tensor, Tensor.clone, list(args))


def verdict_on(function: type[Function], args: Arguments) -> Verdict:
    tensors = [arg for arg in args if _is_tracked(arg)]
    if not tensors or tensors[0].is_meta:
        return Verdict.SOUND
    setting = private.in_transform(), *map(_as_setting, args)
    known = _verdicts.setdefault(function, {})
    if setting not in known:
        if private.is_tracing() or xp.is_capturing(tensors[0].device):
            return Verdict.REPAIRABLE
        with private.temporarily_clear_interpreter_stack(), autocast_off(tensors[0].device):
            known[setting] = _tried(function, args, tensors[0])
    return known[setting]


def _as_setting(arg: object) -> Hashable:
    """What may choose another way through a Function: a flag, a name, a small int, or a float's 0 or 1."""
    if isinstance(arg, float):
        return arg == 0, arg == 1
    is_choice = isinstance(arg, str | enum.Enum | None) or (isinstance(arg, int) and abs(arg) < 16)
    return (arg,) if is_choice else _is_tracked(arg)


def _is_tracked(arg: object) -> bool:
    return (
        isinstance(arg, Tensor) and arg.is_floating_point() and (arg.requires_grad or private.is_wrapped(arg))
    )


def _tried(function: type[Function], args: Arguments, first: Tensor) -> Verdict:
    for trial in _trials(args, first):
        log = UndoLog()
        try:
            with (
                contextlib.suppress(Exception),
                torch.enable_grad(),
                LeakFinder([], log),
                log,
                NoAccumulation(),
            ):
                return _judged(function, trial, first.device)
        finally:
            log.undo()
    return Verdict.ONCE


def _trials(args: Arguments, first: Tensor) -> Iterator[list[Argument]]:
    """Plain copies of the arguments: first as few rows and as many digits as the Function may accept."""

    def copy(arg: Argument, rows: int | None, dtype: torch.dtype) -> Argument:
        if not isinstance(arg, Tensor):
            return arg
        plain = torch.func.debug_unwrap(arg).detach()
        plain = plain if plain.shape == arg.shape else plain.flatten()[: arg.numel()].view(arg.shape)
        plain = plain[:rows] if arg.ndim > 1 and arg.shape[:1] == first.shape[:1] else plain
        plain = plain.to(dtype if plain.is_floating_point() else plain.dtype, copy=True)
        return plain.requires_grad_(_is_tracked(arg))

    for rows in (2, None) if first.numel() >= xp.SMALL else (None,):
        for dtype in torch.float64, torch.float32:
            with contextlib.suppress(TypeError, torch.OutOfMemoryError):  # the device may lack float64
                yield [copy(arg, rows, dtype) for arg in args]


def _judged(function: type[Function], args: Arguments, device: torch.device) -> Verdict:
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, device="cpu").to(like)

    points = {n: arg.detach() if arg.any() else noise(arg) for n, arg in enumerate(args) if _is_tracked(arg)}
    epsilon = max(torch.finfo(point.dtype).eps for point in points.values())
    steps = [point * noise(point) * epsilon ** (1 / 3) for point in points.values()]  # zeros stay zero
    weights: list[Tensor] = []

    def backward_at(sign: int, function: type[Function]) -> tuple[list[Tensor], Sequence[Tensor], bool]:
        x = [
            (point + sign * step).requires_grad_() for point, step in zip(points.values(), steps, strict=True)
        ]
        moved = dict(zip(points, x, strict=True))
        with rewound(device):
            found = function.apply(*_copied([moved.get(n, arg) for n, arg in enumerate(args)]))
            outputs = list(filter(_is_tracked, pytree.tree_leaves(found)))
            is_repaired = hasattr(outputs[0].grad_fn, "is_repaired")
            weights[:] = weights or [noise(output).requires_grad_() for output in outputs]
            found = private.gradients(outputs, x, weights, keep=not sign, record=not sign)
        return (
            x,
            [torch.zeros_like(leaf) if g is None else g for leaf, g in zip(x, found, strict=True)],
            is_repaired,
        )

    (x, here, is_repaired), (_, ahead, _), (_, behind, _) = (
        backward_at(sign, _repaired(function)) for sign in (0, 1, -1)
    )
    if not all(graph.reaches(graph.nodes_behind([g]), weights) for g in here if g.any()):
        return Verdict.ONCE
    if is_repaired:  # unless its second run differs from its first, as when it draws from NumPy
        pairs = zip(here, backward_at(0, function)[1], strict=True)
        if any((ours - own).norm() > epsilon**0.25 * own.norm() for ours, own in pairs):
            return Verdict.LOSSY
    if any(
        _moves_unseen(*gradients, x, steps, epsilon) for gradients in zip(behind, here, ahead, strict=True)
    ):
        return Verdict.LOSSY
    return Verdict.REPAIRABLE if is_repaired else Verdict.SOUND


def _moves_unseen(
    behind: Tensor, here: Tensor, ahead: Tensor, x: list[Tensor], steps: list[Tensor], epsilon: float
) -> bool:
    """Whether a gradient changes smoothly along the `steps`, and otherwise than autograd says."""
    rise, fall = (ahead - here).detach(), (here - behind).detach()
    moved = rise.abs() + fall.abs() > 100 * epsilon * here.detach().abs().mean()
    smooth = moved & ((rise - fall).abs() < 0.2 * rise.abs())  # a mask or a kink jumps on one side only
    count, share = int(smooth.sum()), float(smooth.sum() / moved.sum())
    if count < min(4, here.numel()) or share < 0.6 or not here.requires_grad:
        return False
    inverse = torch.where(smooth, 2 / (rise + fall), 0)
    pulled = torch.autograd.grad(here, x, inverse, retain_graph=True, materialize_grads=True)
    seen = sum(float((part * step).sum()) for part, step in zip(pulled, steps, strict=True)) / count
    return abs(seen - 1) > 0.01 + (1 - share)  # rounding and kinks show in both
