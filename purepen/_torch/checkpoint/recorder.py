"""Note each op of a pass while a span is open, and make a tape of the span."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.checkpoint.tape import Digest, Draws, Slot, Tape, TapedOp, first_of
from purepen._torch.compat import private, trees
from purepen._torch.forward import statistics
from purepen._torch.random.draws import may_draw

_ARRAY = Tensor | np.ndarray
_Known = tuple[Callable[[], Tensor | None], int, int]
"""A weak reference to a tensor, its slot, and the number of the step that made it."""
_UNKNOWN: _Known = (lambda: None, -1, -1)


@dataclasses.dataclass(eq=False)
class Span:
    """A stretch of a pass that is being recorded. Spans nest.

    Attributes:
        transforms: How deep in `torch.func` it began.
        inputs: By slot, each tensor that it read and did not make, with its version at the time.
        fault: What the critic did there that a tape cannot repeat, if anything.
        is_doubtful: Whether code that we cannot see may have written to a tensor there.
        keeps: Whether one of its steps keeps its results.
    """

    first_step: int
    first_node: int
    transforms: int
    inputs: dict[int, tuple[Tensor, int]] = dataclasses.field(default_factory=dict)
    fault: str | None = None
    is_doubtful: bool = False
    keeps: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self.inputs.values()]


class Recorder:
    """`is_state` tells the tensors that the critic may overwrite as it goes, of which a tape keeps copies.

    Attributes:
        is_on: Whether ops are to be given to `run`.
        is_inside: Whether an op is running whose own ops are visible, as a custom Function's are.
    """

    def __init__(self, device: torch.device, is_state: Callable[[Tensor], bool]) -> None:
        self.is_on = self.is_inside = False
        self.device, self._kind, self._is_state = device, device.type, is_state
        self._spans: list[Span] = []
        self._steps: list[TapedOp] = []
        self._known: dict[int, _Known] = {}
        self._numbers = itertools.count()

    def open(self) -> Span:
        if self._spans and private.count_transforms() != self._spans[-1].transforms:
            self.spoil("has a checkpoint inside a transform of its own")
        self._spans.append(
            span := Span(len(self._steps), private.next_node_number(), private.count_transforms())
        )
        self.is_on = True
        return span

    def close(self, span: Span, outputs: Sequence[Tensor]) -> Tape:
        """The span as a function of its inputs. It must have `made` all of `outputs`."""
        slots = [self._known[id(tensor)][1] for tensor in outputs]
        tape = Tape(self._steps[span.first_step :], list(span.inputs), slots, self._kind)
        del self._spans[self._spans.index(span) :]
        if not self._spans:
            self.is_on, self._steps, self._known = False, [], {}
        return tape

    def erase(self, span: Span) -> None:
        """Take a closed span's steps out of those around it, for one step to stand in their place."""
        del self._steps[span.first_step :]
        self._known = {key: known for key, known in self._known.items() if known[2] < span.first_step}

    def made(self, span: Span, tensor: Tensor) -> bool:
        reference, _, made_at = self._known.get(id(tensor), _UNKNOWN)
        return reference() is tensor and made_at >= span.first_step

    def spoil(self, fault: str) -> None:
        for span in self._spans:
            span.fault = span.fault or fault

    def doubt(self) -> None:
        for span in self._spans:
            span.is_doubtful = True

    def call(self, fn: Function, *args: Argument, **kwargs: Argument) -> Argument:
        """Call one of our own functions, and record it as one op if a span is open."""
        return self._run([fn], args, kwargs, None, draws=False) if self.is_on else fn(*args, **kwargs)

    def may_keep(self) -> bool:
        """True once in each block. With more, a call would take over three ordinary steps' memory."""
        span = self._spans[-1]
        is_first, span.keeps = not span.keeps, True
        return is_first

    def run(
        self, ways: Sequence[Function], args: Arguments, kwargs: Keywords, name: str | None = None
    ) -> Argument:
        """Call the first of `ways` that does not return `NotImplemented`, and note that.

        A kernel with a `name` is the user's own code, whose results each replay will check.
        """
        return self._run(ways, args, kwargs, name, draws=bool(name) or may_draw(ways[-1], args, kwargs))

    def _run(
        self, ways: Sequence[Function], args: Arguments, kwargs: Keywords, name: str | None, *, draws: bool
    ) -> Argument:
        if private.count_transforms() != self._spans[-1].transforms:
            self.doubt()  # what leaves the critic's own transform is an input, as from an extension
            return first_of(ways, args, kwargs)[0]
        operands, plain, nested, reads = [*args, *kwargs.values()], [], [], list[int]()

        def noted(operand: Tensor | np.ndarray) -> object:
            if not isinstance(operand, Tensor):
                return operand.copy()
            is_state = operand in running or (not operand.requires_grad and self._is_state(operand))
            reads.append(slot := self._read(operand.clone() if is_state else operand))
            return Slot(slot, scratch=is_state)

        with private.function_modes_off():
            # A norm overwrites its running statistics, and their version does not show it.
            running = set(statistics.updated(args) if ways[-1] in statistics.NORMS else ())
            for position, operand in enumerate(operands):
                if isinstance(operand, Tensor) and operand.requires_grad:
                    reads.append(slot := self._read(operand))
                    plain.append((position, slot))
                    operands[position] = None
                elif type(operand) not in trees.ATOMS:
                    count, operands[position] = len(reads), trees.mapped(_ARRAY, noted, [operand])[0]
                    nested += [position] * (len(reads) > count)
            start = self._before_draws(kwargs.get("generator"), is_python=bool(name)) if draws else None
        settings = torch.is_grad_enabled(), xp.autocast_dtype(self._kind)
        try:
            self.is_on, self.is_inside = False, True
            result, ways = first_of(ways, args, kwargs)
        finally:
            self.is_on, self.is_inside = True, False
        with private.function_modes_off():
            results = (
                [self._wrote(result)]
                if type(result) is Tensor
                else list(map(self._wrote, trees.leaves(result)))
            )
            check = Digest.of(name, result) if name else None
        if (result is None and reads) or results.count(None) < len(results):
            if start and "generator" not in kwargs and start.position.is_current():
                start = None  # so that other threads' draws are not rewound for nothing
            self._steps.append(
                TapedOp(ways, operands, tuple(kwargs), plain, nested, reads, results, settings, start, check)
            )
        return result

    def _before_draws(self, own: torch.Generator | None, *, is_python: bool) -> Draws | None:
        if xp.is_capturing(self.device):
            self.spoil("may draw at random while a CUDA graph is being captured")
            return None
        with private.unobserved():
            return Draws(self.device, own, is_python=is_python)

    def _read(self, tensor: Tensor) -> int:
        """The tensor's slot. It becomes an input of each span that did not make it."""
        reference, slot, made_at = self._known.get(id(tensor), _UNKNOWN)
        if reference() is not tensor:
            self._known[id(tensor)] = _, slot, made_at = weakref.ref(tensor), next(self._numbers), -1
        for span in self._spans:
            if made_at < span.first_step and slot not in span.inputs:
                span.inputs[slot] = tensor, private.version(tensor)
        return slot

    def _wrote(self, leaf: object) -> int | None:
        if not isinstance(leaf, Tensor):
            return None
        self._known[id(leaf)] = weakref.ref(leaf), (slot := next(self._numbers)), len(self._steps)
        return slot


def fault_of(span: Span, tape: Tape, outputs: Sequence[Tensor]) -> str | None:
    """Why the tape cannot stand for the span that gave `outputs`, if it cannot."""
    if span.fault is not None:
        return span.fault
    if any(private.version(tensor) != version for tensor, version in span.inputs.values()):
        return "changes a tensor in place that it did not make"
    if not span.is_doubtful or private.is_tracing():
        return None
    if any(xp.is_capturing(output.device) or output.is_meta for output in outputs):
        return "allocates a tensor, which cannot be checked without reading the device"
    for again, output in zip(tape(*span.tensors), outputs, strict=True):
        size = torch.linalg.vector_norm(xp.widen(output.detach()))
        error = torch.linalg.vector_norm(xp.widen(again.detach() - output.detach()))
        if xp.anywhere(~(error <= xp.epsilon(output) ** 0.5 * size) & size.isfinite()):
            return "fills a tensor from outside torch, and not within an autograd.Function"
    return None
