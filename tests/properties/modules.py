"""The modules that generated critics are made of, beside torch's own. Each prints as it is built."""

import math
import operator

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from purepen._torch.compat import patches


class Call(nn.Module):
    """The functional spelling of a layer: `fn(x, *args, **kwargs)`."""

    def __init__(self, fn, *args, **kwargs):
        super().__init__()
        self.fn, self.args, self.kwargs = fn, args, kwargs

    def forward(self, x):
        return self.fn(x, *self.args, **self.kwargs)

    def extra_repr(self):
        return f"{self.fn.__qualname__}, {self.args}, {self.kwargs}"


class Warp(nn.Module):
    """Samples at fixed points, some of them outside the image."""

    def __init__(self, mode, padding):
        super().__init__()
        self.mode, self.padding = mode, padding

    def forward(self, x):
        return self.sample(x)

    def as_matrix(self, x):
        """The same map, which every torch can differentiate twice."""
        pixels = torch.eye(x[0, 0].numel(), dtype=x.dtype, device=x.device).view(1, -1, *x.shape[2:])
        return (x.flatten(2) @ self.sample(pixels)[0].flatten(1)).view(x.shape)

    def sample(self, x):
        shape = (*x.shape[2:], x.ndim - 2)
        grid = 1.2 * torch.arange(1, 1 + math.prod(shape), dtype=x.dtype, device=x.device).sin().view(shape)
        return F.grid_sample(x, grid.expand(len(x), *shape), self.mode, self.padding, align_corners=False)

    def extra_repr(self):
        return f"{self.mode}, {self.padding}"


class Fork(nn.Module):
    """Two branches on one input. With an empty second branch and a sum, it is a residual block."""

    def __init__(self, left, right, join):
        super().__init__()
        self.left, self.right, self.join = left, right, join

    def forward(self, x):
        return JOINS[self.join](self.left(x), self.right(x))

    def extra_repr(self):
        return self.join


JOINS = {"+": operator.add, "+=": operator.iadd, "*": operator.mul, "cat": lambda a, b: torch.cat([a, b], 1)}


class Twice(nn.Module):
    """One set of weights, used twice."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(self.body(x))


class Checkpointed(nn.Module):
    """Outside purepen it only calls its body, since the textbook cannot take a checkpoint."""

    def __init__(self, body, reentrant):
        super().__init__()
        self.body, self.reentrant = body, reentrant

    def forward(self, x):
        if not patches.listener():
            return self.body(x)
        return checkpoint(self.body, x, use_reentrant=self.reentrant)

    def extra_repr(self):
        return f"reentrant={self.reentrant}"


class Attention(nn.Module):
    """Two heads over a sample's positions. The mask's first row hides every position."""

    def __init__(self, channels, masking, scale, dropout=0.0):
        super().__init__()
        self.project, self.out = nn.Linear(channels, 12), nn.Linear(4, channels)
        self.masking, self.scale, self.dropout = masking, scale, dropout

    def forward(self, x):
        tokens = x.flatten(2).mT
        query, key, value = self.project(tokens).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        mask = None
        if self.masking == "mask":
            mask = torch.ones((tokens.shape[1],) * 2, dtype=torch.bool, device=x.device).tril(-1)
        mixed = F.scaled_dot_product_attention(
            query, key, value, mask, self.dropout, is_causal=self.masking == "causal", scale=self.scale
        )
        return x + self.out(mixed.transpose(1, 2).flatten(2)).mT.reshape(x.shape)

    def extra_repr(self):
        return f"masking={self.masking}, scale={self.scale}, dropout={self.dropout}"


class Encoder(nn.TransformerEncoderLayer):
    """A transformer block over a sample's positions."""

    def __init__(self, channels, norm_first):
        super().__init__(4, 2, 5, 0.0, "gelu", batch_first=True, norm_first=norm_first)
        self.embed, self.out = nn.Linear(channels, 4), nn.Linear(4, channels)

    def forward(self, x):
        return self.out(super().forward(self.embed(x.flatten(2).mT))).mT.reshape(x.shape)


class Critic(nn.Module):
    """Bodies side by side on one input, and a head that scores all their features.

    The data is an array, or a dict of an `image` and two numbers on the `side`. `labels` add a projection
    term, and `gain` multiplies each sample's features.
    """

    def __init__(self, bodies, features, head, pack):
        super().__init__()
        self.bodies, self.head, self.pack = nn.ModuleList(bodies), head, pack
        self.hidden, self.side = nn.Linear(features, 3), nn.Linear(2, 3)
        self.embedding = nn.Embedding(3, 3)
        self.out = nn.Linear(3 * pack if head == "pack" else 3, 2 if head == "patches" else 1)

    def forward(self, x, labels=None, *, gain=None):
        image = x["image"] if isinstance(x, dict) else x
        hidden = self.hidden(torch.cat([body(image).flatten(1) for body in self.bodies], 1))
        if isinstance(x, dict):
            hidden = hidden * self.side(x["side"])
        if labels is not None:
            hidden = hidden * self.embedding(labels)
        if gain is not None:
            hidden = hidden * gain[:, None]
        scores = self.out(hidden.reshape(-1, self.out.in_features))
        return shaped(self.head, scores, hidden)

    def extra_repr(self):
        return f"head={self.head}, pack={self.pack}"


def shaped(head, scores, hidden):
    """What a critic with this head returns."""
    if head == "vector":
        return scores[:, 0]
    return (scores, hidden) if head in ("scales", "features") else scores


HEADS = ("column", "vector", "patches", "scales", "features", "pack")
SCORES = {"scales": list, "features": operator.itemgetter(0)}


class Hardswish(nn.Module):
    """Spelled out, since torch's CUDA kernel multiplies by a float32 sixth even in float64."""

    def forward(self, x):
        return x * (x + 3).clamp(0, 6) / 6
