"""The part of `purepen check` that is particular to a JAX critic."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import purepen
from purepen._cli.check.jax_models import as_pair
from purepen._cli.check.jax_textbook import textbook_penalty
from purepen._cli.check.loading import explain
from purepen._cli.check.results import Result
from purepen._cli.check.scores import pick
from purepen._cli.check.trial import Costs, Trial
from purepen._cli.timing import Step
from purepen._cli.usage import jax_device
from purepen._core.arrays import Tree
from purepen._core.frameworks import Framework
from purepen._core.options import Function
from purepen._jax import arrays as xp
from purepen._jax.parameters import Parameters


class JaxCritic:
    """`trial.Critic`. It has `fn` and `params` from its first call on."""

    framework: Framework = "jax"
    fn: Function
    params: Tree

    def __init__(self, model: Tree, device: str) -> None:
        self._model, self._device = model, jax_device(device)
        named = model[0] if isinstance(model, tuple) else model
        self.name = getattr(named, "__name__", type(named).__name__)

    def array(self, values: np.ndarray) -> Array:
        floats = (
            leaf for leaf in jax.tree.leaves(self._model) if isinstance(leaf, Array) and xp.is_float(leaf)
        )
        dtype = next((leaf.dtype for leaf in floats), None) if values.dtype.kind == "f" else None
        return jax.device_put(jnp.asarray(values, dtype), self._device)

    def first_call(self, x: Array, args: tuple[Array, ...], kwargs: dict[str, Array]) -> Tree:
        self.fn, self.params = as_pair(self._model, x, args, kwargs)
        self._parameters = Parameters(self.fn, self.params)
        return self.fn(self._with(self._parameters.arrays), x, *args, **kwargs)

    def _with(self, arrays: Sequence[Array]) -> Tree:
        return self._parameters.tree(arrays, self._parameters.state)

    def sizes(self) -> list[int]:
        return [np.size(array) for array in self._parameters.arrays]

    def is_training(self) -> None:
        """JAX's libraries have no one flag for it."""

    def not_finite(self, gradients: Tree) -> list[str]:
        return [
            jax.tree_util.keystr(path, simple=True, separator=".") or "params"
            for path, gradient in jax.tree.leaves_with_path(gradients)
            if not jnp.isfinite(gradient).all()
        ]

    def merging(self, trial: Trial) -> Result:
        return Result("skipped", "are merged only for torch critics")

    def costs(self, trial: Trial) -> Costs:
        """Both penalties' costs under `jit`. The memory is what XLA reserves for results and temporaries."""
        kind = purepen.Kind.named(trial.kind)

        def ours(
            arrays: list[Array], real: Array, fake: Array, key: Array, args: Tree, kwargs: Tree
        ) -> Array:
            options = trial._replace(args=args, kwargs=kwargs).options
            return purepen.penalty(self.fn, self._with(arrays), real, fake, kind=kind, key=key, **options)

        def textbook(
            arrays: list[Array], real: Array, fake: Array, key: Array, args: Tree, kwargs: Tree
        ) -> Array:
            def scores(x: Array) -> Array:
                found = pick(trial.score, self.fn(self._with(arrays), x, *args, **kwargs))
                first, *rest = (part.reshape(len(x), -1).sum(1) for part in found)
                return sum(rest, first)

            mixing, noise = jax.random.split(key)
            alpha = jax.random.uniform(mixing, (len(real),), real.dtype)
            return textbook_penalty(scores, real, fake, alpha, kind, noise)

        inputs = self._parameters.arrays, trial.real, trial.fake, jax.random.key(0), trial.args, trial.kwargs
        compiled, failure = {"purepen": _compiled(ours, inputs)}, None
        try:
            compiled["textbook"] = _compiled(textbook, inputs)
        except Exception as error:
            failure = explain(error)
        steps = {who: step for who, (step, _) in compiled.items()}
        return Costs(steps, {who: size for who, (_, size) in compiled.items()}, failure)

    def wait(self) -> None:
        """Nothing is left to wait for, since each step waits for its own result."""


def _compiled(penalty: Callable[..., Array], inputs: tuple[Tree, ...]) -> tuple[Step, int]:
    program = jax.jit(jax.value_and_grad(penalty)).lower(*inputs).compile()
    memory = program.memory_analysis()
    size = 0 if memory is None else memory.temp_size_in_bytes + memory.output_size_in_bytes
    return lambda: jax.block_until_ready(program(*inputs)), size
