"""`Blocks.second` as three Triton kernels, in its notation. Importing this needs Triton.

Each sweeps tiles of the matrix, which it makes anew from five products and never stores:

    row_sums    along each row: softmax's peak and total, and the three sums that `[...]` subtracts
    by_rows     along each row: the results by q and g
    by_keys     along each column: the results by k and v

No two programs write one place, so the results are deterministic. Operands are contiguous, and shaped
(heads, length, WIDTH). Query `i` sees key `j` if `j <= i + reach`. `bias` is added to each key's logits.
"""

from collections.abc import Callable, Iterator

import triton
import triton.language as tl
from triton.language import tensor

from purepen._core.options import Function

SUMS = tl.constexpr(5)
"""How many numbers `row_sums` gives for each row."""
_FLOAT16_PEAK = tl.constexpr(2.0**14)


def _interpreted_range(start: tensor, stop: tensor, step: int) -> Iterator[tensor]:
    """The interpreter's own fails on NumPy 2.4. A `while` loop would not be pipelined on a GPU."""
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
def _load(operand: tensor, head: tensor, length: tensor, positions: tensor, WIDTH: tl.constexpr) -> tensor:
    cells = positions[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(operand + head * length * WIDTH + cells, positions[:, None] < length, 0.0)


@inline
def _store(
    result: tensor, head: tensor, length: tensor, positions: tensor, tile: tensor, WIDTH: tl.constexpr
) -> None:
    cells = positions[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(
        result + head * length * WIDTH + cells, tile.to(result.dtype.element_ty), positions[:, None] < length
    )


@inline
def _load_sums(sums: tensor, head: tensor, queries: tensor, rows: tensor) -> tuple[tensor, ...]:
    first, inside = sums + head * SUMS * queries + rows, rows < queries
    return (
        tl.load(first, inside, 0.0),
        tl.load(first + queries, inside, 0.0),
        tl.load(first + 2 * queries, inside, 0.0),
        tl.load(first + 3 * queries, inside, 0.0),
        tl.load(first + 4 * queries, inside, 0.0),
    )


@inline
def _products(
    x: tensor, tx: tensor, y: tensor, ty: tensor, scale: tensor, PRECISION: tl.constexpr
) -> tuple[tensor, tensor]:
    """The logits, and T before it is centred."""
    t = tl.dot(tx, tl.trans(y), input_precision=PRECISION)
    t = tl.dot(x, tl.trans(ty), t, input_precision=PRECISION)
    return tl.dot(x, tl.trans(y), input_precision=PRECISION) * scale, t * scale


@inline
def _add(
    total: tensor, unit: tensor, matrix: tensor, operand: tensor, PRECISION: tl.constexpr
) -> tuple[tensor, tensor]:
    """`total + matrix @ operand`, where each row of the total is in its own `unit`.

    Weights fall with the length, and would leave float16's range. There the unit follows the largest entry.
    """
    if operand.dtype == tl.float16:
        grown = tl.maximum(unit, tl.max(tl.abs(matrix), 1) / _FLOAT16_PEAK)
        total, matrix, unit = total * (unit / grown)[:, None], matrix * (1 / grown)[:, None], grown
    return tl.dot(matrix.to(operand.dtype), operand, total, input_precision=PRECISION), unit


@inline
def _zeros(like: tensor, TILE: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tensor, tensor]:
    """A total for `_add`, and its unit."""
    return tl.zeros([TILE, WIDTH], tl.float32), tl.full(
        [TILE], 2.0**-100 if like.dtype == tl.float16 else 1.0, tl.float32
    )


@kernel
def row_sums(
    Q: tensor, K: tensor, V: tensor, G: tensor, TQ: tensor, TK: tensor, TV: tensor,
    bias: tensor, sums: tensor,
    scale: tensor, queries: tensor, keys: tensor, reach: tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head, first = place(tl.program_id(0), queries, TILE)
    rows = first + tl.arange(0, TILE)
    q, tq = _load(Q, head, queries, rows, WIDTH), _load(TQ, head, queries, rows, WIDTH)
    g = _load(G, head, queries, rows, WIDTH)
    peak, total = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    of_a, of_t, of_s = total, total, total
    for start in steps(0, tl.minimum(keys, first + TILE + reach), STEP):
        columns = start + tl.arange(0, STEP)
        k, tk = _load(K, head, keys, columns, WIDTH), _load(TK, head, keys, columns, WIDTH)
        v, tv = _load(V, head, keys, columns, WIDTH), _load(TV, head, keys, columns, WIDTH)
        logits, t = _products(q, tq, k, tk, scale, PRECISION)
        logits += tl.load(bias + head * keys + columns, columns < keys, -float("inf"))[None, :]
        logits = tl.where(columns[None, :] <= rows[:, None] + reach, logits, -float("inf"))
        a = tl.dot(g, tl.trans(v), input_precision=PRECISION)
        s = tl.dot(g, tl.trans(tv), input_precision=PRECISION) + t * a

        higher = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(higher == -float("inf"), 0.0, higher)
        p, kept, peak = tl.exp(logits - shift[:, None]), tl.exp(peak - shift), higher
        total, of_a = total * kept + tl.sum(p, 1), of_a * kept + tl.sum(p * a, 1)
        of_t, of_s = of_t * kept + tl.sum(p * t, 1), of_s * kept + tl.sum(p * s, 1)

    # A row that sees no key gets weights of zero. The peak and the total stay apart, for a bias near -3e38.
    share = 1 / tl.where(total == 0, float("inf"), total)
    of_a, of_t = of_a * share, of_t * share
    out, inside = sums + head * SUMS * queries + rows, rows < queries
    tl.store(out, tl.where(total == 0, 0.0, peak), inside)
    tl.store(out + queries, share, inside)
    tl.store(out + 2 * queries, of_a, inside)
    tl.store(out + 3 * queries, of_t, inside)
    tl.store(out + 4 * queries, of_s * share - of_a * of_t, inside)


@kernel
def by_rows(
    Q: tensor, K: tensor, V: tensor, G: tensor, TQ: tensor, TK: tensor, TV: tensor,
    bias: tensor, sums: tensor, BY_Q: tensor, BY_G: tensor,
    scale: tensor, queries: tensor, keys: tensor, reach: tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head, first = place(tl.program_id(0), queries, TILE)
    rows = first + tl.arange(0, TILE)
    q, tq = _load(Q, head, queries, rows, WIDTH), _load(TQ, head, queries, rows, WIDTH)
    g = _load(G, head, queries, rows, WIDTH)
    peak, share, of_a, of_t, of_s = _load_sums(sums, head, queries, rows)
    by_q, q_unit = _zeros(q, TILE, WIDTH)
    by_g, g_unit = _zeros(q, TILE, WIDTH)
    for start in steps(0, tl.minimum(keys, first + TILE + reach), STEP):
        columns = start + tl.arange(0, STEP)
        k, tk = _load(K, head, keys, columns, WIDTH), _load(TK, head, keys, columns, WIDTH)
        v, tv = _load(V, head, keys, columns, WIDTH), _load(TV, head, keys, columns, WIDTH)
        logits, t = _products(q, tq, k, tk, scale, PRECISION)
        logits += tl.load(bias + head * keys + columns, columns < keys, -float("inf"))[None, :]
        logits = tl.where(columns[None, :] <= rows[:, None] + reach, logits, -float("inf"))
        p, t = tl.exp(logits - peak[:, None]) * share[:, None], t - of_t[:, None]
        by_g, g_unit = _add(by_g, g_unit, p * t, v, PRECISION)
        by_g, g_unit = _add(by_g, g_unit, p, tv, PRECISION)

        a = tl.dot(g, tl.trans(v), input_precision=PRECISION) - of_a[:, None]
        s = tl.dot(g, tl.trans(tv), input_precision=PRECISION) + t * a - of_s[:, None]
        by_q, q_unit = _add(by_q, q_unit, p * s, k, PRECISION)
        by_q, q_unit = _add(by_q, q_unit, p * a, tk, PRECISION)
    _store(BY_Q, head, queries, rows, by_q * (q_unit * scale)[:, None], WIDTH)
    _store(BY_G, head, queries, rows, by_g * g_unit[:, None], WIDTH)


@kernel
def by_keys(
    Q: tensor, K: tensor, V: tensor, G: tensor, TQ: tensor, TK: tensor, TV: tensor,
    bias: tensor, sums: tensor, BY_K: tensor, BY_V: tensor,
    scale: tensor, queries: tensor, keys: tensor, reach: tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Its tiles are transposed, with a row for each key."""
    head, first = place(tl.program_id(0), keys, TILE)
    columns = first + tl.arange(0, TILE)
    k, tk = _load(K, head, keys, columns, WIDTH), _load(TK, head, keys, columns, WIDTH)
    v, tv = _load(V, head, keys, columns, WIDTH), _load(TV, head, keys, columns, WIDTH)
    own_bias = tl.load(bias + head * keys + columns, columns < keys, -float("inf"))
    by_k, k_unit = _zeros(k, TILE, WIDTH)
    by_v, v_unit = _zeros(k, TILE, WIDTH)
    for start in steps(tl.maximum(first - reach, 0) // STEP * STEP, queries, STEP):
        rows = start + tl.arange(0, STEP)
        q, tq = _load(Q, head, queries, rows, WIDTH), _load(TQ, head, queries, rows, WIDTH)
        g = _load(G, head, queries, rows, WIDTH)
        peak, share, of_a, of_t, of_s = _load_sums(sums, head, queries, rows)
        logits, t = _products(k, tk, q, tq, scale, PRECISION)
        sees = (columns[:, None] <= rows[None, :] + reach) & (rows[None, :] < queries)
        logits = tl.where(sees, logits + own_bias[:, None], -float("inf"))
        p, t = tl.exp(logits - peak[None, :]) * share[None, :], t - of_t[None, :]
        by_v, v_unit = _add(by_v, v_unit, p * t, g, PRECISION)

        a = tl.dot(v, tl.trans(g), input_precision=PRECISION) - of_a[None, :]
        s = tl.dot(tv, tl.trans(g), input_precision=PRECISION) + t * a - of_s[None, :]
        by_k, k_unit = _add(by_k, k_unit, p * s, q, PRECISION)
        by_k, k_unit = _add(by_k, k_unit, p * a, tq, PRECISION)
    _store(BY_K, head, keys, columns, by_k * (k_unit * scale)[:, None], WIDTH)
    _store(BY_V, head, keys, columns, by_v * v_unit[:, None], WIDTH)
