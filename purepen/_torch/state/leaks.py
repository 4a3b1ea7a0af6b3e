"""Whether a trial's numbers, which may be a probe's NaNs, outlive it where no undo can reach them."""

import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import private, trees
from purepen._torch.state.undo import UndoLog

_REBIND = vars(Tensor.__base__)["data"].__set__
_TO_PYTHON = frozenset(("item", "tolist", "numpy", "__float__", "__int__", "__array__", "__dlpack__"))


class LeakFinder(TorchFunctionMode):
    """Follows what is computed from `data`. It tells the `log` of `tensor.data = ...`, which is no kernel."""

    def __init__(self, data: Iterable[Tensor], log: UndoLog) -> None:
        self._given, self._log, self._was_read = set(map(id, data)), log, False
        self._derived = weakref.WeakValueDictionary[int, Tensor]()

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        if func == private.reset_hooks:
            return func(*args)
        if func == _REBIND:
            self._log.save(args[0], id(args[0]))
        operands, result = set(map(id, trees.tensors((args, kwargs)))), func(*args, **kwargs or {})
        if any(key in self._given or key in self._derived for key in operands):
            self._was_read |= getattr(func, "__name__", "") in _TO_PYTHON
            self._derived.update(
                (id(made), made) for made in trees.tensors(result) if id(made) not in operands
            )
        return result

    @property
    def survivors(self) -> dict[int, Tensor]:
        """The tensors that are still alive, by their ids."""
        return dict(self._derived)

    @property
    def leaked(self) -> bool:
        """Ask once the trial's results are dropped."""
        return self._was_read or bool(self._derived)
