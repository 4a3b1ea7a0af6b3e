"""Drive an engine over a problem, whole or in chunks."""

from collections.abc import Callable

import torch
from torch import Tensor

from purepen._core.evaluate import Chunk, chunks, differentiable, joined, take
from purepen._core.objectives import Results
from purepen._core.problem import Problem
from purepen._core.trees import arrays_in
from purepen._torch import arrays as xp
from purepen._torch.attach import Pullback, Stored
from purepen._torch.critics import TorchCritic
from purepen._torch.engines.engine import Engine, Result, reduced, run_objective
from purepen._torch.sandbox.leaves import Gradients, Leaves, accumulate
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.settings import NO_CHANGE, autocast_off


class Solver:
    """A scalar's gradient is taken at once, chunk by chunk, so that no graph is left.

    One value a sample has to keep its graphs, since its gradient waits for the caller's weights.
    """

    def __init__(self, engine: Engine, sandbox: Sandbox, leaves: Leaves) -> None:
        self.engine, self.sandbox, self.leaves = engine, sandbox, leaves

    def solve(self, problem: Problem, *, differentiates: bool) -> tuple[Result, Pullback]:
        objective, problem = problem.objective, self._with_stand_ins(problem, "scalars")
        is_deferred = differentiates and objective.reduction == "none"
        if problem.chunk_size is None or (is_deferred and not objective.is_mean_of_samples):
            result, pullback = self._run(problem, differentiates=differentiates)
            if objective.reduction == "mean":
                pullback = Stored(pullback(None, again=False) if differentiates else [])
        elif is_deferred:
            result, pullback = self._each_sample(problem)
        elif differentiates and objective.is_mean_of_samples and len(set(problem.samples)) == 1:
            result, pullback = self._in_one_sweep(problem)
        else:
            result, pullback = self._in_two_sweeps(problem, differentiates=differentiates)
        return result._replace(value=xp.tree_map(Tensor.detach, result.value)), pullback

    def _in_one_sweep(self, problem: Problem) -> tuple[Result, Pullback]:
        gradients: Gradients = []

        def add_share(chunk: Problem, start: int) -> Result:
            result, pullback = self._run(chunk, differentiates=True)
            accumulate(gradients, pullback(None, again=False), chunk.samples[0] / problem.samples[0])
            return result

        swept = _sweep(problem, Chunk.of(problem.objective), add_share)
        with torch.no_grad():
            return reduced(self.sandbox, problem, swept), Stored(gradients)

    def _each_sample(self, problem: Problem) -> tuple[Result, Pullback]:
        pullbacks = []

        def keep_graph(chunk: Problem, start: int) -> Result:
            result, pullback = self._run(chunk, differentiates=True)
            pullbacks.append(pullback)
            return result

        def of_all(cotangent: Tensor | None, *, again: bool) -> Gradients:
            assert cotangent is not None
            gradients: Gradients = []
            for pullback, share in zip(pullbacks, cotangent.split(problem.chunk_size), strict=True):
                accumulate(gradients, pullback(share, again=again))
            return gradients

        swept = _sweep(problem, Chunk.of(problem.objective), keep_graph)
        with torch.no_grad():
            return reduced(self.sandbox, problem, swept), of_all

    def _in_two_sweeps(self, problem: Problem, *, differentiates: bool) -> tuple[Result, Pullback]:
        """Measure the whole batch, differentiate the reduction, and pull that back through each chunk."""
        with self.sandbox.generators.forked() if differentiates else NO_CHANGE:
            results = _sweep(
                problem,
                Chunk.of(problem.objective, has_value=False),
                lambda chunk, start: self._run(chunk, differentiates=False)[0],
            )
        with torch.set_grad_enabled(differentiates):
            arrays = [array.requires_grad_(differentiates) for array in differentiable(xp, results)]
            whole = reduced(self.sandbox, problem, results)
        if not differentiates or not whole.value.requires_grad:
            return whole, Stored([])

        with autocast_off(whole.value.device):
            found = torch.autograd.grad(
                whole.value, [*arrays, *self.leaves.tensors], retain_graph=True, allow_unused=True
            )
        gradients: Gradients = list(found[len(arrays) :])
        remaining = iter(found)
        cotangents = {
            place: ([next(remaining) for _ in differentiable(xp, {place: results[place]})], samples)
            for place, samples in zip(results, problem.samples, strict=True)
        }

        def pull_back(chunk: Problem, start: int) -> Result:
            stop = start + (problem.chunk_size or 0)
            shares = [part for e in chunk.evaluations for part in take(xp, *cotangents[e.place], start, stop)]
            chunk = chunk._replace(scalars=chunk.scalars._replace(constants=shares))
            result, pullback = self._run(chunk, differentiates=True)
            accumulate(gradients, pullback(None, again=False))
            return result

        _sweep(problem, Chunk.of(problem.objective, weighted=True), pull_back)
        return whole, Stored(gradients)

    def _run(self, problem: Problem, *, differentiates: bool) -> tuple[Result, Pullback]:
        problem = self._with_stand_ins(problem, "batches")
        result, pullback = self.engine(self.sandbox, self.leaves, problem, differentiates=differentiates)
        if isinstance(problem.objective, Chunk):
            result = Result._make([*xp.tree_map(Tensor.detach, result[:2]), result.state])
        return result, pullback

    def _with_stand_ins(self, problem: Problem, field: str) -> Problem:
        inputs = getattr(problem, field)
        if not (self.leaves.copies or any(map(xp.is_trainable, arrays_in(xp, inputs)))):
            return problem
        return problem._replace(**{field: xp.tree_map(self.leaves.add_input, inputs)})


def with_graph(sandbox: Sandbox, problem: Problem) -> Result:
    """The objective inside the caller's transform. That keeps what it needs, so chunks save no memory."""
    if problem.chunk_size is None:
        return run_objective(sandbox, problem, TorchCritic)
    objective = Chunk.of(problem.objective, has_value=False)
    swept = _sweep(problem, objective, lambda chunk, start: run_objective(sandbox, chunk, TorchCritic))
    return reduced(sandbox, problem, swept)


def _sweep(problem: Problem, objective: Chunk, solve: Callable[[Problem, int], Result]) -> Results:
    """`solve` each chunk, given its first sample's number, and join what they measured."""
    with torch.enable_grad():  # slices of data that is differentiated
        every = list(chunks(xp, problem._replace(objective=objective), problem.chunk_size))
    parts = []
    for number, chunk in enumerate(every):
        result = solve(chunk, number * (problem.chunk_size or 0))
        parts.append({e.place: part for e, part in zip(chunk.evaluations, result.aux, strict=True)})
    return joined(xp, parts)
