"""Critics with several inputs or outputs, and data in unusual shapes."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.torch.critics.harness import Case, Feature, Net, op_case
from tests.torch.critics.kernels import PADDING, TOKENS
from tests.torch.critics.state import IMAGES, convolutional

LABELS = torch.tensor([2, 0, 2])
EVERYWHERE = "yes yes yes yes yes"


def projection(**options):
    def run(net, x, labels):
        hidden = net.first(x).tanh()
        return net.last(hidden) + (hidden * net.embed(labels)).sum(1, keepdim=True)

    return Net(run, first=nn.Linear(4, 4), last=nn.Linear(4, 1), embed=nn.Embedding(3, 4, **options))


def masked_mean(hidden, padding):
    return hidden.masked_fill(padding[..., None], 0).sum(1) / (~padding).sum(1, keepdim=True)


def patches(finish):
    def run(net, x):
        features = net.first(x).tanh()
        return finish(net.last(features), features)

    return lambda: Net(run, first=nn.Conv2d(2, 3, 3, padding=1), last=nn.Conv2d(3, 1, 2))


def squeezed():
    return Net(lambda net, x: net.body(x).squeeze(), body=convolutional())


FEATURES = [
    Feature(
        "Integer labels, embeddings, padding masks",
        EVERYWHERE,
        [
            Case("projection", projection, args=(LABELS,)),
            Case("padding index", lambda: projection(padding_idx=0), args=(LABELS,)),
            op_case("padding mask", masked_mean, shape=TOKENS, args=(PADDING,)),
        ],
    ),
    Feature(
        "Patch scores, multi-scale scores, `(scores, features)`",
        EVERYWHERE,
        [
            Case("patches", patches(lambda scores, _: scores), shape=IMAGES),
            Case("scales", patches(lambda s, _: (s, F.avg_pool2d(s**2, 2))), shape=IMAGES, score=list),
            Case("features", patches(lambda *both: both), shape=IMAGES, score=lambda out: out[0]),
        ],
    ),
    Feature(
        "A batch of one, scores after `squeeze()`",
        EVERYWHERE,
        [Case("one", squeezed, shape=(1, *IMAGES[1:])), Case("three", squeezed, shape=IMAGES)],
    ),
    Feature(
        "Channels-last and non-contiguous data",
        EVERYWHERE,
        [
            Case(
                "channels last",
                lambda: convolutional().to(memory_format=torch.channels_last),
                convolutional,
                IMAGES,
                arrange=lambda x: x.contiguous(memory_format=torch.channels_last),
            ),
            Case("strided", convolutional, shape=(3, 2, 8, 4), arrange=lambda x: x[:, :, ::2].mT),
            Case("expanded", convolutional, shape=(3, 1, 4, 4), arrange=lambda x: x.expand(IMAGES)),
        ],
    ),
]
