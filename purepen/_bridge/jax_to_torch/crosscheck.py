"""Solve a JAX critic's problem on both backends in float64, and compare."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr

from purepen._bridge.compare import Quantities, report
from purepen._bridge.jax_to_torch import float64, marks, suspects
from purepen._bridge.jax_to_torch.call import OracleCall
from purepen._core.arrays import DType, Tree
from purepen._core.errors import UnsupportedCritic
from purepen._core.evaluation import Evaluation, Output
from purepen._core.objectives import InputGradients, Objective
from purepen._core.options import Options
from purepen._core.report import Report
from purepen._jax import arrays as xp
from purepen._jax.call import JaxCall
from purepen._jax.critics import Forward
from purepen._torch.arrays import key_as_int


def compare(objective: Objective, options: Options) -> Report:
    if xp.is_staging():
        raise ValueError("crosscheck compares numbers, so it cannot run under jit. Call it outside.")
    key = 0 if options.key is None else key_as_int(options.key)
    usual_x64, kind = xp.keeps_float64(), objective.kind
    assert kind is not None
    objectives = objective, InputGradients(dataclasses.replace(kind, term="two-sided"))
    in_jax = dataclasses.replace(options, key=key, compile=True, backend="jax")
    in_torch = dataclasses.replace(in_jax, backend="torch")
    with jax.enable_x64(True):
        by_jax = [_ByJax(wanted, in_jax, usual_x64) for wanted in objectives]
        by_torch = [_ByTorch(wanted, in_torch, usual_x64) for wanted in objectives]
        try:
            theirs = _quantities(*by_jax)
        except UnsupportedCritic as error:
            return Report((), (str(error),))
        cancelled = kind.target * abs(float(options.weight))
        return report(_quantities(*by_torch), theirs, cancelled=cancelled, explain=by_jax[0].suspects)


class _ByJax(JaxCall):
    """A JAX call whose parameters and data are in float64, and whose critic's casts are overruled."""

    def __init__(self, objective: Objective, options: Options, usual_x64: bool) -> None:
        super().__init__(objective, options)
        self._usual_x64, problem = usual_x64, self.problem
        with jax.enable_x64(usual_x64):
            self._of_params = [jnp.result_type(array) for array in self.parameters.arrays]
            self._of_data = [self._usual(jnp.result_type(array)) for array in problem.batches[0].x]
        self.parameters.arrays = float64.doubled(list(map(jnp.asarray, self.parameters.arrays)))
        batches = [float64.doubled(batch)._replace(arrays=batch.arrays) for batch in problem.batches]
        self.problem = problem._replace(batches=batches, scalars=float64.doubled(problem.scalars))

    def _usual(self, dtype: DType) -> DType:
        """Data of either precision suits a critic of either."""
        both = (np.float32, np.float64)
        return next((own for own in self._of_params if own in both and dtype in both), dtype)

    def _forward(self, evaluation: Evaluation, arrays: Sequence[Array], state: Tree) -> Forward:
        def forward(x: list[Array], others: list[Array]) -> Output:
            traced, shapes = self._trace(
                lambda arrays: JaxCall._forward(self, evaluation, arrays, state), arrays, x, others
            )
            return jax.tree.unflatten(jax.tree.structure(shapes), float64.run(traced, *arrays, *x, *others))

        return forward

    def _trace(
        self,
        forward: Callable[[Sequence[Array]], Forward],
        arrays: Sequence[Array],
        x: list[Array],
        others: list[Array],
    ) -> tuple[ClosedJaxpr, Tree]:
        with jax.enable_x64(self._usual_x64):
            of_others = [jax.dtypes.canonicalize_dtype(a.dtype, allow_extended_dtype=True) for a in others]
        usual = _like(arrays, self._of_params), _like(x, self._of_data), _like(others, of_others)
        return float64.trace(
            lambda arrays, *data: forward(arrays)(*data),
            (arrays, x, others),
            usual,
            usual_x64=self._usual_x64,
        )

    def suspects(self) -> tuple[str, ...]:
        self._folds_keys = False  # the whole batch is run, without its row numbers
        problem, parameters = self.problem, self.parameters
        evaluation, batch = problem.evaluations[0], problem.batches[0]

        def marked(arrays: Sequence[Array]) -> Forward:
            forward = JaxCall._forward(self, evaluation, marks.tracked(arrays), parameters.state)
            return lambda x, others: forward(marks.tracked(x), others)

        inputs = parameters.arrays, batch.x, batch.arrays
        return suspects.notes(self._trace(marked, *inputs)[0], jax.tree.leaves(inputs))


class _ByTorch(_ByJax, OracleCall):
    needs_path = refuses_other_gradients = False  # a straight-through estimator is to be named


def _like(arrays: Sequence[Array], dtypes: Sequence[DType]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def _quantities(call: JaxCall, of_inputs: JaxCall) -> Quantities:
    # Unequal weights, so that errors in two samples' gradients cannot cancel.
    value, gradients = call.pulled_back(lambda value: jnp.linspace(1, 2, value.size).reshape(value.shape))
    parts = jax.tree.leaves(of_inputs.value().aux)
    found = {
        "value": value,
        "input gradients": parts[0] if len(parts) == 1 else jnp.concatenate([p.ravel() for p in parts]),
    }
    named = zip(call.parameters.names(), gradients, strict=True)
    found |= {f"params.{name}" if name in found else name: gradient for name, gradient in named}
    return {name: np.asarray(array) for name, array in found.items()}
