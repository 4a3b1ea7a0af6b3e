"""A call's arguments, with every check that needs no framework."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias, cast

from purepen._core.arrays import Array, Tree
from purepen._core.errors import one_for_both, require_extra
from purepen._core.frameworks import (
    Framework,
    check_depth,
    describe,
    framework_of,
    is_array,
    is_instance,
    is_jax_key,
    is_module,
    owner_of,
)
from purepen._core.kinds import check_choice, check_count

Backend: TypeAlias = Literal["auto", "torch", "jax"]
Compile: TypeAlias = bool | Literal["reduce-overhead"]
Method: TypeAlias = Literal["batch", "vmap"]
Reduction: TypeAlias = Literal["mean", "none"]
SecondDerivative: TypeAlias = Literal["exact", "difference"]
Function: TypeAlias = Callable[..., Any]
"""A function of the user's: a critic, a `score`, a `loss` or an `extra`."""
Key: TypeAlias = Any
"""A seed: None, an int (traced or not), a `torch.Generator` or a JAX key."""
_FORWARDS = ("forward", "__call__", "_wrapped_call_impl")


class Arguments(NamedTuple):
    """What follows `x` in the critic's call, and the names of the options that gave it."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    options: tuple[str, str]

    def by_key(self) -> dict[str, object]:
        """The arguments, under the names that an error gives them."""
        keyed = zip(self.options, (enumerate(self.args), self.kwargs.items()), strict=True)
        return {f"{option}[{key!r}]": value for option, items in keyed for key, value in items}


@dataclasses.dataclass(slots=True, kw_only=True)
class Options:
    """The public functions' arguments. `docs/reference.md` gives their meaning.

    Attributes:
        constants: An objective's own numbers, such as a running mean, by their arguments' names.
        data_name: What the public function calls `real`.
        replays: Whether `compile` was `"reduce-overhead"`. It then becomes True.
        takes_params: Whether `params` precedes the data in the critic's call.
    """

    critic_fn: Function
    params: Tree
    real: Tree
    fake: Tree = None
    backend: Backend = "auto"
    weight: float | Array = 1.0
    key: Key = None
    alpha: Array | None = None
    noise: Tree = None
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] | None = None
    fake_args: Sequence[object] | None = None
    fake_kwargs: Mapping[str, object] | None = None
    score: Function | None = None
    mask: Tree = None
    segments: Array | None = None
    method: Method = "batch"
    chunk_size: int | None = None
    compile: bool = False
    replays: bool = False
    detach: bool = True
    detach_args: bool = False
    second_derivative: SecondDerivative = "exact"
    constants: Mapping[str, float | Array] = dataclasses.field(default_factory=dict)
    data_name: str = "real"
    framework: Framework = dataclasses.field(init=False)
    takes_params: bool = dataclasses.field(init=False)

    @staticmethod
    def of(arguments: Mapping[str, Any], data_name: str = "real", **others: Any) -> "Options":
        """The options among a public function's `locals()`. The objective takes the rest."""
        named = {name: value for name, value in arguments.items() if name in _FIELDS}
        return Options(**named | others | {"real": arguments[data_name]}, data_name=data_name)

    def __post_init__(self) -> None:
        self._check_critic()
        self._check_settings()
        self._check_arguments()
        self._check_key()
        self._choose_backend()
        self.takes_params = self._takes_params()

    def arguments(self, *, of_fake: bool) -> Arguments:
        args = "fake_args" if of_fake and self.fake_args is not None else "args"
        kwargs = "fake_kwargs" if of_fake and self.fake_kwargs is not None else "kwargs"
        return Arguments(tuple(getattr(self, args)), dict(getattr(self, kwargs) or {}), (args, kwargs))

    def _takes_params(self) -> bool:
        """A module's method takes them only if it must. Any other function does unless it cannot."""
        if is_module(critic := self.critic_fn):
            return False
        inner = critic.func if isinstance(critic, functools.partial) else critic
        is_method = is_module(owner_of(inner))
        if is_method and getattr(critic, "__name__", None) in _FORWARDS:
            return False
        if self.params is not None and not (
            is_method and inner is critic and isinstance(self.params, Mapping)
        ):
            return True
        try:
            signature = inspect.signature(critic)
        except ValueError:  # written in C
            return False

        def accepts(leading: int) -> bool:
            try:
                signature.bind(*[None] * leading, *self.args, **self.kwargs or {})
            except TypeError:
                return False
            return True

        second = list(signature.parameters.values())[1:2]
        prefers_none = is_method or any(p.default is not p.empty for p in second)  # lambda x, t=t: D(x, t)
        return not (accepts(1) and (prefers_none or not accepts(2)))

    def _check_critic(self) -> None:
        if not callable(self.critic_fn):
            raise TypeError(
                f"critic_fn must be a function or a module; got {describe(self.critic_fn)}. "
                "The order is (critic_fn, params, real, fake)."
            )
        if self.params is not None and is_module(self.critic_fn) and not isinstance(self.params, Mapping):
            raise TypeError(
                "params must be None or a dict of parameters by name when critic_fn is a module; got "
                f"{describe(self.params)}. Is params missing, or swapped with {self.data_name}? "
                "The call is penalty(critic, None, real, fake)."
            )
        if is_module(self.real):
            raise TypeError(
                f"{self.data_name} must be data; got {describe(self.real)}. Is it swapped with params? "
                "The order is (critic_fn, params, real, fake)."
            )

    def _check_settings(self) -> None:
        check_choice("method", self.method, ("batch", "vmap"))
        check_choice("second_derivative", self.second_derivative, ("exact", "difference"))
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        if not isinstance(mode := cast(object, self.compile), bool):
            if not (isinstance(mode, str) and mode == "reduce-overhead"):
                error = ValueError if isinstance(mode, str) else TypeError
                raise error(f'compile must be True or False, or "reduce-overhead"; got {describe(mode)}.')
            self.compile = self.replays = True
        for name in ("detach", "detach_args"):
            if not isinstance(flag := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False; got {describe(flag)}.")
        if self.segments is not None and (self.chunk_size or self.method == "vmap"):
            option = "chunk_size" if self.chunk_size else 'method="vmap"'
            raise ValueError(f"{option} needs samples of one size, so it cannot take segments. Leave it out.")
        for name, number in (("weight", self.weight), *self.constants.items()):
            _check_scalar(name, number)

    def _check_arguments(self) -> None:
        for name in ("params", "real", "fake", "alpha", "noise", "mask"):
            if (tree := getattr(self, name)) is not None:
                check_depth(self.data_name if name == "real" else name, tree)
        for name, given in (("args", self.args), ("fake_args", self.fake_args)):
            if not isinstance(given, tuple | list) and (given is not None or name == "args"):
                raise TypeError(f"{name} must be a tuple; got {describe(given)}. Write {name}=(labels,).")
        for name, named in (("kwargs", self.kwargs), ("fake_kwargs", self.fake_kwargs)):
            if named is not None and not isinstance(named, Mapping):
                raise TypeError(f"{name} must be a dict or None; got {describe(named)}.")
        if self.score is not None and not callable(self.score):
            raise TypeError(
                f"score must be a function of the critic's output; got {describe(self.score)}. "
                "For example score=lambda out: out[0]."
            )

    def _check_key(self) -> None:
        key = self.key
        if key is None or (isinstance(key, Integral) and not isinstance(key, bool)):
            return
        if is_jax_key(key):
            valid = key.ndim == 0 or "uint" in str(key.dtype)
        elif is_array(key):
            valid = key.ndim == 0 and "int" in str(key.dtype)
        else:
            valid = is_instance(key, "torch", "Generator")
        if not valid:
            raise TypeError(f"key must be an int, a torch.Generator or one JAX key; got {describe(key)}.")

    def _choose_backend(self) -> None:
        check_choice("backend", self.backend, ("auto", "torch", "jax"))
        if self.backend == "jax":
            require_extra("jax", 'backend="jax"', "jax")
        owner = owner_of(self.critic_fn)
        candidates = (owner if is_module(owner) else None, self.params, self.real, self.fake)
        found = next(filter(None, map(framework_of, candidates)), None)
        if found is None and self.backend == "auto":
            raise TypeError(
                f"params or {self.data_name} must hold a torch tensor or a JAX array to show the critic's "
                f"framework; got {describe(self.params)} and {describe(self.real)}. "
                'Convert the data, or pass backend="torch" or backend="jax".'
            )
        self.framework = found or ("jax" if self.backend == "jax" else "torch")
        if self.backend == "auto":
            self.backend = self.framework


_FIELDS = frozenset(field.name for field in dataclasses.fields(Options))


def _check_scalar(argument: str, value: Array) -> None:
    if isinstance(value, float | Real):
        return
    if argument == "weight" and isinstance(value, tuple | list) and len(value) == 2:
        raise one_for_both(argument)
    if not is_array(value):
        raise TypeError(f"{argument} must be a number or a 0-d array; got {describe(value)}.")
    if value.ndim != 0:
        raise ValueError(
            f"{argument} must be a number or a 0-d array; got {describe(value)}. "
            'To weigh each sample, use reduction="none".'
        )
