"""One call for a JAX critic."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from purepen._core.arrays import Tree
from purepen._core.batch_norm import warn_batch_norm
from purepen._core.errors import UnsupportedCritic
from purepen._core.evaluate import by_sample, measure
from purepen._core.evaluation import Batch, Critic, Evaluation, Output, Scalars
from purepen._core.objectives import Objective, PerSample
from purepen._core.options import Function, Options
from purepen._core.points import points
from purepen._core.problem import Problem, make_problem
from purepen._core.samples import rows_of
from purepen._core.stats import Outcome
from purepen._jax import arrays as xp
from purepen._jax import compiled, definition, meshes, probe
from purepen._jax.chunks import in_chunks
from purepen._jax.critics import Forward, JaxCritic
from purepen._jax.jaxprs import has_batch_norm, has_cudnn_attention
from purepen._jax.memory import rewritten
from purepen._jax.parameters import Parameters


class JaxCall:
    """`purepen._api.Call`.

    Where the batch is split and the model holds random keys, each batch's `arrays` end with its row numbers.
    They are folded into the keys, so that no two parts draw alike.
    """

    def __init__(self, objective: Objective, options: Options) -> None:
        self.options = options
        self.parameters = Parameters(options.critic_fn, options.params, takes_params=options.takes_params)
        if options.compile and options.backend == "jax" and not xp.is_staging():
            objective = compiled.annealed(objective, options.critic_fn)
        self.problem = make_problem(xp, objective, options, None)
        self._folds_keys = self._saw_batch_norm = False
        asks = options.second_derivative == "difference" and options.backend == "jax"
        self._differences = asks and objective.takes_input_gradient

    def value(self) -> Outcome:
        with self.parameters.unchanged_on_error():
            value, (aux, state) = self._perform(self._objective)
            self.parameters.update(state)
        return Outcome(value, aux, self.parameters.buffers(state))

    def value_and_grad(self) -> tuple[Array, Tree]:
        value, gradients = self.pulled_back(jnp.ones_like)
        return value, self.parameters.gradient_tree(gradients)

    def pulled_back(self, cotangent: Callable[[Array], Array]) -> tuple[Array, list[Array]]:
        """The value, and the gradients of `parameters.arrays` for the cotangent that is made from it."""

        def differentiated(arrays: Sequence[Array], batches: list[Batch], scalars: Scalars) -> Tree:
            value, pullback, _ = self.value_and_pullback(
                lambda arrays: self._objective(arrays, batches, scalars, advances=False), arrays
            )
            return value, pullback(cotangent(value))[0]

        return self._perform(differentiated)

    def per_sample_grads(self) -> Tree:
        samples = self.problem.samples[0]

        def gradients(arrays: Sequence[Array], batches: list[Batch], scalars: Scalars) -> list[Array]:
            def of_one(arrays: Sequence[Array], batches: list[Batch]) -> Array:
                return self._objective(arrays, batches, scalars, advances=False)[0].sum()

            def of_chunk(alone: list[Batch]) -> list[Array]:
                return self.grads_by_sample(of_one, meshes.for_each_shard(arrays, alone[0].x[0]), alone)

            return in_chunks(of_chunk, by_sample(xp, batches, samples), samples, self.problem.chunk_size)

        found = self._perform(gradients, per_sample=True)
        if self.problem.objective.advances_state:
            self._folds_keys = False
            self.parameters.update(self._states(self.parameters.arrays, self.problem, advances=True)[-1])
        return self.parameters.gradient_tree(found, (samples,))

    # What the torch oracle does otherwise:

    def critic(self, forward: Forward, evaluation: Evaluation) -> Critic:
        objective = self.problem.objective
        twice = (
            objective.has_gradient
            and objective.takes_input_gradient
            and evaluation.place in objective.penalised
        )
        show = self._notice_twice_differentiated if twice and not self._differences else self.notice
        rows = max(rows_of(batch.x) for batch in self.problem.batches)
        bounded = rewritten(forward, show, rows, differences=twice and self._differences)
        return JaxCritic(bounded, evaluation, self.problem.method)

    def execute(self, fn: Callable[..., Tree], *inputs: Tree) -> Tree:
        return compiled.run(fn, *inputs) if self.options.compile else fn(*inputs)

    value_and_pullback: Function = staticmethod(definition.value_and_pullback)
    grads_by_sample: Function = staticmethod(definition.per_sample_grads)

    def notice(self, jaxpr: Jaxpr) -> None:
        self._saw_batch_norm = self._saw_batch_norm or has_batch_norm(jaxpr)

    def _notice_twice_differentiated(self, jaxpr: Jaxpr) -> None:
        self.notice(jaxpr)
        if has_cudnn_attention(jaxpr):
            raise UnsupportedCritic(
                "critic_fn must be twice differentiable, but cuDNN's attention has no second derivative. "
                'Pass implementation="xla" to dot_product_attention, which purepen runs in linear memory. '
                'Or use second_derivative="difference" or kind=Kind.named("approx-r1", noise=0.1), which '
                "need only the first."
            )

    def _perform(self, fn: Callable[..., Tree], *, per_sample: bool = False) -> Tree:
        problem, parameters = self.problem, self.parameters
        if per_sample or problem.is_split:
            problem = self._ready_to_split(problem, per_sample=per_sample)
        result = self.execute(fn, parameters.arrays, problem.batches, problem.scalars)
        if self._saw_batch_norm and problem.objective.warns_of_batch_norm:
            warn_batch_norm()
        return result

    def _ready_to_split(self, problem: Problem, *, per_sample: bool) -> Problem:
        """Refuse a critic whose result would change, and number the rows if its keys need that."""
        parameters = self.parameters
        needed_by = "per_sample_grads" if per_sample else "chunk_size" if problem.chunk_size else None
        if needed_by or problem.objective.kept or problem.batches[0].arrays:
            forward = self._forward(problem.evaluations[0], parameters.arrays, parameters.state)
            probe.refuse_if_unsplittable(forward, problem, needed_by)
        for other in problem.with_other_arrays():
            forward = self._forward(other.evaluations[0], parameters.arrays, parameters.state)
            probe.refuse_if_unsplittable(forward, other, None)
        if parameters.has_keys:
            self._folds_keys = True
            numbered = [
                b._replace(arrays=[*b.arrays, xp.count(len(b.x[0]), b.x[0])]) for b in problem.batches
            ]
            problem = problem._replace(batches=numbered)
        size = 1 if per_sample or problem.method == "vmap" else problem.chunk_size or 1
        forward = self._forward(problem.evaluations[0], parameters.arrays, parameters.state)
        probe.refuse_repeated_draws(forward, problem, size)
        return problem._replace(batches=meshes.spread(problem.batches, meshes.batch_sharding(problem.data)))

    def _objective(
        self, arrays: Sequence[Array], batches: list[Batch], scalars: Scalars, *, advances: bool = True
    ) -> tuple[Array, Tree]:
        """The value; and beside it the objective's other results, and the state if that is to advance."""
        problem, parameters = self.problem._replace(batches=batches, scalars=scalars), self.parameters
        objective = problem.objective
        advances = advances and objective.advances_state
        *starts, state = self._states(arrays, problem, advances=advances)
        critics = [
            self.critic(self._forward(evaluation, arrays, start), evaluation)
            for evaluation, start in zip(problem.evaluations, starts, strict=True)
        ]

        def sweep(fn: Callable[[Batch], PerSample], batch: Batch) -> PerSample:
            return in_chunks(fn, batch, rows_of(batch.x) // objective.pack, problem.chunk_size)

        results = measure(xp, critics, problem, sweep)
        if shows_state := advances and parameters.is_nnx and objective.functions:
            if parameters.has_refs and (self.options.compile or self.options.backend == "torch"):
                raise UnsupportedCritic(
                    'Your loss sees the model\'s new state, but compile=True and backend="torch" cannot '
                    "write that to a jax.Ref in the middle of their trace. Leave the option out, and put "
                    "jax.jit around the call."
                )
            parameters.update(state)
        value, aux = objective.reduce(xp, results, scalars)
        state = parameters.current_state() if shows_state else state
        return value, (aux, state if advances else None)

    def _states(self, arrays: Sequence[Array], problem: Problem, *, advances: bool) -> list[Tree]:
        """The state before each pass, and then after the last one if it `advances`."""
        parameters, states = self.parameters, [self.parameters.state]
        for evaluation, batch in zip(problem.evaluations, problem.batches, strict=True):
            if not parameters.has_models or not (advances or batch is not problem.batches[-1]):
                states.append(states[-1])
                continue
            x = points(xp, problem.objective.kind, evaluation.place, batch, problem.scalars)
            others = batch.arrays[: -1 if self._folds_keys else None]
            run = functools.partial(self._run, evaluation, x=x, arrays=others)
            states.append(parameters.state_after(run, arrays, states[-1], advances=advances))
        return states

    def _forward(self, evaluation: Evaluation, arrays: Sequence[Array], state: Tree) -> Forward:
        def forward(x: list[Array], others: list[Array]) -> Output:
            own = state
            if self._folds_keys:
                *others, rows = others
                own = self.parameters.folded(state, rows[0])
            return self._run(evaluation, self.parameters.tree(arrays, own), x, others)

        return forward

    def _run(self, evaluation: Evaluation, params: Tree, x: list[Array], arrays: list[Array]) -> Output:
        data, args, kwargs = evaluation.operands(xp, x, arrays)
        output = self.parameters.critic_fn(params, data, *args, **kwargs)
        return evaluation.output(xp, evaluation.picked(xp, data, output), rows_of(x))
