"""Long attention as one op for the compiler, which would otherwise unroll the blocks and keep them all."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.random.generators import Position
from purepen._torch.rules.attention.blocks import Blocks
from purepen._torch.rules.attention.long import Attention


class Traced(Attention):
    """The generators' states pass through the graph, from the output's op to those of its derivatives."""

    _states: Sequence[Tensor] = ()

    def derivative(
        self, order: int, q: Tensor, k: Tensor, v: Tensor, mask: Argument, *rest: Tensor
    ) -> Argument:
        state_sizes = [len(state) for state in self._start.states] if self._start and not order else []
        options = *dataclasses.astuple(self.blocks), self.learns_mask, state_sizes
        # By name, since a second import of this module defines the op anew and frees the old one.
        found = torch.ops.purepen.attention(order, q, k, v, mask, rest, self.saved, self._states, *options)
        if not order:
            found, self._states = found[:1], found[1:]
        return found


@torch.library.custom_op("purepen::attention", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def derivative(
    order: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    rest: list[Tensor],
    saved: list[Tensor],
    states: list[Tensor],
    scale: float,
    is_causal: bool,
    dropout_p: float,
    reach: int,
    learns_mask: bool,
    state_sizes: list[int],
) -> list[Tensor]:
    """Attention or a derivative of it. Under dropout, the `states` for later orders follow the output."""
    start = Position(q.device) if dropout_p else None
    if start and order:
        start.states = [state.clone() for state in states]  # which must begin their storage
    with private.with_autograd():
        attention = Attention(Blocks(scale, is_causal, dropout_p, reach), start, learns_mask=learns_mask)
        attention.saved = saved
        found = attention.derivative(order, q, k, v, mask, *rest)
    pairs = zip(found, _like_results(order, q, k, v, mask if learns_mask else None, rest), strict=True)
    results = [result.detach().to(like.dtype).contiguous() for result, like in pairs]
    return results + (start.states if start and not order else [])


@derivative.register_fake
def _shapes(
    order: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *others: Argument
) -> list[Tensor]:
    rest, *_, learns_mask, state_sizes = others
    likes = _like_results(order, q, k, v, mask if learns_mask else None, rest)
    states = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in state_sizes]
    return [like.new_empty(like.shape) for like in likes] + states


def _like_results(
    order: int, q: Tensor, k: Tensor, v: Tensor, learnt: Tensor | None, rest: list[Tensor]
) -> list[Tensor]:
    if not order:
        return [q[..., :1].expand(*q.shape[:-1], v.shape[-1])]
    return [q, k, v, *([] if learnt is None else [learnt]), *rest[: order - 1]]
