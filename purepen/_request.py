"""A call's arguments, with every check that needs no framework."""

import dataclasses
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, Literal

from purepen._arrays import Tree
from purepen._errors import require_extra
from purepen._frameworks import (
    Framework,
    describe,
    framework_of,
    is_array,
    is_instance,
    is_jax_key,
    is_module,
)
from purepen._kinds import Kind, check_choice, check_count, check_name
from purepen._losses import LOSSES

Goal = Literal["penalty", "critic-loss", "input-gradients", "path-length"]
Loss = str | Callable[[Any, Any], Any]


@dataclasses.dataclass
class Request:
    """The fields are the public functions' arguments; `docs/reference.md` gives their meaning."""

    critic_fn: Any
    params: Tree
    real: Tree
    fake: Tree = None
    goal: Goal = "penalty"
    kind: Any = "wgan-gp"
    loss: Any = None
    backend: str = "auto"
    weight: Any = 1.0
    key: Any = None
    alpha: Any = None
    args: Any = ()
    kwargs: Mapping[str, Any] | None = None
    fake_args: Any = None
    score: Callable[[Any], Any] | None = None
    mask: Tree = None
    reduction: str = "mean"
    method: str = "batch"
    chunk_size: int | None = None
    compile: bool = False
    detach: bool = True
    running_mean: Any = None
    decay: Any = None
    noise: Any = None
    framework: Framework = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self._check_critic()
        self._check_objective()
        self._check_options()
        self._check_key()
        self._choose_backend()

    @property
    def data_name(self) -> str:
        """What the public function calls `real`."""
        return {"input-gradients": "x", "path-length": "latents"}.get(self.goal, "real")

    def _check_critic(self) -> None:
        if not callable(self.critic_fn):
            raise TypeError(
                f"critic_fn must be a function or a module; got {describe(self.critic_fn)}. "
                "The order is (critic_fn, params, real, fake)."
            )
        if is_module(self.critic_fn) and not (self.params is None or isinstance(self.params, Mapping)):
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

    def _check_objective(self) -> None:
        if isinstance(self.kind, str):
            self.kind = Kind.named(self.kind)
        elif not isinstance(self.kind, Kind) and (self.kind is not None or self.goal != "critic-loss"):
            raise TypeError(f'kind must be a name such as "wgan-gp", or a Kind; got {describe(self.kind)}.')
        if self.loss is not None and not callable(self.loss):
            self.loss = check_name("loss", self.loss, LOSSES)
        if self.kind is None and self.loss is None:
            raise ValueError("loss and kind are both None, which leaves nothing to compute. Give either.")
        check_choice("reduction", self.reduction, ("mean", "none"))
        if self.reduction == "none" and self.kind is not None and self.kind.term == "max":
            raise ValueError(
                'reduction="none" and per_sample_grads need one value a sample, but this kind (max-gp) is '
                'the largest in the batch. kind="zero-gp" gives the values whose maximum it is.'
            )

    def _check_options(self) -> None:
        check_choice("method", self.method, ("batch", "vmap"))
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        for name in ("compile", "detach"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False; got {describe(getattr(self, name))}.")
        for name in ("weight", "running_mean", "decay") if self.goal == "path-length" else ("weight",):
            _check_scalar(name, getattr(self, name))
        for name, given in (("args", self.args), ("fake_args", self.fake_args)):
            if not isinstance(given, tuple | list) and (given is not None or name == "args"):
                raise TypeError(f"{name} must be a tuple; got {describe(given)}. Write {name}=(labels,).")
        if self.kwargs is not None and not isinstance(self.kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict or None; got {describe(self.kwargs)}.")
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
        owner = getattr(self.critic_fn, "__self__", self.critic_fn)
        found = framework_of((owner if is_module(owner) else None, self.params, self.real, self.fake))
        if found is None and self.backend == "auto":
            raise TypeError(
                f"params or {self.data_name} must hold a torch tensor or a JAX array to show the critic's "
                f"framework; got {describe(self.params)} and {describe(self.real)}. "
                'Convert the data, or pass backend="torch" or backend="jax".'
            )
        self.framework = found or ("jax" if self.backend == "jax" else "torch")
        if self.backend == "auto":
            self.backend = self.framework
        if self.framework == "jax" and self.backend == "torch":
            raise ValueError(
                'backend="torch" needs a torch critic; got a JAX critic, which torch cannot run. '
                'Use backend="jax" or "auto".'
            )


def _check_scalar(argument: str, value: Any) -> None:
    if isinstance(value, float | Real):
        return
    if not is_array(value):
        raise TypeError(f"{argument} must be a number or a 0-d array; got {describe(value)}.")
    if value.ndim != 0:
        raise ValueError(
            f"{argument} must be a number or a 0-d array; got {describe(value)}. "
            'To weigh each sample, use reduction="none".'
        )
