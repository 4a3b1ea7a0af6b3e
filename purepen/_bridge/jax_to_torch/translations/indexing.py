"""Reading and writing at computed positions. Both go through each element's position in the flat operand."""

import functools
from collections.abc import Callable, Sequence

import torch
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers
from torch import Tensor

from purepen._bridge.jax_to_torch.translations.table import Ints, Out, along, translates
from purepen._jax.jaxprs import Equation


def _window(x: Tensor, starts: Sequence[Tensor], sizes: Ints) -> tuple[slice, ...]:
    """JAX moves a window that would stick out."""
    triples = zip(starts, x.shape, sizes, strict=True)
    firsts = [min(max(int(start), 0), whole - size) for start, whole, size in triples]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


@translates("dynamic_slice", takes_integers=True)
def dynamic_slice(out: Out, x: Tensor, *starts: Tensor, slice_sizes: Ints) -> Tensor:
    return x[_window(x, starts, slice_sizes)]


@translates("dynamic_update_slice", takes_integers=True)
def dynamic_update_slice(out: Out, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    result = x.clone()
    result[_window(x, starts, update.shape)] = update
    return result


def _positions(
    out: Out, x: Tensor, indices: Tensor, numbers: GatherDimensionNumbers | ScatterDimensionNumbers
) -> tuple[Tensor, Tensor]:
    """The place in the flat `x` of each element of `out.shape`, and whether its window lies inside `x`."""
    window_axes, collapsed, indexed, batched, batched_in_indices = numbers
    other_axes = [axis for axis in range(len(out.shape)) if axis not in window_axes]
    shape = [size if axis in other_axes else 1 for axis, size in enumerate(out.shape)]
    starts = indices.long().reshape(*shape, len(indexed)).unbind(-1)
    spanned = [axis for axis in range(x.ndim) if axis not in (*collapsed, *batched)]
    windows = dict(zip(spanned, window_axes, strict=True))
    steps = windows | {axis: other_axes[own] for axis, own in zip(batched, batched_in_indices, strict=True)}

    flat, inside = indices.new_zeros((), dtype=torch.long), indices.new_ones((), dtype=torch.bool)
    for axis, size in enumerate(x.shape):
        flat = flat * size + (along(out, steps[axis]) if axis in steps else 0)
        if axis in indexed:
            start = starts[indexed.index(axis)]
            moved = start.clamp(0, size - (out.shape[windows[axis]] if axis in windows else 1))
            flat, inside = flat + moved, inside & (moved == start)
    return flat.expand(out.shape), inside


@translates("gather", takes_integers=True)
def gather(
    out: Out,
    x: Tensor,
    indices: Tensor,
    *,
    dimension_numbers: GatherDimensionNumbers,
    mode: GatherScatterMode,
    fill_value: float,
    **_: object,
) -> Tensor:
    flat, inside = _positions(out, x, indices, dimension_numbers)
    found = x.flatten().index_select(0, flat.flatten()).view(out.shape)
    return found.masked_fill(~inside, fill_value) if mode == GatherScatterMode.FILL_OR_DROP else found


def _scatter(
    write: Callable[[Tensor, Tensor, Tensor], Tensor],
    out: Out,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    dimension_numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode,
    **_: object,
) -> Tensor:
    """An update that is to be dropped goes to a spare element at the end."""
    flat, inside = _positions(out._replace(shape=tuple(updates.shape)), x, indices, dimension_numbers)
    if mode != GatherScatterMode.CLIP:
        flat = torch.where(inside, flat, x.numel())
    written = write(torch.cat([x.flatten(), x.new_zeros(1)]), flat.flatten(), updates.flatten())
    return written[:-1].view(x.shape)


def _set(x: Tensor, flat: Tensor, updates: Tensor) -> Tensor:
    """The last of several updates to one place wins, and only that one has a gradient."""
    numbers = torch.arange(len(x) + len(updates), device=x.device)
    return torch.cat([x, updates])[numbers[: len(x)].scatter_reduce(0, flat, numbers[len(x) :], "amax")]


def _only_sets(equation: Equation) -> bool:
    """`x.at[i].apply(f)` is the same primitive, and holds `f`."""
    update = equation.params["update_jaxpr"]
    return update is None or update.outvars == update.invars[1:]


translates("scatter", covers=_only_sets)(functools.partial(_scatter, _set))

_WRITES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "scatter-add": lambda x, flat, updates: x.index_add(0, flat, updates),
    "scatter-sub": lambda x, flat, updates: x.index_add(0, flat, -updates),
    "scatter-mul": lambda x, flat, updates: x.scatter_reduce(0, flat, updates, "prod"),
    "scatter-max": lambda x, flat, updates: x.scatter_reduce(0, flat, updates, "amax"),
    "scatter-min": lambda x, flat, updates: x.scatter_reduce(0, flat, updates, "amin"),
}
for _name, _write in _WRITES.items():
    translates(_name)(functools.partial(_scatter, _write))
