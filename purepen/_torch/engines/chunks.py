"""Drive an engine over a problem, whole or in chunks."""

import torch
from torch import Tensor

from purepen._core.evaluate import Chunk, chunks, differentiable, joined, take
from purepen._core.objectives import PerSample, Results
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.attach import Pullback, stored
from purepen._torch.critics import TorchCritic
from purepen._torch.engines.engine import Engine, Result, run_objective
from purepen._torch.sandbox.leaves import Gradients, Leaves, accumulate
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.tensors import State
from purepen._torch.settings import NO_CHANGE, autocast_off


class Solver:
    """A scalar's gradient is taken at once, chunk by chunk, so that no graph is left.

    One value a sample has to keep its graphs, since its gradient waits for the caller's weights.
    """

    def __init__(self, engine: Engine, sandbox: Sandbox, leaves: Leaves) -> None:
        self.engine, self.sandbox, self.leaves = engine, sandbox, leaves

    def solve(self, problem: Problem, *, differentiates: bool) -> tuple[Result, Pullback]:
        objective = problem.objective
        if self.leaves.copies or not problem.is_constant:
            problem = problem._replace(scalars=xp.tree_map(self.leaves.add_input, problem.scalars))
        if problem.chunk_size is None:
            result, pullback = self._run(problem, differentiates=differentiates)
            if objective.reduction == "mean":
                pullback = stored(pullback(None, again=False) if differentiates else [])
        elif differentiates and objective.reduction == "none":
            result, pullback = self._each_sample(problem)
        elif differentiates and objective.is_mean_of_samples and len(set(problem.samples)) == 1:
            result, pullback = self._in_one_sweep(problem)
        else:
            result, pullback = self._in_two_sweeps(problem, differentiates=differentiates)
        return result._replace(value=xp.tree_map(Tensor.detach, result.value)), pullback

    def _in_one_sweep(self, problem: Problem) -> tuple[Result, Pullback]:
        gradients: Gradients = []
        parts = []
        for chunk in _chunks(problem, Chunk.of(problem.objective)):
            result, pullback = self._run(chunk, differentiates=True)
            accumulate(gradients, pullback(None, again=False), chunk.samples[0] / problem.samples[0])
            parts.append(_measured(chunk, result.aux))
        with torch.no_grad():
            return _reduced(self.sandbox, problem, joined(xp, parts), result), stored(gradients)

    def _each_sample(self, problem: Problem) -> tuple[Result, Pullback]:
        parts, pullbacks = [], []
        for chunk in _chunks(problem, Chunk.of(problem.objective)):
            result, pullback = self._run(chunk, differentiates=True)
            parts.append(_measured(chunk, result.aux))
            pullbacks.append(pullback)

        def of_all(cotangent: Tensor | None, *, again: bool) -> Gradients:
            assert cotangent is not None
            gradients: Gradients = []
            for pullback, share in zip(pullbacks, cotangent.split(problem.chunk_size), strict=True):
                accumulate(gradients, pullback(share, again=again))
            return gradients

        with torch.no_grad():
            return _reduced(self.sandbox, problem, joined(xp, parts), result), of_all

    def _in_two_sweeps(self, problem: Problem, *, differentiates: bool) -> tuple[Result, Pullback]:
        """Measure the whole batch, differentiate the reduction, and pull that back through each chunk."""
        parts = []
        with self.sandbox.generators.forked() if differentiates else NO_CHANGE:
            for chunk in _chunks(problem, Chunk.of(problem.objective, has_value=False)):
                result, _ = self._run(chunk, differentiates=False)
                parts.append(_measured(chunk, result.aux))
        results = joined(xp, parts)
        with torch.set_grad_enabled(differentiates):
            arrays = [array.requires_grad_(differentiates) for array in differentiable(xp, results)]
            whole = _reduced(self.sandbox, problem, results, result)
        if not differentiates or not whole.value.requires_grad:
            return whole, stored([])

        with autocast_off(whole.value.device):
            found = torch.autograd.grad(
                whole.value, [*arrays, *self.leaves.tensors], retain_graph=True, allow_unused=True
            )
        gradients: Gradients = list(found[len(arrays) :])
        filled = iter([torch.zeros_like(a) if g is None else g for a, g in zip(arrays, found, strict=False)])
        cotangents = {
            place: ([next(filled) for _ in differentiable(xp, {place: results[place]})], samples)
            for place, samples in zip(results, problem.samples, strict=True)
        }
        size = problem.chunk_size or 0
        for number, chunk in enumerate(_chunks(problem, Chunk.of(problem.objective, weighted=True))):
            shares = [
                take(xp, *cotangents[e.place], number * size, (number + 1) * size) for e in chunk.evaluations
            ]
            scalars = chunk.scalars._replace(constants=[share for part in shares for share in part])
            _, pullback = self._run(chunk._replace(scalars=scalars), differentiates=True)
            accumulate(gradients, pullback(None, again=False))
        return whole, stored(gradients)

    def _run(self, problem: Problem, *, differentiates: bool) -> tuple[Result, Pullback]:
        if self.leaves.copies or not problem.is_constant:
            problem = problem._replace(batches=xp.tree_map(self.leaves.add_input, problem.batches))
        result, pullback = self.engine(self.sandbox, self.leaves, problem, differentiates=differentiates)
        if isinstance(problem.objective, Chunk):
            result = xp.tree_map(Tensor.detach, result)
        return result, pullback


def with_graph(sandbox: Sandbox, problem: Problem) -> Result:
    """The objective inside the caller's transform. That keeps what it needs, so chunks save no memory."""
    if problem.chunk_size is None:
        return run_objective(sandbox, problem, TorchCritic)
    parts = []
    for chunk in _chunks(problem, Chunk.of(problem.objective, has_value=False)):
        result = run_objective(sandbox, chunk, TorchCritic)
        parts.append(_measured(chunk, result.aux))
    return _reduced(sandbox, problem, joined(xp, parts), result)


def _chunks(problem: Problem, objective: Chunk) -> list[Problem]:
    with torch.enable_grad():  # slices of data that is differentiated
        return list(chunks(xp, problem._replace(objective=objective), problem.chunk_size))


def _measured(chunk: Problem, aux: list[PerSample]) -> Results:
    return {evaluation.place: part for evaluation, part in zip(chunk.evaluations, aux, strict=True)}


def _reduced(sandbox: Sandbox, problem: Problem, results: Results, last: Result) -> Result:
    objective = problem.objective.with_functions(lambda function: sandbox.watched(function, State()))
    return Result(*objective.reduce(xp, results, problem.scalars), last.buffers)
