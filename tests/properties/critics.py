"""Strategies for whole critics: stacks of layers with residuals, branches, shared weights and checkpoints."""

import math

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn

from tests.properties.layers import LAYERS, mixer, names_of, pick
from tests.properties.modules import Checkpointed, Critic, Fork, Twice

PLAIN = names_of("linear", "pooling", "norm", "attention", "piecewise", "smooth", "in place")
"""The layers that keep samples apart, draw nothing and have no state to update."""
STATEFUL = names_of("stateful")


def sample_shapes(ranks):
    """The shape of one sample, for data of one of these ranks."""
    sizes = {2: [], 3: [(6, 1, 3, 9)], 4: [(5, 1, 3, 6), (4, 2, 7)], 5: [(3, 2), (4, 1), (3, 4)]}
    return st.sampled_from(ranks).flatmap(
        lambda rank: st.tuples(*map(st.sampled_from, [(3, 1, 2, 4), *sizes[rank]]))
    )


def stack(draw, shape, palette, depth, *, nested=False):
    """Layers from `palette`, one after another. A nested stack keeps its input's shape."""
    layers = []
    for _ in range(depth):
        structure = None if nested else pick(draw, *[None] * 5, "+", "+=", "*", "cat", "twice")
        if structure is None:
            layers.append(_layer(draw, shape, palette, keeps_shape=nested))
        else:
            layers.append(_block(draw, shape, palette, structure))
        shape = shape_after(layers[-1], shape)
        if (reentrant := pick(draw, None, False, None, True, None)) is not None:
            first = pick(draw, len(layers) - 1, 0)
            layers[first:] = [Checkpointed(nn.Sequential(*layers[first:]), reentrant)]
    return nn.Sequential(*layers)


def _layer(draw, shape, palette, *, keeps_shape):
    """The family is drawn first, or the many activations would crowd out the rest."""
    fitting = [LAYERS[name] for name in palette if LAYERS[name].fits(shape)]
    fitting = [entry for entry in fitting if entry.keeps_shape or not keeps_shape]
    family = pick(draw, *dict.fromkeys(entry.family for entry in fitting))
    return pick(draw, *(entry for entry in fitting if entry.family == family)).build(draw, shape)


def _block(draw, shape, palette, structure):
    body = stack(draw, shape, palette, pick(draw, 1, 2), nested=True).append(mixer(draw, shape))
    if structure == "twice":
        return Twice(body)
    return Fork(body, stack(draw, shape, palette, pick(draw, 0, 1), nested=True), structure)


def shape_after(module, shape):
    with torch.no_grad():
        return tuple(module(torch.zeros(shape)).shape)


def bodies_around(draw, shape, palette, each):
    """One generated body, or if `each` names layers, a body for each of them that fits."""
    if not each:
        return [stack(draw, shape, palette, pick(draw, 3, 2, 4, 5, 1))]
    return [
        nn.Sequential(mixer(draw, shape), LAYERS[name].build(draw, shape))
        for name in each
        if LAYERS[name].fits(shape)
    ]


def critic_of(bodies, shape, head, pack, seed):
    features = sum(math.prod(shape_after(body, shape)[1:]) for body in bodies)
    critic = Critic(bodies, features, head, pack).double()
    reweight(critic, seed)
    return critic


def reweight(critic, seed):
    """Give it numbers of order one, all exact in float32."""
    rng = np.random.default_rng([seed, 0])
    for name, tensor in critic.state_dict().items():
        if not tensor.is_floating_point():
            continue
        values = rng.standard_normal(tensor.shape)
        if name.endswith("running_var"):
            values = np.exp(values / 2)
        elif name.endswith("bias"):
            values = values / 2
        elif tensor.ndim > 1:
            values = values / math.sqrt(tensor[0].numel())
        tensor.copy_(torch.from_numpy(values.astype(np.float32)))
