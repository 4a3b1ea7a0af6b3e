"""Drive an engine over a problem in chunks."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.evaluate import Chunk, differentiable, joined
from purepen._core.objectives import Results
from purepen._core.problem import Problem
from purepen._core.trees import arrays_in, with_arrays
from purepen._torch import arrays as xp
from purepen._torch.attach import Stored
from purepen._torch.attempt import Attempt
from purepen._torch.backward.second import Backward
from purepen._torch.critics import TorchCritic
from purepen._torch.engine import Engine, Result, block_for, on_leaves, reduced, run_objective
from purepen._torch.settings import NO_CHANGE, ensuring
from purepen._torch.state import stored

Totals = dict[Tensor, Tensor | None]
"""Gradients by leaf, summed over chunks."""


def solve(engine: Engine, attempt: Attempt, problem: Problem, *, differentiates: bool) -> Result:
    """A scalar's gradient is taken chunk by chunk. One value a sample keeps its graphs for later."""
    objective, solver = problem.objective, _Solver(engine, attempt, differentiates)
    is_deferred = differentiates and objective.reduction == "none"
    if is_deferred and not objective.is_mean_of_samples:
        return solver.whole(problem, differentiates=differentiates)
    if is_deferred:
        return solver.each_sample(problem)
    if differentiates and objective.is_mean_of_samples and len(set(problem.samples)) == 1:
        return solver.in_one_sweep(problem)
    return solver.in_two_sweeps(problem, differentiates=differentiates)


class _Solver:
    def __init__(self, engine: Engine, attempt: Attempt, differentiates: bool) -> None:
        self._engine, self._attempt, self._differentiates = engine, attempt, differentiates

    def whole(self, problem: Problem, *, differentiates: bool) -> Result:
        result = self._engine(*on_leaves(self._attempt, problem), differentiates=differentiates)
        if isinstance(problem.objective, Chunk):
            return Result._make([*xp.tree_map(Tensor.detach, result[:2]), *result[2:]])
        return result

    def in_one_sweep(self, problem: Problem) -> Result:
        totals: Totals = {}

        def add_share(chunk: Problem, number: int) -> Result:
            result = self.whole(chunk, differentiates=True)
            _accumulate(
                totals,
                result.leaves,
                result.pullback(None, again=False),
                chunk.samples[0] / problem.samples[0],
            )
            return result._replace(pullback=Stored([]))

        return _with_totals(
            self._reduced(problem, _sweep(problem, Chunk.of(problem.objective), add_share)), totals
        )

    def each_sample(self, problem: Problem) -> Result:
        parts: list[Result] = []

        def keep_graph(chunk: Problem, number: int) -> Result:
            parts.append(self.whole(chunk, differentiates=True))
            return parts[-1]

        result = self._reduced(problem, _sweep(problem, Chunk.of(problem.objective), keep_graph))
        leaves = list(dict.fromkeys(leaf for part in parts for leaf in part.leaves))
        pullbacks, size = [(part.leaves, part.pullback) for part in parts], problem.chunk_size

        def of_all(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
            assert cotangent is not None
            totals: Totals = dict.fromkeys(leaves)
            for (own, pullback), share in zip(pullbacks, cotangent.split(size), strict=True):
                _accumulate(totals, own, pullback(share, again=again))
            return list(totals.values())

        return result._replace(leaves=leaves, pullback=of_all)

    def in_two_sweeps(self, problem: Problem, *, differentiates: bool) -> Result:
        """Measure the whole batch, differentiate the reduction, and pull that back through each chunk."""
        with self._attempt.generators.forked(watches=False) if differentiates else NO_CHANGE:
            measuring = Chunk.of(problem.objective, has_value=False)
            results = _sweep(problem, measuring, lambda chunk, _: self.whole(chunk, differentiates=False))
        if not differentiates:
            return self._reduced(problem, results)

        measured = [array.requires_grad_() for array in differentiable(xp, results)]
        stored.close_leaves(measured)
        start = self._attempt.saved()
        attempt, reducing = on_leaves(self._attempt, problem, only_scalars=True)
        if attempt.stand_ins.asked is not None:
            attempt = attempt.bound(
                attempt.stand_ins._replace(asked={*attempt.stand_ins.asked, *measured}), attempt.route
            )
        with block_for(attempt, problem) as attempt, torch.enable_grad():
            backward = Backward(attempt, problem, differentiates=True)
            value, aux = reduced(attempt, reducing, results)
            backward.leaves.read([value])
            leaves, pullback = backward.of(value)
        totals: Totals = dict(zip(leaves, pullback(None, again=False), strict=False))
        cotangents = {
            place: list(
                _pieces(
                    [totals.pop(a, None) for a in differentiable(xp, {place: results[place]})],
                    samples,
                    problem,
                )
            )
            for place, samples in zip(results, problem.samples, strict=True)
        }

        def pull_back(chunk: Problem, number: int) -> Result:
            shares = [share for e in chunk.evaluations for share in cotangents[e.place][number]]
            result = self.whole(
                chunk._replace(scalars=chunk.scalars._replace(constants=shares)), differentiates=True
            )
            _accumulate(totals, result.leaves, result.pullback(None, again=False))
            return result._replace(pullback=Stored([]))

        if value.requires_grad:  # the second sweep starts from the state that the first did
            end = self._attempt.saved()
            start.restore()
            ensuring(
                lambda: _sweep(problem, Chunk.of(problem.objective, weighted=True), pull_back), end.restore
            )
        return _with_totals(Result(value.detach(), aux), totals)

    def _reduced(self, problem: Problem, results: Results) -> Result:
        with block_for(self._attempt, problem) as attempt, torch.set_grad_enabled(self._differentiates):
            value, aux = reduced(attempt, problem, results)
        return Result(value if value is None else value.detach(), aux)


def with_graph(attempt: Attempt, problem: Problem) -> Result:
    """The objective inside the caller's transform. That keeps what it needs, so chunks save no memory."""

    def solved(problem: Problem, results: Results | None = None) -> Result:
        with block_for(attempt, problem) as inner:
            found = (
                run_objective(inner, problem, TorchCritic)
                if results is None
                else reduced(inner, problem, results)
            )
        return Result(*found)

    if problem.chunk_size is None:
        return solved(problem)
    return solved(
        problem, _sweep(problem, Chunk.of(problem.objective, has_value=False), lambda chunk, _: solved(chunk))
    )


def split(problem: Problem, size: int | None) -> Iterator[Problem]:
    """The problem, `size` samples at a time. An evaluation drops out once its batch is used up."""
    problem = problem._replace(chunk_size=size)
    pairs = zip(problem.batches, problem.samples, strict=True)
    pieces = [list(_pieces(batch, samples, problem)) for batch, samples in pairs]
    for number in range(max(map(len, pieces))):
        left = [index for index, own in enumerate(pieces) if number < len(own)]
        evaluations, batches = [problem.evaluations[i] for i in left], [pieces[i][number] for i in left]
        yield problem._replace(evaluations=evaluations, batches=batches, chunk_size=None)


def _pieces(tree: Tree, samples: int, problem: Problem) -> Iterator[Tree]:
    """The tree's chunks, by one `split` of each array. A slice's gradient is as large as the whole batch."""
    size = problem.chunk_size or samples
    with torch.enable_grad():
        parts = [array.split(len(array) // samples * size) for array in arrays_in(xp, tree)]
    for number in range(-(-samples // size)):
        yield with_arrays(xp, tree, (own[number] for own in parts))


def _sweep(problem: Problem, objective: Chunk, solve: Callable[[Problem, int], Result]) -> Results:
    """`solve` each chunk, given its number, and join what they measured."""
    parts = []
    for number, chunk in enumerate(split(problem._replace(objective=objective), problem.chunk_size)):
        parts.append(
            {e.place: part for e, part in zip(chunk.evaluations, solve(chunk, number).aux, strict=True)}
        )
    return joined(xp, parts)


def _accumulate(
    totals: Totals, leaves: Sequence[Tensor], more: Sequence[Tensor | None], weight: float = 1
) -> None:
    for leaf, gradient in zip(leaves, [*more, *[None] * (len(leaves) - len(more))], strict=True):
        old = totals.setdefault(leaf, None)
        if gradient is not None and old is not None:
            totals[leaf] = old.add(gradient, alpha=weight)
        elif gradient is not None:
            totals[leaf] = gradient if weight == 1 else gradient * weight


def _with_totals(result: Result, totals: Totals) -> Result:
    return result._replace(leaves=list(totals), pullback=Stored(list(totals.values())))
