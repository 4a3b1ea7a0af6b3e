"""The input gradients of a torch critic, by `torch.func`."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from purepen._calling import Caller, Scores, each
from purepen._errors import UnsupportedCritic, no_path
from purepen._pieces import by_sample, rejoined
from purepen._readings import Seeds, add_up
from purepen._torch import arrays as xp
from purepen._torch import graph, rng
from purepen._torch.draws import DrawWatch
from purepen._torch.isolation import Buffers
from purepen._torch.sandbox import Sandbox
from purepen._torch.settings import NO_CHANGE

_REFUSED_BY_TRANSFORMS = re.compile(
    r"vmap|functorch|torch\.func|Batching rule|mutate a captured|have storage|[Ss]parse"
)


class FuncCritic:
    """`purepen._readings.Critic` for one visit: `grad` of the summed scores, or `vmap(grad)`.

    `buffers` holds the modules' buffers, and is updated by each run.
    """

    def __init__(self, sandbox: Sandbox, caller: Caller, method: str, buffers: Buffers) -> None:
        self.sandbox, self.caller, self.method, self.buffers = sandbox, caller, method, buffers

    def scores(self, x: list[Tensor], arrays: list[Tensor]) -> Scores:
        return self.by_method(self.forward, x, arrays)

    def score_pair(self, x: list[Tensor], other: list[Tensor], arrays: list[Tensor]) -> tuple[Scores, Scores]:
        twin = copy.copy(self)
        twin.buffers = dict(self.buffers)
        with rng.forked(x[0].device):
            moved = twin.scores(other, arrays)
        return self.scores(x, arrays), moved

    def gradients(
        self, x: list[Tensor], arrays: list[Tensor], seeds: Seeds | None
    ) -> tuple[Scores, list[Tensor]]:
        def total(x: list[Tensor], one: Tensor, arrays: list[Tensor]) -> tuple[Tensor, Scores]:
            scores = self.forward(x, arrays, twice=True)
            if not any(array.requires_grad for array in each(scores)):
                raise no_path()
            summed = add_up(
                [(array if seeds is None else array * seeds(array)).sum() for array in each(scores)]
            )
            custom = graph.custom_nodes(graph.nodes_behind([summed]))
            for node in custom:
                if "DifferentiableGraph" in node.name():
                    raise RuntimeError("An optimised TorchScript function is not safe inside torch.func.")
                graph.insist_on_second_derivative(node)
            # That check needs a differentiable gradient to arrive at each custom function.
            return summed * one.to(summed.dtype) if custom else summed, scores

        def gradient(x: list[Tensor], arrays: list[Tensor]) -> tuple[Scores, list[Tensor]]:
            (g, _), scores = torch.func.grad(total, (0, 1), has_aux=True)(x, x[0].new_ones(()), arrays)
            return scores, g

        return self.by_method(gradient, x, arrays)

    def forward(self, x: list[Tensor], arrays: list[Tensor], *, twice: bool = False) -> Scores:
        """`twice`: whether the scores will be differentiated twice."""
        critic = functools.partial(self.sandbox.run, self.buffers, twice)
        with DrawWatch() if self.caller.score and rng.is_waiting() else NO_CHANGE:
            return self.caller(xp, critic, x, arrays)

    def by_method(self, fn: Callable[..., Any], x: list[Tensor], arrays: list[Tensor]) -> Any:
        if self.method == "batch":
            return fn(x, arrays)
        samples = x[0].shape[0] // self.caller.pack
        x_alone, arrays_alone = xp.tree_map(lambda array: by_sample(array, samples), (x, arrays))
        with refusals_explained():
            result = torch.vmap(fn, randomness="different")(x_alone, arrays_alone)
        if self.caller.squeezed and samples > 1:
            with torch.no_grad(), rng.forked(x[0].device):
                FuncCritic(self.sandbox, self.caller, "batch", {}).forward(x, arrays)
        return xp.tree_map(rejoined, result)


class RefusedByVmap(UnsupportedCritic):
    """The critic does something that `torch.func` does not allow."""


@contextlib.contextmanager
def refusals_explained() -> Iterator[None]:
    try:
        yield
    except UnsupportedCritic:
        raise
    except Exception as error:
        if isinstance(error, RuntimeError) and _REFUSED_BY_TRANSFORMS.search(str(error)):
            raise RefusedByVmap(
                'method="vmap" needs a critic that torch.func can transform, and this one is refused. '
                f'Use method="batch", which has no such limit. torch said: {error}'
            ) from error
        error.add_note('Under vmap the critic sees a batch of one; method="batch" passes it the whole batch.')
        raise
