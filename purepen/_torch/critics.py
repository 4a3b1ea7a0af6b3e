"""A torch critic, as the objectives see it. Its input gradients here are `torch.func`'s."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic, no_path
from purepen._core.evaluate import each_alone, rejoined
from purepen._core.evaluation import Cotangent, Evaluation, Output, Scores, Term, each
from purepen._core.options import Method
from purepen._torch import arrays as xp
from purepen._torch import definition, derivatives, graph
from purepen._torch.compat import messages, private
from purepen._torch.derivatives import RefusedByVmap
from purepen._torch.parameters import dtype_mismatch
from purepen._torch.sandbox.draws import Transcript
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import State
from purepen._torch.sandbox.witness import Witness

T = TypeVar("T")


class TorchCritic:
    """`purepen._core.evaluation.Critic`: `grad` of the summed scores, or `vmap(grad)`."""

    def __init__(self, sandbox: Sandbox, evaluation: Evaluation, method: Method, state: State) -> None:
        self.sandbox, self.evaluation, self.method, self.state = sandbox, evaluation, method, state
        self._transcripts: list[Transcript] | None = None

    def output(self, x: list[Tensor], arrays: list[Tensor]) -> Output:
        return self.by_method(self.forward, x, arrays)

    def output_pair(
        self, x: list[Tensor], other: list[Tensor], arrays: list[Tensor]
    ) -> tuple[Output, Output]:
        start, transcripts = self.state.copy(), list[Transcript]()

        def aside(point: list[Tensor], output: Callable[..., Output]) -> Output:
            twin = copy.copy(self)
            twin.state = start.copy()
            with self.sandbox.generators.forked():
                return output(twin, point, arrays)

        self._transcripts = None if private.is_tracing() else transcripts
        moved, output = aside(other, type(self).output), self.output(x, arrays)
        if transcripts and not transcripts[0].matches(transcripts[1]):
            # They may differ just because the points do. Then each point must repeat itself.
            transcripts.clear()
            with torch.no_grad():
                for point in (x, x, x, other, other):
                    aside(point, TorchCritic.output)
            if not all(transcripts[a].matches(transcripts[b]) for a, b in ((0, 1), (0, 2), (3, 4))):
                raise UnsupportedCritic(
                    'kind="approx-r1" subtracts two evaluations, so they need the same random draws, but '
                    "critic_fn draws from NumPy, Python or the clock. Draw with torch, or draw before the "
                    "call and pass the noise in args."
                )
        self._transcripts = None
        return output, moved

    def differentiate(
        self, term: Term[T], x: list[Tensor], arrays: list[Tensor], cotangent: Cotangent | None = None
    ) -> T:
        def summands(inputs: tuple[list[Tensor], Tensor], arrays: list[Tensor]) -> tuple[Scores, Output]:
            x, one = inputs
            scores, _ = output = self.forward(x, arrays, order=2)
            if not any(array.requires_grad for array in each(scores)):
                raise no_path()
            if cotangent is not None:
                scores = xp.tree_map(lambda array: array * cotangent(array), scores)
            if custom := derivatives.custom_nodes(graph.nodes_behind(each(scores))):
                if any("DifferentiableGraph" in node.name() for node in custom):
                    raise RuntimeError("An optimised TorchScript function is not safe inside torch.func.")
                derivatives.CustomFunctions().check_first_pass(custom)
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
                summands, of_batch, (alone, x[0].new_ones(len(alone[0]))), arrays_alone
            )

    def forward(self, x: list[Tensor], arrays: list[Tensor], *, order: int = 1) -> Output:
        """A pass that will be differentiated `order` times."""
        sandbox, evaluation = self.sandbox, self.evaluation
        finds_modules = sandbox.parameters.takes_params or evaluation.score is not None

        outputs = []

        def scored(data: Tree, args: Sequence[object], kwargs: dict[str, object]) -> Tree:
            outputs.append(sandbox.parameters.critic_fn(*sandbox.leading, data, *args, **kwargs))
            return evaluation.picked(xp, data, outputs[0])

        def critic(data: Tree, /, *args: object, **kwargs: object) -> Tree:
            scores = sandbox.run(
                *(scored, self.state, data, args, kwargs),
                order=order,
                finds_modules=finds_modules,
                transcripts=self._transcripts,
            )
            sandbox.modules.wrappers.note_output(outputs.pop())
            return scores

        try:
            return evaluation(xp, critic, x, arrays)
        except RuntimeError as error:
            floats = [tensor for tensor in sandbox.tensors if tensor.is_floating_point()]
            foreign = len(x) == 1 and floats and all(tensor.dtype != x[0].dtype for tensor in floats)
            if foreign and messages.is_dtype_mismatch(error):
                raise dtype_mismatch("The data", x[0], floats[0]) from error
            raise

    def by_method(self, forward: Callable[..., Output], x: list[Tensor], arrays: list[Tensor]) -> Output:
        if self.method == "batch":
            return forward(x, arrays)
        alone = each_alone(xp, x, arrays, self.evaluation.pack)
        with refusals_explained():
            output = torch.vmap(forward, randomness="different")(*alone)
        return self._joined(output, x, arrays)

    def _joined(self, results: Tree, x: list[Tensor], arrays: list[Tensor]) -> Tree:
        if self.evaluation.squeezed and len(x[0]) > self.evaluation.pack:
            output_aside(self.sandbox, self.evaluation, x, arrays)  # raises if the scores were a mean
        return rejoined(xp, results)


def output_aside(
    sandbox: Sandbox,
    evaluation: Evaluation,
    x: list[Tensor],
    arrays: list[Tensor],
    state: State | None = None,
) -> Output:
    """An extra pass on the whole of `x`, with no graph and no effect on later draws or outside `state`."""
    witness, own = Witness([*x, *arrays]), State() if state is None else state
    try:
        with torch.no_grad(), sandbox.generators.forked(), witness:
            output = TorchCritic(sandbox, evaluation, "batch", own).output(x, arrays)
    finally:
        witness.undo(besides=[write.values for write in own.written.values()])
    if state is None:
        output = xp.tree_map(Tensor.clone, output)
        del own
        sandbox.seen.leaked |= witness.leaked
    return output


@contextlib.contextmanager
def refusals_explained() -> Iterator[None]:
    try:
        yield
    except UnsupportedCritic:
        raise
    except Exception as error:
        if messages.is_refusal_by_transform(error):
            raise RefusedByVmap(
                'method="vmap" needs a critic that torch.func can transform, and this one is refused. '
                f'Use method="batch", which has no such limit. torch said: {error}'
            ) from error
        error.add_note('Under vmap the critic sees a batch of one; method="batch" passes it the whole batch.')
        raise
