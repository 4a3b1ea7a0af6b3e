"""One call for a JAX critic under `backend="torch"`."""

from collections.abc import Callable
from typing import TypeVar

from jax import Array

from purepen._bridge.jax_to_torch import engine, marks, suspects
from purepen._core.arrays import Tree
from purepen._core.evaluation import Cotangent, Critic, Evaluation, Output, Term, each
from purepen._core.options import Method
from purepen._core.terms import add_up
from purepen._jax import arrays as xp
from purepen._jax.call import JaxCall
from purepen._jax.critics import Forward, JaxCritic

T = TypeVar("T")


class MarkedCritic(JaxCritic):
    """A critic with marks. Under `method="vmap"` they are around the vmapped critic's summed scores."""

    def __init__(self, forward: Forward, evaluation: Evaluation, method: Method, *, needs_path: bool) -> None:
        super().__init__(forward, evaluation, method)
        self.needs_path = needs_path

    def differentiate(
        self, term: Term[T], x: list[Array], arrays: list[Array], cotangent: Cotangent | None = None
    ) -> T:
        def total(x: list[Array]) -> tuple[Array, Output]:
            output = self.output(x, arrays)
            weighted = [s if cotangent is None else s * cotangent(s) for s in each(output.scores)]
            return add_up([xp.widen(scores).sum() for scores in weighted]), output

        _, pullback, output = marks.value_and_pullback(total, x, needs_path=self.needs_path)
        return term(pullback(1.0)[0], output)


class OracleCall(JaxCall):
    """A call with the JAX backend's formulas and checks, and none of its rewrites or derivatives."""

    needs_path = refuses_other_gradients = True

    def critic(self, forward: Forward, evaluation: Evaluation) -> Critic:
        return MarkedCritic(forward, evaluation, self.problem.method, needs_path=self.needs_path)

    def execute(self, fn: Callable[..., Tree], *inputs: Tree) -> Tree:
        watcher = suspects.refusing_other_gradients() if self.refuses_other_gradients else None
        return engine.run(fn, *inputs, show=self.notice, watcher=watcher)

    value_and_pullback = staticmethod(marks.value_and_pullback)
    grads_by_sample = staticmethod(marks.per_sample_grads)
