"""A torch critic, as the objectives see it. Its input gradients here are `torch.func`'s."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic, no_path, scale_lost_in_rounding
from purepen._core.evaluate import each_alone, rejoined
from purepen._core.evaluation import Cotangent, Evaluation, Output, Scores, Term, each
from purepen._core.options import Method
from purepen._core.samples import rows_of
from purepen._torch import arrays as xp
from purepen._torch import definition, graph
from purepen._torch.attempt import Attempt, Passes
from purepen._torch.compat import messages, private, trees
from purepen._torch.forward.choice import forward_pass
from purepen._torch.functions import checks
from purepen._torch.functions.checks import RefusedByVmap
from purepen._torch.parameters import dtype_mismatch
from purepen._torch.random.transcript import Transcript
from purepen._torch.rules import piecewise
from purepen._torch.rules.hooks import Hooks
from purepen._torch.rules.table import rules_for
from purepen._torch.settings import NO_CHANGE
from purepen._torch.state.leaks import LeakFinder
from purepen._torch.state.undo import UndoLog
from purepen._torch.traits import Restart

T = TypeVar("T")


class TorchCritic:
    """`purepen._core.evaluation.Critic`: `grad` of the summed scores, or `vmap(grad)`."""

    def __init__(self, attempt: Attempt, evaluation: Evaluation, method: Method) -> None:
        self.attempt, self.evaluation, self.method = attempt, evaluation, method
        self._transcripts: list[Transcript] | None = None
        self._sees_ops = False

    def output(self, x: list[Tensor], arrays: list[Tensor]) -> Output:
        return self.forward(x, arrays) if self.method == "batch" else self.vmapped(self.forward, x, arrays)

    def untracked(self, x: list[Tensor], arrays: list[Tensor]) -> Output:
        """A pass that sees each op. It has no graph, unless the critic takes a gradient of its own."""
        self._sees_ops = True
        if not self.attempt.traits.inner_gradient:
            with torch.no_grad():
                return TorchCritic.output(self, x, arrays)
        with torch.enable_grad():
            return xp.tree_map(Tensor.detach, TorchCritic.output(self, list(map(graph.tracked, x)), arrays))

    def output_pair(
        self, x: list[Tensor], other: list[Tensor], arrays: list[Tensor], *, refuses_half: bool
    ) -> tuple[Output, Output]:
        """Two passes with the same draws, as their transcripts must show."""
        transcripts = list[Transcript]()

        def aside(point: list[Tensor], output: Callable[..., Output]) -> Output:
            """A pass after which the critic's state and the generators are as before."""
            twin = copy.copy(self)
            trial = self.attempt.block(Passes.TRIAL)
            # Keras keeps its state in frozen parameters, as does an older way to write spectral norm.
            frozen = [t for t in trial.stand_ins.tensors if not t.requires_grad and xp.is_small(t)]
            trial.guarded = [*trial.guarded, *([] if private.is_tracing() else frozen)]
            with self.attempt.generators.forked(watches=False), trial as twin.attempt:
                return output(twin, point, arrays)

        self._transcripts = None if private.is_tracing() else transcripts
        if self.attempt.traits.warms_up:
            aside(other, TorchCritic.untracked)
            transcripts.clear()
        moved, output = aside(other, type(self).output), self.output(x, arrays)
        if refuses_half and any(transcript.saw_half for transcript in transcripts):
            raise scale_lost_in_rounding()
        if transcripts and not transcripts[0].matches(transcripts[1]):
            if transcripts[0].parts_for_no_reason(transcripts[1]):
                raise _other_draws() if self.attempt.traits.warms_up else Restart("warms_up")
            # They may differ just because the points do. Then each point must repeat itself.
            transcripts.clear()
            for point in (x, x, x, other, other):
                aside(point, TorchCritic.untracked)
            if not all(transcripts[a].matches(transcripts[b]) for a, b in ((0, 1), (0, 2), (3, 4))):
                raise _other_draws()
        self._transcripts = None
        return output, moved

    def differentiate(
        self, term: Term[T], x: list[Tensor], arrays: list[Tensor], cotangent: Cotangent | None = None
    ) -> T:
        def summands(inputs: tuple[list[Tensor], Tensor], arrays: list[Tensor]) -> tuple[Scores, Output]:
            (x, one), first_node = inputs, private.next_node_number()
            scores, _ = output = self.forward(x, arrays, order=2)
            if not any(array.requires_grad for array in each(scores)):
                raise no_path()
            if cotangent is not None:
                scores = xp.tree_map(lambda array: array * cotangent(array), scores)
            self._put_rules_inside(each(scores), first_node)
            if custom := checks.custom_nodes(graph.nodes_behind(each(scores))):
                if any("DifferentiableGraph" in node.name() for node in custom):
                    raise RuntimeError("An optimised TorchScript function is not safe inside torch.func.")
                checks.CustomFunctions().check_first_pass(custom)
                scores = xp.tree_map(lambda array: array * one.to(array.dtype), scores)
            return scores, output

        if self.method == "batch":
            (gradients, _), output = definition.input_gradient(summands, (x, x[0].new_ones(())), arrays)
            return term(gradients, output)

        def of_batch(gradients: tuple[list[Tensor], Tensor], output: Output) -> T:
            return term(*self._joined((gradients[0], output), x, arrays))

        alone, arrays_alone = each_alone(xp, x, arrays, self.evaluation.pack)
        with refusals_explained():
            return definition.penalties(
                summands, of_batch, (alone, x[0].new_ones(alone[0].shape[0])), arrays_alone
            )

    def _put_rules_inside(self, scores: list[Tensor], first_node: int) -> None:
        """Put the rules on the nodes that `torch.func.grad` is about to run."""
        route = self.attempt.route
        rules = rules_for(is_last=not route.is_open_ended, prunes=route.prunes)
        ruled = Hooks(rules).put_behind(scores, first_node)
        flat = [node for node in ruled if route.fills_grad and rules[type(node)].reason == "zeros"]
        with private.unobserved():
            self.pruning_inside([private.plain(piecewise.source_of(node)) for node in flat])

    def pruning_inside(self, sources: list[Tensor]) -> None:
        """Take note that torch's own second derivatives would have sent zeros to these tensors."""

    def forward(self, x: list[Tensor], arrays: list[Tensor], *, order: int = 1) -> Output:
        """A pass that will be differentiated `order` times."""
        attempt, evaluation = self.attempt, self.evaluation
        data, args, kwargs = evaluation.operands(xp, x, arrays)
        forward = forward_pass(attempt, order, sees_ops=self._sees_ops)
        first_node, hooks = private.next_node_number(), RemovableHandle.next_id
        try:
            if attempt.parameters.may_close_over or evaluation.score is not None:
                attempt.settings.find_modules(attempt.meet)
            with forward, NO_CHANGE if self._transcripts is None else self._transcribed(data):
                output = attempt.parameters.critic_fn(*attempt.stand_ins.leading, data, *args, **kwargs)
                picked = evaluation.picked(xp, data, output)
        except RuntimeError as error:
            floats = [tensor for tensor in attempt.stand_ins.tensors if tensor.is_floating_point()]
            foreign = len(x) == 1 and floats and all(tensor.dtype != x[0].dtype for tensor in floats)
            if foreign and messages.is_dtype_mismatch(error):
                raise dtype_mismatch("The data", x[0], floats[0]) from error
            raise
        finally:
            attempt.settings.find_modules(None)
        attempt.seen.hook |= RemovableHandle.next_id != hooks
        picked, output = forward.returned((picked, output))
        if attempt.route.is_open_ended:
            _put_rules_outside(picked, first_node, skips_innermost=order > 1)
        if attempt.modules.wrappers.found:
            attempt.modules.wrappers.note_output(output)
        return evaluation.output(xp, picked, rows_of(x))

    def _transcribed(self, data: Tree) -> Transcript:
        assert self._transcripts is not None
        self._transcripts.append(Transcript(xp.flatten(data)[0], self.attempt.generators))
        return self._transcripts[-1]

    def vmapped(self, forward: Callable[..., Output], x: list[Tensor], arrays: list[Tensor]) -> Output:
        alone = each_alone(xp, x, arrays, self.evaluation.pack)
        with refusals_explained():
            output = torch.vmap(forward, randomness="different")(*alone)
        return self._joined(output, x, arrays)

    def _joined(self, results: Tree, x: list[Tensor], arrays: list[Tensor]) -> Tree:
        if self.evaluation.squeezed and len(x[0]) > self.evaluation.pack:
            output_aside(self.attempt, self.evaluation, x, arrays)  # raises if the scores were a mean
        return rejoined(xp, results)


def _put_rules_outside(output: Tree, first_node: int, *, skips_innermost: bool) -> None:
    """Put the rules on each level of the caller's `torch.func`, which may take any number of derivatives."""
    tensors, hooks = trees.tensors(output), Hooks(rules_for(is_last=False, prunes=False))
    while tensors:
        hooks.put_behind(() if skips_innermost else tensors, first_node)
        tensors = [torch.func.debug_unwrap(t, recurse=False) for t in tensors if private.is_wrapped(t)]
        skips_innermost = False


def _other_draws() -> UnsupportedCritic:
    return UnsupportedCritic(
        'kind="approx-r1" subtracts two evaluations, so they need the same random draws, but critic_fn draws '
        "from a Python or NumPy generator of its own, or from the clock. Draw with torch or the global "
        "generators, or draw before the call and pass the result in args."
    )


def output_aside(attempt: Attempt, evaluation: Evaluation, x: list[Tensor], arrays: list[Tensor]) -> Output:
    """An extra pass on the whole of `x`, which leaves nothing behind."""
    with undone(attempt, [*x, *arrays]) as (trial, leaks):
        output = TorchCritic(trial, evaluation, "batch").untracked(x, arrays)
    output = xp.tree_map(Tensor.clone, output)
    attempt.seen.leaked |= leaks.leaked
    attempt.seen.strays |= leaks.survivors
    return output


@contextlib.contextmanager
def undone(attempt: Attempt, data: list[Tensor]) -> Iterator[tuple[Attempt, LeakFinder]]:
    """A trial with no effect on later draws, or on any tensor. What it overwrote is noted in `seen`."""
    log, seen = UndoLog(), attempt.seen
    with attempt.block(Passes.TRIAL) as attempt:
        try:
            forked = attempt.generators.forked(lambda: log.may_have_drawn or seen.custom)
            with forked, LeakFinder(data, log) as leaks, log:
                yield attempt, leaks
        finally:
            log.undo()
        copies = {xp.address(copy) for copy, _ in attempt.snapshot.swapped.values()}
        seen.written.update({key: t for key, t in log.written.items() if xp.address(t) not in copies})
        seen.changed |= bool(log.written)


@contextlib.contextmanager
def refusals_explained() -> Iterator[None]:
    try:
        yield
    except UnsupportedCritic:
        raise
    except Exception as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # torch left a level that it had not entered
            raise error.__context__ from None
        if messages.is_refusal_by_transform(error):
            raise RefusedByVmap(
                'method="vmap" needs a critic that torch.func can transform, and this one is refused. '
                f'Use method="batch", which has no such limit. torch said: {error}'
            ) from error
        error.add_note('Under vmap the critic sees a batch of one; method="batch" passes it the whole batch.')
        raise
