"""Passes that see each op's operands, since a module's own tensors are not the ones to use."""

from collections.abc import Sequence

from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import private
from purepen._torch.forward.ops import ASKING
from purepen._torch.forward.passes import ForwardPass
from purepen._torch.traits import Restart

_OF_PLAIN_TENSORS = (Tensor.data_ptr, *private.SETTING_FLAG)
"""What a tensor of `torch.func`'s cannot be asked. An RNN asks the first on a GPU."""


class Substituting(ForwardPass):
    """Gives each op `StandIns.by_id`. Swapping entries would miss a weight reached by a second reference."""

    stand_ins: dict[int, Tensor | None]

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        if func == private.reset_hooks:
            return func(*args)
        if func in ASKING and not kwargs:
            stand_in = self.stand_ins.get(id(args[0]))
            return func(args[0] if stand_in is None else stand_in, *args[1:])
        kwargs = kwargs or {}
        operands, keywords = self._operands(args), self._keywords(kwargs)
        if operands is args and keywords is kwargs:
            return super().__torch_function__(func, types, args, kwargs)
        if func in _OF_PLAIN_TENSORS and private.is_wrapped(operands[0]):
            return super().__torch_function__(func, types, args, kwargs)
        types = [kind for kind in types if any(type(operand) is kind for operand in operands)]
        result = super().__torch_function__(func, types, operands, keywords)
        # An op that returns its operand returns the module's own tensor: `self.n += 1` assigns no stand-in.
        if "out" in kwargs and result is keywords["out"]:
            return kwargs["out"]
        return args[0] if args and result is operands[0] else result

    def call_function(self, apply: Function, args: Arguments, kwargs: Keywords) -> Argument:
        return super().call_function(apply, self._operands(args), self._keywords(kwargs))

    def returned(self, result: Argument) -> Argument:
        return self._operands([result])[0]

    def _keywords(self, kwargs: Keywords) -> Keywords:
        values = tuple(kwargs.values())
        swapped = self._operands(values)
        return kwargs if swapped is values else dict(zip(kwargs, swapped, strict=True))

    def _operands(self, values: Arguments) -> Argument:
        """The values with their stand-ins, also in lists and tuples. The same object if there are none."""
        swapped = None
        for index, value in enumerate(values):
            new = (
                self._operands(value)
                if type(value) in (list, tuple)
                else self.stand_ins.get(id(value), value)
            )
            if new is None and value is not None:
                raise Restart("gathers_all")
            if new is not value:
                swapped = swapped or list(values)
                swapped[index] = new
        return values if swapped is None else type(values)(swapped)  # type: ignore[call-arg]
