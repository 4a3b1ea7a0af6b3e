"""Note each op of a pass while a span is open, and make a tape of the span."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.checkpoint.tape import Check, Draws, Slot, Step, Tape, first_of, leaves_of, mapped
from purepen._torch.compat import private
from purepen._torch.forward import statistics
from purepen._torch.random.draws import may_draw

_ARRAY = Tensor | np.ndarray


class Input(NamedTuple):
    """A tensor that a span read and did not make, and its version at the time."""

    tensor: Tensor
    version: int

    @property
    def has_changed(self) -> bool:
        return private.version(self.tensor) != self.version


@dataclasses.dataclass(eq=False)
class Span:
    """A stretch of a pass that is being recorded. Spans nest.

    Attributes:
        transforms: How deep in `torch.func` it began.
        fault: What the critic did there that a tape cannot repeat, if anything.
        is_doubtful: Whether code that we cannot see may have written to a tensor there.
    """

    first_step: int
    first_node: int
    transforms: int
    inputs: dict[int, Input] = dataclasses.field(default_factory=dict)
    fault: str | None = None
    is_doubtful: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [given.tensor for given in self.inputs.values()]


class _Known(NamedTuple):
    reference: weakref.ref[Tensor]
    slot: int
    made_at: int


class Recorder:
    """`is_state` tells the tensors that the critic may overwrite as it goes, of which a tape keeps copies.

    Attributes:
        is_on: Whether ops are to be given to `run`.
        is_inside: Whether an op is running whose own ops are visible, as a custom Function's are.
    """

    def __init__(self, device: torch.device, is_state: Callable[[Tensor], bool]) -> None:
        self.is_on = self.is_inside = False
        self.device, self._is_state = device, is_state
        self._spans: list[Span] = []
        self._steps: list[Step] = []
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
        slots = [self._known[id(tensor)].slot for tensor in outputs]
        tape = Tape(self._steps[span.first_step :], list(span.inputs), slots, self.device.type)
        del self._spans[self._spans.index(span) :]
        if not self._spans:
            self.is_on, self._steps, self._known = False, [], {}
        return tape

    def erase(self, span: Span) -> None:
        """Take a closed span's steps out of those around it, for one step to stand in their place."""
        del self._steps[span.first_step :]
        self._known = {key: known for key, known in self._known.items() if known.made_at < span.first_step}

    def made(self, span: Span, tensor: Tensor) -> bool:
        known = self._find(tensor)
        return known is not None and known.made_at >= span.first_step

    def spoil(self, fault: str) -> None:
        for span in self._spans:
            span.fault = span.fault or fault

    def doubt(self) -> None:
        for span in self._spans:
            span.is_doubtful = True

    def call(self, fn: Function, *tensors: Tensor) -> Argument:
        """One of our own functions, as a step if a span is open."""
        return self._run([fn], tensors, {}, None, draws=False) if self.is_on else fn(*tensors)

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
        reads: list[int] = []

        def noted(operand: Tensor | np.ndarray) -> object:
            if not isinstance(operand, Tensor):
                return operand.copy()
            slot = self._read(operand, is_state=operand in running or self._is_state(operand))
            reads.append(slot.number)
            return slot

        with private.function_modes_off():
            # A norm overwrites its running statistics, and their version does not show it.
            running = set(statistics.updated(ways[-1], args, kwargs) if ways[-1] in statistics.NORMS else ())
            operands = mapped(_ARRAY, noted, (tuple(args), kwargs))
            start = self._before_draws(kwargs.get("generator"), is_python=bool(name)) if draws else None
        settings = torch.is_grad_enabled(), xp.autocast_dtype(self.device.type)
        try:
            self.is_on, self.is_inside = False, True
            result, ways = first_of(ways, args, kwargs)
        finally:
            self.is_on, self.is_inside = True, False
        with private.function_modes_off():
            results = [self._wrote(leaf) for leaf in leaves_of(result)]
            check = Check.of(name, result) if name else None
        if (result is None and reads) or results.count(None) < len(results):
            if start and "generator" not in kwargs and start.position.is_current():
                start = None  # so that other threads' draws are not rewound for nothing
            self._steps.append(Step(ways, operands, reads, results, settings, start, check))
        return result

    def _before_draws(self, own: torch.Generator | None, *, is_python: bool) -> Draws | None:
        if xp.is_capturing(self.device):
            self.spoil("may draw at random while a CUDA graph is being captured")
            return None
        with private.unobserved():
            return Draws(self.device, own, is_python=is_python)

    def _read(self, tensor: Tensor, *, is_state: bool) -> Slot:
        if is_state:
            tensor = tensor.clone()
        known = self._find(tensor) or self._add(tensor, made_at=-1)
        for span in self._spans:
            if known.made_at < span.first_step and known.slot not in span.inputs:
                span.inputs[known.slot] = Input(tensor, private.version(tensor))
        return Slot(known.slot, scratch=is_state)

    def _wrote(self, leaf: object) -> int | None:
        if not isinstance(leaf, Tensor):
            return None
        return self._add(leaf, made_at=len(self._steps)).slot

    def _find(self, tensor: Tensor) -> _Known | None:
        known = self._known.get(id(tensor))
        return known if known is not None and known.reference() is tensor else None

    def _add(self, tensor: Tensor, *, made_at: int) -> _Known:
        self._known[id(tensor)] = known = _Known(weakref.ref(tensor), next(self._numbers), made_at)
        return known


def fault_of(span: Span, tape: Tape, outputs: Sequence[Tensor]) -> str | None:
    """Why the tape cannot stand for the span that gave `outputs`, if it cannot."""
    if span.fault is not None:
        return span.fault
    if any(given.has_changed for given in span.inputs.values()):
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
