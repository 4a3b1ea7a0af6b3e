"""The second backward pass of `eager.py`: from the objective's value to the leaves."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from purepen._core.errors import UnsupportedCritic
from purepen._core.evaluate import Chunk
from purepen._core.evaluation import Place
from purepen._core.problem import Problem
from purepen._core.trees import inexact_in
from purepen._torch import arrays as xp
from purepen._torch import float16, graph
from purepen._torch.attach import Pullback, Stored
from purepen._torch.attempt import Attempt
from purepen._torch.backward import merge
from purepen._torch.backward.leaves import Leaves, hooks_muted
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.functions import checks
from purepen._torch.settings import NO_CHANGE, autocast_off
from purepen._torch.state import stored
from purepen._torch.state.stored import Seal


class Backward:
    """What the passes leave for the second backward pass. Float16 or a merge may have cut their graph."""

    def __init__(self, attempt: Attempt, problem: Problem, *, differentiates: bool) -> None:
        self._attempt, self._problem, self.differentiates = attempt, problem, differentiates
        self.objective = problem.objective
        self.leaves = Leaves(attempt.first_node)
        self.scaled: list[float16.Scaled] = []
        self.merges: list[merge.Merge] = []
        self._zeros: set[Node] = set()
        has_later_pass = differentiates and len(problem.evaluations) > 1
        self._versions = private.versions(attempt.stand_ins.tensors) if has_later_pass else None

    def tracked(self, tensors: list[Tensor]) -> list[Tensor]:
        """The tensors, with a leaf of our own for each that requires no gradient."""
        tracked = list(map(graph.tracked, tensors))
        self.leaves.own += [new for new, old in zip(tracked, tensors, strict=True) if new is not old]
        return tracked

    def keep_rewritten_weights(self, results: list[Tensor]) -> None:
        """Copy the weights that a pass overwrote, as Keras's spectral norm does, since the next will too."""
        tensors = self._attempt.stand_ins.tensors
        if self._versions is not None and (now := private.versions(tensors)) != self._versions:
            changed = [t for t, a, b in zip(tensors, now, self._versions, strict=True) if a != b]
            graph.copy_saved(graph.nodes_behind(results, self.leaves.older), set(xp.addresses(changed)))

    def guarded(self) -> AbstractContextManager[object]:
        """The context for a backward pass, in which no custom Function may write to `.grad`."""
        return checks.NoAccumulation() if self._attempt.seen.custom else NO_CHANGE

    def owe_zeros(self, nodes: Iterable[Node], place: Place) -> None:
        """Note the nodes to which torch's own second derivatives would have sent zeros."""
        objective = self.objective.whole if isinstance(self.objective, Chunk) else self.objective
        is_reached = objective.has_loss and place in objective.scored and not objective.functions
        if self._attempt.route.fills_grad and not is_reached:  # by a named loss's own gradient
            self._zeros.update(graph.behind(nodes))

    def of(self, value: Tensor | None) -> tuple[list[Tensor], Pullback]:
        """The leaves, and their gradients. For one value a sample those wait for the caller's weights."""
        attempt, problem = self._attempt, self._problem
        leaves = self._leaves(value) if self.differentiates and value is not None else []
        if not leaves or value is None or not (value.requires_grad or self._zeros):
            sealed(attempt, problem, self.leaves)
            return leaves, Stored([])
        if value.ndim:
            changing = [*leaves, *inexact_in(xp, (problem.batches, problem.scalars))]
            self.leaves.read([value, *(origin for cut in self.scaled for origin in cut.origins)])
            graph.copy_saved(self.leaves.nodes, {*attempt.held(), *xp.addresses(changing)})
        pullback: Pullback = _Pullback(value, leaves, self)
        pullback = seal.opened_for(pullback) if (seal := sealed(attempt, problem, self.leaves)) else pullback
        spent = [] if value.ndim or not attempt.traits.stores else list(self.leaves.nodes)
        attempt.seen.inputs += () if value.ndim else map(weakref.ref, self.leaves.own)
        # The second pass may not enter the forward graph, which is then freed before it.
        self.leaves.forget()
        self._zeros.clear()
        if not value.ndim:
            pullback = Stored(pullback(None, again=False))
            stored.release(spent)
        return leaves, pullback

    def _leaves(self, value: Tensor) -> list[Tensor]:
        attempt, problem, found = self._attempt, self._problem, self.leaves
        if problem.objective.kept or problem.objective.functions:  # which may use any tensor
            cuts = [*(m.scores for m in self.merges), *(leaf for cut in self.scaled for leaf in cut.leaves)]
            stored.close_leaves(cuts if problem.objective.functions else ())
            found.own += cuts
            found.read([value, *(origin for cut in self.scaled for origin in cut.origins)])
        stand_ins, asked = attempt.stand_ins, attempt.stand_ins.asked
        holders = attempt.parameters.critic_fn, stand_ins.leading, problem.evaluations, problem.objective
        leaves = found.owed(holders, cuts=asked is None)
        if stand_ins.by_id and not stand_ins.by_id.keys().isdisjoint(map(id, found.found.values())):
            raise UnsupportedCritic(
                "params stands in for a module's tensor, but critic_fn uses that tensor where it cannot be "
                "replaced: on another thread, in TorchScript or an extension, or through a Function's apply "
                "that it holds by name. Call Function.apply afresh, or load the values into the module and "
                "pass None."
            )
        if asked is not None:
            attempt.seen.others |= not asked.issuperset(leaves)
            return [leaf for leaf in leaves if leaf in asked]
        inputs = [tensor for tensor in attempt.inputs if tensor.requires_grad]
        return list(dict.fromkeys(leaves + inputs)) if inputs else leaves


def sealed(attempt: Attempt, problem: Problem, leaves: Leaves) -> Seal | None:
    """A seal on a chunk's nodes, if a tensor may have been carried out. It costs a hook on every node."""
    is_needed = isinstance(problem.objective, Chunk) and (attempt.seen.leaked or attempt.modules.have_hooks)
    return Seal(leaves.nodes) if is_needed else None


class _Pullback:
    """A pullback that holds the graph and nothing of the critic's, since it may outlive the call."""

    def __init__(self, value: Tensor, leaves: Sequence[Tensor], backward: Backward) -> None:
        attempt, zeros = backward._attempt, backward._zeros
        self._graph: tuple[Tensor, list[float16.Scaled], list[merge.Merge]] | None
        self._graph, self._leaves = (value, backward.scaled, backward.merges), leaves
        backward.merges = []
        # A weight in parametrize's cache may serve the caller's next pass too.
        self._is_shared = backward.leaves.is_shared or bool(private.parametrize_cache())
        self._guard = backward.guarded()
        origins = attempt.stand_ins.origins  # a hook on a stand-in can fire only here
        self._delivered = [leaf for leaf in leaves if leaf not in origins] if origins else leaves
        self._zeros = set(map(id, graph.leaves_among(zeros))) if zeros else set()
        self._zeros.update(
            id(leaf) for leaf in (leaves if backward.leaves.older else ()) if leaf.grad_fn in zeros
        )
        self._sparse = attempt.modules.sparse

    def __call__(self, cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        leaves = self._leaves
        muted = hooks_muted(self._delivered) if private.have_hooks(leaves) else NO_CHANGE
        try:
            with muted, self._guard:
                found = self._gradients(cotangent, again=again)
        except RuntimeError as error:
            checks.explain_if_missing(error)
            raise
        for index, leaf in enumerate(leaves if self._zeros else ()):
            if found[index] is None and id(leaf) in self._zeros:
                nothing = torch.zeros_like(leaf)
                found[index] = nothing.to_sparse(1) if self._sparse and leaf in self._sparse else nothing
        return found

    def _gradients(self, cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        assert self._graph is not None
        value, scaled, merges = self._graph
        self._graph = self._graph if again else None
        if not value.requires_grad:
            return [None] * len(self._leaves)
        start = torch.ones_like(value) if cotangent is None else cotangent
        with autocast_off(value.device):
            if scaled:
                return float16.pull(value, start, scaled, list(self._leaves))
            outputs, starts = (
                zip(*merge.roots(merges, value, start), strict=True) if merges else ([value], [start])
            )
            del merges  # so that the pass can free their cotangents as it goes
            return private.gradients(
                outputs, self._leaves, starts, keep=again or self._is_shared, record=False
            )
