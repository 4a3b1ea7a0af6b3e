"""Piecewise-linear critics that move their numbers about at random, along any axis.

Every axis has one size, so that no shape shows whether samples have been mixed.
"""

import torch
from hypothesis import strategies as st
from torch.nn import functional as F

SIZE, RANK = 4, 3
AXES = st.integers(-RANK, RANK - 1)


def _line(w, axis):
    """A parameter that lies along one axis."""
    return w[0].view(-1, *[1] * (RANK - 1 - axis % RANK))


def _order(h):
    return torch.tensor([1, 1, 3, 0], device=h.device)


def _padded(h, w, a, b):
    amounts = [0, 0] * (RANK - 1 - a % RANK) + [1, -1]
    return h + F.pad(h, amounts)


def _written(h, w, a, b):
    h = h.clone()
    h.narrow(a, 1, 2).mul_(w[0, 0]).add_(h.narrow(b, 0, 2).sum(b, keepdim=True).narrow(a, 0, 1)).relu_()
    return h


def _folded(h, w, a, b):
    rows = h.movedim(a, 0).reshape(-1, 1, SIZE)
    return F.conv1d(rows, w[None, :1, :3], w[1, :1], padding=1).view(h.shape).movedim(0, b)


MOVES = {
    "bias": lambda h, w, a, b: h + _line(w, a),
    "gain": lambda h, w, a, b: (h * _line(w, a)).add_(_line(w, b)),
    "relu": lambda h, w, a, b: F.leaky_relu(h, 0.3),
    "linear": lambda h, w, a, b: F.linear(h.transpose(a, -1), w, w[0]).transpose(b, -1),
    "from the left": lambda h, w, a, b: w @ h.transpose(a, 1),
    "addmm": lambda h, w, a, b: torch.addmm(w[0], h.transpose(a, b).reshape(-1, SIZE), w).view(h.shape),
    "folded": _folded,
    "permute": lambda h, w, a, b: h.movedim(a, b),
    "flip": lambda h, w, a, b: h + h.flip(a),
    "roll": lambda h, w, a, b: h + h.roll(1, a),
    "flat roll": lambda h, w, a, b: h + h.roll(1),
    "cumsum": lambda h, w, a, b: h.cumsum(a) / 2,
    "mean": lambda h, w, a, b: h + h.mean(a).unsqueeze(b),
    "broadcast": lambda h, w, a, b: h + h.select(a, 1),
    "expand": lambda h, w, a, b: h.sum(a).expand(h.shape) / 2 - h,
    "max": lambda h, w, a, b: h + h.max(a, keepdim=True).values - h.amax(b, keepdim=True) / 3,
    "split": lambda h, w, a, b: torch.cat(h.split(2, a)[::-1], a),
    "stack": lambda h, w, a, b: torch.stack(h.unbind(a), b),
    "select": lambda h, w, a, b: h + h.index_select(a, _order(h)),
    "gather": lambda h, w, a, b: h + h.gather(a, _order(h).view(-1, 1).expand(h.shape)),
    "repeat": lambda h, w, a, b: h.repeat(2, 1, 1).view(SIZE, 2, SIZE, SIZE).mean(1) + h,
    "where": lambda h, w, a, b: torch.where(h > h.mean(), h, h.transpose(a, b) * _line(w, a)),
    "detached": lambda h, w, a, b: h + h.detach().flip(a) * _line(w, b),
    "pad": _padded,
    "written": _written,
}
MOVED = st.lists(st.tuples(st.sampled_from(list(MOVES)), AXES, AXES), min_size=1, max_size=4)


def critic_of(moves):
    """Its parameters are one matrix for each move, and one more."""

    def critic(weights, x):
        h = x @ weights[-1]
        for (name, a, b), w in zip(moves, weights, strict=False):
            h = MOVES[name](h, w, a, b)
        return (F.leaky_relu(h, 0.2) * weights[-1]).mean((1, 2))

    return critic
