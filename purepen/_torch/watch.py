"""The function mode that sees every torch call in a critic's forward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from purepen._torch import draws, private, rng
from purepen._torch.rewrites.common import batched
from purepen._torch.sources import Sources
from purepen._torch.writes import UndoLog

Rules = Mapping[Callable[..., Any], Callable[..., Any]]
"""From a torch function to one that takes its arguments and gives its result, or NotImplemented."""


class Order(NamedTuple):
    """The `rules` for a pass, and those that only a higher derivative needs.

    The latter are `put_off`: they apply inside `torch.func`, where no one knows how many are to come.
    """

    rules: Rules
    put_off: Rules


class RuleSet(NamedTuple):
    """For a pass that is differentiated once, twice, and by a critic that takes a gradient of its own."""

    once: Order
    twice: Order
    more: Order


class DifferentiatesInside(BaseException):
    """The critic takes a gradient through an op that was left to a kernel with too few derivatives."""


NO_RULES = RuleSet(*[Order({}, {})] * 3)
_DIFFERENTIATORS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
REBIND = vars(Tensor.__base__)["data"].__set__
_HOOKING = {Tensor.register_hook, vars(Tensor.__base__)["grad_fn"].__get__}

# Where (running_mean, running_var, training) stand in each spelling of a norm that updates statistics.
_NORMS: dict[Any, tuple[int, int, str]] = {
    F.batch_norm: (1, 5, "training"),
    torch.batch_norm: (3, 5, "training"),
    torch.native_batch_norm: (3, 5, "training"),
    F.instance_norm: (1, 5, "use_input_stats"),
    torch.instance_norm: (3, 5, "use_input_stats"),
}


class Watch(TorchFunctionMode):
    """Swaps in stand-ins for closed-over tensors, applies the rules, and notes what it saw.

    Attributes:
        saw_batch_norm: A batch norm ran in training mode.
        saw_statistics: A norm had running statistics to update.
        saw_float16: An op returned float16.
        saw_hook: The critic may have put a hook on its graph.
        put_off: Rules that apply only inside `torch.func`.
        freezes: Whether stand-ins for closed-over tensors are given no gradient.
        buffer_ids: The call's own copies of buffers.
    """

    def __init__(self, sources: Sources | None, undo: UndoLog, *, freezes: bool = False) -> None:
        super().__init__()
        self.sources, self.undo, self.freezes = sources, undo, freezes
        self.rules: Rules = {}
        self.put_off: Rules = {}
        self._went_without = False
        self.buffer_ids: set[int] = set()
        self.saw_batch_norm = self.saw_statistics = self.saw_float16 = self.saw_hook = False

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if rng.is_waiting() and draws.may_draw(func, args, kwargs):
            rng.before_draw()
        if self.sources is not None:
            args = self._stand_ins(args)
            if kwargs:
                kwargs = dict(zip(kwargs, self._stand_ins(tuple(kwargs.values())), strict=True))
        if func in _NORMS:
            args, kwargs = self._guard_statistics(func, list(args), dict(kwargs))
        elif func in _HOOKING:
            self.saw_hook = True
        elif func == REBIND:
            if private.in_transform():  # torch would crash
                raise RuntimeError("Assigning to a tensor's .data is not possible inside torch.func.")
            self.undo.before_rebinding(args[0])
        elif (target := _overwritten(func, args, kwargs)) is not None and id(target) not in self.buffer_ids:
            self.undo.before_write(target)

        result = False if func is private.mask_is_left_aligned else NotImplemented
        rule = self.rules.get(func)
        if func in self.put_off:
            if private.in_transform():
                rule = self.put_off[func]
            else:
                self._went_without = True
        elif self._went_without and kwargs.get("create_graph") and self.put_off and func in _DIFFERENTIATORS:
            raise DifferentiatesInside
        if rule is not None and "out" not in kwargs and (not types or types == (Tensor,)):
            result = rule(*args, **kwargs)
        if result is NotImplemented and func is F.multi_head_attention_forward:
            with self:  # written in Python, so the rules can apply inside it
                result = private.without_dispatch(func)(*args, **kwargs)
        elif result is NotImplemented:
            result = func(*args, **kwargs)
        if type(result) is Tensor and result.dtype is torch.float16:
            self.saw_float16 = True
        return result

    def _stand_ins(self, values: Sequence[Any]) -> Any:
        assert self.sources is not None
        swapped = None
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                if not value.requires_grad:
                    continue
                new = self.sources.stand_in(value)
                if self.freezes and new is not value:
                    new = new.detach()
            elif type(value) in (list, tuple) and value and not isinstance(value[0], int):
                new = self._stand_ins(value)
            else:
                continue
            if new is not value:
                swapped = swapped or list(values)
                swapped[index] = new
        return values if swapped is None else type(values)(swapped)  # type: ignore[call-arg]

    def _guard_statistics(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Let a norm update only the call's own copies of running statistics, and only if it can."""
        first, flag_position, flag = _NORMS[func]
        training = (
            args[flag_position] if len(args) > flag_position else kwargs.get(flag, func is F.instance_norm)
        )
        self.saw_batch_norm |= bool(training) and flag == "training"
        x = args.pop(0) if args else kwargs.pop("input")
        # torch's CPU kernel misreads a lone sample whose strides are channels-last but for the batch's.
        args.insert(0, x.contiguous() if x.shape[:1] == (1,) else x)
        per_sample = batched(x)
        for position, name in enumerate(("running_mean", "running_var"), first):
            statistic = args[position] if len(args) > position else kwargs.get(name)
            if statistic is None:
                continue
            self.saw_statistics |= bool(training)
            if not training:
                statistic = statistic.detach()
            elif id(statistic) not in self.buffer_ids or (per_sample and not batched(statistic)):
                statistic = None
            if len(args) > position:
                args[position] = statistic
            else:
                kwargs[name] = statistic
        return tuple(args), kwargs


def _overwritten(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    name = getattr(func, "__name__", "")
    if (name[-1:] == "_" and (name[-2:] != "__" or name[:3] == "__i" or name == "__setitem__")) or (
        kwargs and kwargs.get("inplace")
    ):
        target = args[0] if args else kwargs.get("tensor")
    elif kwargs and kwargs.get("max_norm") is not None:
        target = args[1]
    else:
        target = kwargs.get("out")
    outside_graph = isinstance(target, Tensor) and target.grad_fn is None and not private.is_wrapped(target)
    return target if outside_graph else None
