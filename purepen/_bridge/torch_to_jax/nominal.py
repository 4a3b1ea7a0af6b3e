"""Let a critic see its own dtypes while `float64.py` widens its arithmetic.

A tensor's *nominal* dtype is the one that it would have had. The user's code is told that, so that it may
assert a dtype, branch on one, or key a cache by one. purepen's own code is told the truth.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import FrameType

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from purepen._bridge.torch_to_jax.float64 import CASTS, dtype_asked_by
from purepen._core.arrays import Tree
from purepen._core.errors import library_of
from purepen._core.options import Function
from purepen._torch.arrays import Argument, is_inexact
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree
from purepen._torch.functions.checks import NoAccumulation
from purepen._torch.random.generators import OwnGenerators

_LIKE_SECOND = (Tensor.to, Tensor.type_as)
_CASTING = (*CASTS, *_LIKE_SECOND, Tensor.type, torch.as_tensor, torch.asarray)
_LIKE_FIRST = (Tensor.view_as, Tensor.reshape_as, Tensor.expand_as, Tensor.new_tensor)


class Dtypes:
    """The nominal dtypes of one crosscheck, learnt from a run in the critic's own precision.

    They are kept as real dtypes: float32 stands for complex64 too.

    Attributes:
        usual: That of a tensor which was made out of sight, such as a cotangent or a stand-in.
    """

    def __init__(self) -> None:
        self.usual = torch.get_default_dtype()
        self._of_arguments: dict[str, torch.dtype] = {}
        self._truly_wide, self._labels = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def learning(self, function: Function) -> Function:
        """`function`, for the run in its own precision."""

        def learn(*args: Tree, **kwargs: Tree) -> Tree:
            self._of_arguments.update((path, _precision(tensor)) for path, tensor in _by_path(args, kwargs))
            with _NoteWide(self._truly_wide):
                return function(*args, **kwargs)

        return learn

    def labelling(self, function: Function) -> Function:
        """`function`, with the nominal dtypes that its arguments had while `learning`."""

        def label(*args: Tree, **kwargs: Tree) -> Tree:
            for path, tensor in _by_path(args, kwargs):
                self.label(tensor, self._of_arguments.get(path, self.usual))
            return self.show_to(function, *args, **kwargs)

        return label

    def show_to(self, function: Function, /, *args: Tree, **kwargs: Tree) -> Tree:
        """Call it under a mode that is above the runtime's, and so sees the critic's own tensors and ops."""
        with _Nominal(self):
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Show the nominal dtypes to the user's code outside a forward pass, such as a custom `backward`.

        A tensor that outlives the block, in a cache say, is then cast to its nominal dtype.
        """
        try:
            with _Nominal(self):
                yield
        finally:
            with private.function_modes_off():
                for tensor in list(self._labels):
                    if not private.is_wrapped(tensor):
                        tensor.data = tensor.detach().to(_like(self._labels[tensor], tensor.dtype))

    def of(self, tensor: Tensor) -> torch.dtype:
        true = _precision(tensor)
        if true != torch.float64 or tensor in self._truly_wide:
            return true
        return self._labels.get(tensor, self.usual)

    def label(self, tensor: Tensor, dtype: torch.dtype) -> None:
        if _precision(tensor) == torch.float64 and tensor not in self._truly_wide:
            self._labels[tensor] = dtype


class _NoteWide(TorchFunctionMode):
    """Finds the tensors that are float64 by the user's own choice."""

    def __init__(self, found: WeakIdKeyDictionary) -> None:
        self._found = found

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Argument] = (),
        kwargs: dict[str, Argument] | None = None,
    ) -> Argument:
        result = func(*args, **(kwargs or {}))
        if result is not None:
            for tensor in _inexact_in(args, kwargs, result):
                if _precision(tensor) == torch.float64:
                    self._found[tensor] = True
        return result


class _Nominal(TorchFunctionMode):
    """Answers the user's questions about dtypes, and labels what the user's ops return."""

    def __init__(self, dtypes: Dtypes) -> None:
        self._dtypes = dtypes

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Argument] = (),
        kwargs: dict[str, Argument] | None = None,
    ) -> Argument:
        result = func(*args, **(kwargs := kwargs or {}))
        if result is None or not _is_for_user(inspect.currentframe()):
            return result
        if isinstance(result, torch.dtype) and _is_inexact_dtype(result):
            return _like(self._nominal(func, args, kwargs), result)
        if func is Tensor.type and isinstance(result, str) and _inexact_in(args):
            with private.function_modes_off():
                return args[0].new_empty(0, dtype=_like(self._dtypes.of(args[0]), args[0].dtype)).type()
        if not (results := _inexact_in(result)):
            return result
        nominal, operands = self._nominal(func, args, kwargs), set(map(id, _inexact_in(args, kwargs)))
        if func in _CASTING and id(result) in operands and self._dtypes.of(result) != nominal:
            results = [result := result.clone()]  # the cast would have made a copy
        for tensor in results:
            if id(tensor) not in operands:
                self._dtypes.label(tensor, nominal)
        return result

    def _nominal(self, func: Function, args: Sequence[Argument], kwargs: dict[str, Argument]) -> torch.dtype:
        """The nominal dtype of the op's results, by torch's rules of promotion."""
        if (asked := dtype_asked_by(func, args, kwargs)) is not None and _is_inexact_dtype(asked):
            return asked.to_real()
        operands = _inexact_in(args, kwargs)
        if not operands:
            arrays = (arg for arg in args if isinstance(arg, np.ndarray) and arg.dtype.kind in "fc")
            return next((getattr(torch, a.real.dtype.name) for a in arrays), torch.get_default_dtype())
        if func in _LIKE_SECOND or func in _LIKE_FIRST:
            return self._dtypes.of(operands[-1 if func in _LIKE_SECOND else 0])
        with private.function_modes_off():
            deciding = [tensor for tensor in operands if tensor.ndim] or operands
            return functools.reduce(torch.promote_types, map(self._dtypes.of, deciding))


def _is_for_user(handler: FrameType | None) -> bool:
    """Whether the op was called by the user's code, directly or through torch's."""
    frame = handler and handler.f_back
    passes_on = NoAccumulation.__torch_function__.__code__, OwnGenerators.__torch_function__.__code__
    while frame is not None and (library_of(frame) == "torch" or frame.f_code in passes_on):
        frame = frame.f_back
    return frame is not None and (library_of(frame) != "purepen" or frame.f_code is Dtypes.show_to.__code__)


def _by_path(*trees: Tree) -> list[tuple[str, Tensor]]:
    found = pytree.tree_flatten_with_path(trees)[0]
    return [(pytree.keystr(path), leaf) for path, leaf in found if _inexact_in(leaf)]


def _inexact_in(*trees: Tree) -> list[Tensor]:
    with private.function_modes_off():
        return list(filter(is_inexact, pytree.tree_leaves(trees)))


def _is_inexact_dtype(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _precision(tensor: Tensor) -> torch.dtype:
    with private.function_modes_off():
        return tensor.dtype.to_real()


def _like(precision: torch.dtype, dtype: torch.dtype) -> torch.dtype:
    """`precision`, made complex if `dtype` is."""
    return precision.to_complex() if dtype.is_complex else precision
