"""`Blocks.second` as three Triton kernels, in its notation. Importing this needs Triton.

Each sweeps tiles of the matrix, which it makes anew from the forward pass's `lse` and never stores:

    tangent       by g, and the three sums of each row that `[...]` subtracts       5 products
    by_keys       by k and by v                                                     8
    by_queries    by q                                                              7

The sums need no pass of their own: that of `g vᵀ` is `<g, output>`, and the last is `<g, by g>`. No two
programs write one place, so the results are deterministic. Operands are dense (heads, length, W) tensors.
If `CAUSAL`, query `i` sees key `j` where `j <= i + reach`. `BIAS` is None, or is added to each key's logits,
and each head's logits are then scaled by its entry in `GAINS`.

The loops were timed with the tiles in `launch.py`. Time any change to either, since small ones have cost 5x.
"""

from collections.abc import Callable, Iterator

import triton
import triton.language as tl
from triton.language import tensor

from purepen._core.options import Function

LOG2E = tl.constexpr(1.4426950408889634)


def _interpreted_range(start: tensor, stop: tensor, step: int) -> Iterator[tensor]:
    """The interpreter's own fails on NumPy 2.4. A `while` loop would not be pipelined on a GPU."""
    start = tl.full([], 0, tl.int32) + start
    while start < stop:
        yield start
        start = start + step


steps: Function = _interpreted_range if triton.knobs.runtime.interpret else tl.range
inline: Callable[[Function], Function] = triton.jit
# One binary serves all lengths, so the one that was checked is the one that runs.
kernel: Callable[[Function], triton.JITFunction] = triton.jit(do_not_specialize=["queries", "keys", "reach"])


@inline
def place(program: tensor, length: tensor, TILE: tl.constexpr) -> tuple[tensor, tensor]:
    """A program's head, in 64 bits since all offsets grow from it, and its first position."""
    tiles = tl.cdiv(length, TILE)
    return (program // tiles).to(tl.int64), program % tiles * TILE


@inline
def _load(X: tensor, head: tensor, length: tensor, at: tensor, W: tl.constexpr) -> tensor:
    cells = X + head * length * W + (at[:, None] * W + tl.arange(0, W)[None, :])
    return tl.load(cells, at[:, None] < length, 0.0)


@inline
def _store(X: tensor, head: tensor, length: tensor, at: tensor, tile: tensor, W: tl.constexpr) -> None:
    cells = X + head * length * W + (at[:, None] * W + tl.arange(0, W)[None, :])
    tl.store(cells, tile.to(X.dtype.element_ty), at[:, None] < length)


@inline
def _load_sums(SUMS: tensor, head: tensor, padded: tensor, rows: tensor) -> tuple[tensor, ...]:
    """The sums are padded to whole tiles, so that these loads are aligned and need no mask."""
    at = SUMS + head * 4 * padded + rows
    return tl.load(at), tl.load(at + padded), tl.load(at + 2 * padded), tl.load(at + 3 * padded)


@inline
def _weights(
    logits: tensor, lse: tensor, BIAS: tensor, head: tensor, columns: tensor, keys: tensor, gain: tensor,
    last: tensor, own: tensor, CAUSAL: tl.constexpr,
) -> tensor:  # fmt: skip
    """P, in either orientation. If `CAUSAL`, a query sees a key whose `own` position is up to its `last`."""
    exponent = logits * (gain * LOG2E) - lse
    if BIAS is not None:
        exponent += tl.load(BIAS + head * keys + columns, columns < keys, 0.0) * LOG2E
    sees = columns < keys
    if CAUSAL:
        sees = sees & (own <= last)
    return tl.where(sees, tl.exp2(exponent), 0.0)


@kernel
def tangent(
    Q: tensor, K: tensor, V: tensor, G: tensor, TQ: tensor, TK: tensor, TV: tensor,
    BIAS: tensor, GAINS: tensor, SUMS: tensor, OUTPUT: tensor, LSE: tensor, BY_G: tensor,
    scale: tensor, queries: tensor, keys: tensor, reach: tensor, padded: tensor,
    W: tl.constexpr, CAUSAL: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, LIFT: tl.constexpr,
) -> None:  # fmt: skip
    """P is multiplied by `2**LIFT` in all three kernels, and so are the results of the other two."""
    head, first = place(tl.program_id(0), queries, TILE)
    rows, gain = first + tl.arange(0, TILE), scale if BIAS is None else tl.load(GAINS + head)
    q, tq = _load(Q, head, queries, rows, W), _load(TQ, head, queries, rows, W)
    lse = tl.load(LSE + head * queries + rows, rows < queries, float("inf")) * LOG2E
    if LIFT:
        lse -= LIFT
    by_g, of_t, last = tl.zeros([TILE, W], tl.float32), tl.zeros([TILE], tl.float32), rows[:, None] + reach
    for start in steps(0, tl.minimum(keys, first + TILE + reach) if CAUSAL else keys, STEP):
        columns = start + tl.arange(0, STEP)
        k, tk = _load(K, head, keys, columns, W), _load(TK, head, keys, columns, W)
        v, tv = _load(V, head, keys, columns, W), _load(TV, head, keys, columns, W)
        own = columns[None, :]
        p = _weights(tl.dot(q, k.T), lse[:, None], BIAS, head, own, keys, gain, last, own, CAUSAL)
        pt = p * (tl.dot(q, tk.T, tl.dot(tq, k.T)) * scale)
        of_t += tl.sum(pt, 1)
        by_g = tl.dot(pt.to(v.dtype), v, tl.dot(p.to(v.dtype), tv, by_g))
    if LIFT:
        by_g, of_t = by_g / 2**LIFT, of_t / 2**LIFT
    o, g = _load(OUTPUT, head, queries, rows, W), _load(G, head, queries, rows, W)
    o, g = o.to(tl.float32), g.to(tl.float32)
    by_g -= of_t[:, None] * o
    _store(BY_G, head, queries, rows, by_g, W)
    at = SUMS + head * 4 * padded + rows
    tl.store(at, lse)
    tl.store(at + padded, of_t)
    tl.store(at + 2 * padded, tl.sum(g * o, 1))
    tl.store(at + 3 * padded, tl.sum(g * by_g, 1))


@kernel
def by_keys(
    Q: tensor, K: tensor, V: tensor, G: tensor, TQ: tensor, TK: tensor, TV: tensor,
    BIAS: tensor, GAINS: tensor, SUMS: tensor, BY_K: tensor, BY_V: tensor,
    scale: tensor, queries: tensor, keys: tensor, reach: tensor, padded: tensor,
    W: tl.constexpr, CAUSAL: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """The tiles are transposed here, with a row for each key."""
    head, first = place(tl.program_id(0), keys, TILE)
    columns, gain = first + tl.arange(0, TILE), scale if BIAS is None else tl.load(GAINS + head)
    k, tk = _load(K, head, keys, columns, W), _load(TK, head, keys, columns, W)
    v, tv = _load(V, head, keys, columns, W), _load(TV, head, keys, columns, W)
    by_k, by_v = tl.zeros([TILE, W], tl.float32), tl.zeros([TILE, W], tl.float32)
    key, own = columns[:, None], columns[:, None] - reach
    for start in steps(tl.maximum(first - reach, 0) // STEP * STEP if CAUSAL else 0, queries, STEP):
        rows = tl.multiple_of(start, STEP) + tl.arange(0, STEP)
        q, tq = _load(Q, head, queries, rows, W), _load(TQ, head, queries, rows, W)
        g = _load(G, head, queries, rows, W)
        lse, of_t, of_a, of_s = _load_sums(SUMS, head, padded, rows)
        p = _weights(tl.dot(k, q.T), lse[None, :], BIAS, head, key, keys, gain, rows[None, :], own, CAUSAL)
        t = tl.dot(tk, q.T, tl.dot(k, tq.T)) * scale - of_t[None, :]
        by_v = tl.dot((p * t).to(g.dtype), g, by_v)
        a = tl.dot(v, g.T) - of_a[None, :]
        s = tl.dot(tv, g.T, t * a - of_s[None, :])
        by_k = tl.dot((p * s).to(g.dtype), q, tl.dot((p * a).to(g.dtype), tq, by_k))
    _store(BY_K, head, keys, columns, by_k * scale, W)
    _store(BY_V, head, keys, columns, by_v, W)


@kernel
def by_queries(
    Q: tensor, K: tensor, V: tensor, G: tensor, TQ: tensor, TK: tensor, TV: tensor,
    BIAS: tensor, GAINS: tensor, SUMS: tensor, BY_Q: tensor,
    scale: tensor, queries: tensor, keys: tensor, reach: tensor, padded: tensor,
    W: tl.constexpr, CAUSAL: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    head, first = place(tl.program_id(0), queries, TILE)
    rows, gain = first + tl.arange(0, TILE), scale if BIAS is None else tl.load(GAINS + head)
    q, tq = _load(Q, head, queries, rows, W), _load(TQ, head, queries, rows, W)
    g = _load(G, head, queries, rows, W)
    lse, of_t, of_a, of_s = _load_sums(SUMS, head, padded, rows)
    by_q, last = tl.zeros([TILE, W], tl.float32), rows[:, None] + reach
    for start in steps(0, tl.minimum(keys, first + TILE + reach) if CAUSAL else keys, STEP):
        columns = start + tl.arange(0, STEP)
        k, tk = _load(K, head, keys, columns, W), _load(TK, head, keys, columns, W)
        v, tv = _load(V, head, keys, columns, W), _load(TV, head, keys, columns, W)
        own = columns[None, :]
        p = _weights(tl.dot(q, k.T), lse[:, None], BIAS, head, own, keys, gain, last, own, CAUSAL)
        t = tl.dot(q, tk.T, tl.dot(tq, k.T)) * scale - of_t[:, None]
        a = tl.dot(g, v.T) - of_a[:, None]
        s = tl.dot(g, tv.T, t * a - of_s[:, None])
        by_q = tl.dot((p * s).to(k.dtype), k, tl.dot((p * a).to(k.dtype), tk, by_q))
    _store(BY_Q, head, queries, rows, by_q * scale, W)
