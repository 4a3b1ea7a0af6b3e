"""Attention and its first two derivatives, on any device, holding one block of the matrix at a time.

With `P = softmax(scale q kᵀ + mask)`, dropout's factors `D`, and `[A] = A - rowsum(P A)`:

    output      (P D) v
    first       A = [D (g vᵀ)]      dS = P A      dq = scale dS k     dk = scale dSᵀ q     dv = (P D)ᵀ g

The second derivative is that of `<tq, dq> + <tk, dk> + <tv, dv> + <tmask, dS>`:

    T = [scale (tq kᵀ + q tkᵀ) + tmask]         S = P [T A + D (g tvᵀ)]
    by q        scale (S k + dS tk)             by k        scale (Sᵀ q + dSᵀ tq)          by mask   S
    by v        (P T D)ᵀ g                      by g        (P T D) v + (P D) tv

Every sum lies along a row, so a block of whole rows needs no other. Sums are in float32 at least.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._core import attention as sizes
from purepen._torch import arrays as xp
from purepen._torch.rules.attention.spelled_out import bias_of

_CACHED = 2**19
"""A CPU does best on blocks of so many numbers, which stay in its cache. A GPU needs larger ones."""

Index = tuple[slice, ...]


def indices(shape: Sequence[int], device: torch.device) -> Iterator[Index]:
    """The blocks of a matrix, in the order of memory. A CPU then draws the dropout that torch would."""
    *axes, keys = shape
    rows = sizes.BLOCK * math.prod(axes[:-1])
    if device.type == "cpu":
        rows = min(rows, max(sizes.BLOCK, _CACHED // keys))
    steps = [max(1, rows // math.prod(axes[axis + 1 :])) for axis in range(len(axes))]
    return itertools.product(
        *(
            [slice(at, at + step) for at in range(0, size, step)]
            for size, step in zip(axes, steps, strict=True)
        )
    )


@dataclasses.dataclass
class Block:
    """Picks its part of a tensor that has a row for each query or key, or a cell for each pair."""

    index: Index
    seen: slice
    is_whole: bool
    weights: Tensor = dataclasses.field(init=False)
    factors: Tensor | None = None

    def queries(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_whole else _part(tensor, self.index)

    def keys(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_whole else _part(tensor, (*self.index[:-1], self.seen))

    def cells(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_whole else _part(tensor, (*self.index, self.seen))

    def dropped(self, matrix: Tensor) -> Tensor:
        return matrix if self.factors is None else matrix * self.factors

    def centred_(self, matrix: Tensor) -> Tensor:
        return matrix.sub_(torch.linalg.vecdot(self.weights, matrix)[..., None])


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Attention by blocks of queries. The operands have one rank, and broadcast to `q`'s batch.

    If it `is_causal`, query `i` sees the keys up to `i + reach`.
    """

    scale: float
    is_causal: bool
    dropout_p: float
    reach: int = 0

    def output(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, lse: Tensor | None = None
    ) -> Tensor:
        """`lse` receives the log of each row's sum of exponentials."""
        q, k, v = map(xp.widen, (q, k, v))
        output = q.new_empty((*q.shape[:-1], v.shape[-1]))
        for block in self._sweep(q, k, mask, lse):
            block.queries(output).copy_(block.dropped(block.weights) @ block.keys(v))
        return output

    def output_and_lse(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Tensor]:
        lse = q.new_empty(q.shape[:-1], dtype=xp.wide_dtype(q))
        return [self.output(q, k, v, mask, lse), lse]

    def first(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, g: Tensor, *, learns_mask: bool
    ) -> list[Tensor]:
        """The gradients of `q`, `k`, `v` and, if it is learnt, the mask."""
        q, k, v, g = map(xp.widen, (q, k, v, g))
        dq, dk, dv, *dmask = found = _zeros(q, k, v, mask if learns_mask else None)
        for block in self._sweep(q, k, mask):
            queries, keys, rows = block.queries, block.keys, block.queries(g)
            ds = block.centred_(block.dropped(rows @ keys(v).mT)).mul_(block.weights)
            _add(queries(dq), ds @ keys(k), self.scale)
            _add(keys(dk), ds.mT @ queries(q), self.scale)
            _add(keys(dv), block.dropped(block.weights).mT @ rows)
            for total in dmask:
                _add(block.cells(total), ds)
        return found

    def second(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, g: Tensor, *cotangents: Tensor
    ) -> list[Tensor]:
        """The cotangents of `q`, `k`, `v`, the mask and `g`, from those of `first`'s results."""
        q, k, v, g, tq, tk, tv = map(xp.widen, (q, k, v, g, *cotangents[:3]))
        by_q, by_k, by_v, *by_mask, by_g = found = _zeros(q, k, v, mask if cotangents[3:] else None, g)
        # Side by side, so that one product gives both terms of T.
        left, right = torch.cat([tq, q], -1).mul_(self.scale), torch.cat([k, tk], -1)
        for block in self._sweep(q, k, mask):
            queries, keys, p, rows = block.queries, block.keys, block.weights, block.queries(g)
            a, t = block.centred_(block.dropped(rows @ keys(v).mT)), queries(left) @ keys(right).mT
            for tmask in cotangents[3:]:
                t.add_(block.cells(tmask))
            s = block.dropped(rows @ keys(tv).mT).addcmul_(block.centred_(t), a)
            s, ds, pt = block.centred_(s).mul_(p), a.mul_(p), block.dropped(t.mul_(p))
            _add(queries(by_q), (s @ keys(k)).add_(ds @ keys(tk)), self.scale)
            _add(keys(by_k), (s.mT @ queries(q)).add_(ds.mT @ queries(tq)), self.scale)
            _add(keys(by_v), pt.mT @ rows)
            _add(queries(by_g), (pt @ keys(v)).add_(block.dropped(p) @ keys(tv)))
            for total in by_mask:
                _add(block.cells(total), s)
            del p, a, t, s, ds, pt  # before the next block's are made
        return found

    def dropped(self, weights: Tensor) -> Tensor:
        """Dropout on the whole matrix, with the draws that its blocks would make."""
        factors = torch.empty_like(weights)
        for index in indices(weights.shape, weights.device):
            factors[index] = self._factors(factors[index], weights.shape[-1])
        return weights * factors

    def _sweep(self, q: Tensor, k: Tensor, mask: Tensor | None, lse: Tensor | None = None) -> Iterator[Block]:
        keys = k.shape[-2]
        for index in (every := list(indices((*q.shape[:-1], keys), q.device))):
            seen = slice(max(1, index[-1].stop + self.reach) if self.is_causal else None)
            block = Block(index, seen, is_whole=len(every) == 1 and not self.is_causal)
            logits = (block.queries(q) * self.scale) @ block.keys(k).mT
            bias, unseeing = bias_of(
                None if mask is None else block.cells(mask),
                logits,
                first_query=index[-1].start + self.reach if self.is_causal else None,
            )
            block.weights = (logits if bias is None else logits.add_(bias)).softmax(-1)
            if lse is not None:
                block.queries(lse).copy_(logits.logsumexp(-1))
            if unseeing is not None:
                block.weights.mul_(~unseeing)
            if self.dropout_p:
                block.factors = self._factors(logits, keys)[..., block.seen]
            del logits, bias
            yield block

    def _factors(self, rows: Tensor, keys: int) -> Tensor:
        return F.dropout(rows.new_ones((*rows.shape[:-1], keys)), self.dropout_p)


def _part(tensor: Tensor, index: Index) -> Tensor:
    return tensor[tuple(slice(None) if n == 1 else at for n, at in zip(tensor.shape, index, strict=False))]


def _zeros(*tensors: Tensor | None) -> list[Tensor]:
    return [t.new_zeros(t.shape, dtype=xp.wide_dtype(t)) for t in tensors if t is not None]


def _add(total: Tensor, part: Tensor, factor: float = 1) -> None:
    total.add_(part.sum_to_size(total.shape), alpha=factor)
