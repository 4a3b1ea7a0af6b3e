"""Critics with state, randomness or side effects."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.torch.critics.harness import USE_BATCH, Case, Feature, Net, around, op_case, quietly

IMAGES = (3, 2, 4, 4)


def convolutional(wrap=lambda layer: layer, between=None):
    with quietly():
        first, last = wrap(nn.Conv2d(2, 3, 3, padding=1)), wrap(nn.Linear(48, 1))
    return nn.Sequential(first, between or nn.Identity(), nn.LeakyReLU(0.2, True), nn.Flatten(), last)


def reparametrised(name, wrap):
    return Case(name, lambda: convolutional(wrap), shape=IMAGES)


def minibatch_deviation(hidden):
    deviation = (hidden.var(0, correction=0) + 1e-8).sqrt().mean()
    return torch.cat([hidden, deviation.expand(len(hidden), 1)], 1)


def augmented(net, x):
    """Random brightness, contrast, translation and cutout, drawn for each sample."""
    rows = len(x)
    x = x + torch.rand(rows, 1, 1, 1, dtype=x.dtype) - 0.5
    mean = x.mean((1, 2, 3), keepdim=True)
    x = (x - mean) * (torch.rand(rows, 1, 1, 1, dtype=x.dtype) + 0.5) + mean
    columns = torch.arange(4) + torch.randint(3, (rows, 1, 1, 1))
    x = F.pad(x, (1, 1)).gather(3, columns.expand_as(x))
    return net.body(x * (torch.arange(4) != torch.randint(4, (rows, 1, 1, 1))))


def hooked():
    critic = around(nn.Linear(4, 4))
    critic.op.register_forward_pre_hook(lambda module, args: (2 * args[0],))
    critic.op.register_forward_hook(lambda module, args, output: output.sin())
    critic.first.register_forward_hook(lambda module, args, output: setattr(module, "features", output))
    return critic


def backward_hooked():
    critic = around(nn.Linear(4, 4))
    critic.op.register_full_backward_hook(lambda module, grad_input, grad_output: None)
    return critic


def counting(net, x):
    net.calls += 1
    net.seen.add_(1)
    net.average = 0.5 * net.average + 1
    return net.body(x * net.seen.clone() * net.average)


def counter():
    return Net(
        counting,
        body=around(torch.sin),
        calls=0,
        seen=nn.Buffer(torch.ones(())),
        average=nn.Buffer(torch.ones(())),
    )


def clipping(net, x):
    for parameter in net.parameters():
        parameter.data.clamp_(-0.3, 0.3)
    return net.body(x)


def clipping_without_grad(net, x):
    with torch.no_grad():
        net.body.first.weight.mul_(0.5)
    return net.body(x)


def power_iteration(net, x):
    """Spectral norm as it was written before torch had one."""
    weight = net.body.first.weight
    net.v.data = F.normalize(weight.data.T @ net.u.data, dim=0)
    net.u.data = F.normalize(weight.data @ net.v.data, dim=0)
    return net.body(x / (net.u @ weight @ net.v))


def hand_made_spectral_norm():
    u, v = (nn.Parameter(torch.randn(4), requires_grad=False) for _ in range(2))
    return Net(power_iteration, body=around(torch.sin), u=u, v=v)


def rebinding(net, x):
    net.body.first.weight.data = net.body.first.weight.data * 0.5
    return net.body(x)


def writing(name, run, plain=None, **options):
    def build(run):
        return lambda: Net(run, body=around(torch.sin))

    return Case(name, build(run), plain and build(plain), **options)


FEATURES = [
    Feature(
        "Spectral norm, both kinds",
        "yes yes yes yes yes",
        [
            reparametrised("legacy", nn.utils.spectral_norm),
            reparametrised("parametrization", parametrizations.spectral_norm),
        ],
    ),
    Feature(
        "Weight norm, both kinds",
        "yes yes yes yes yes",
        [
            reparametrised("legacy", nn.utils.weight_norm),
            reparametrised("parametrization", parametrizations.weight_norm),
        ],
    ),
    Feature(
        "Dropout",
        "yes yes yes yes yes",
        [
            op_case("elements", lambda hidden: F.dropout(hidden, 0.5), shape=(5, 4), random=True),
            Case("channels", lambda: convolutional(between=nn.Dropout2d(0.4)), shape=IMAGES, random=True),
        ],
    ),
    Feature(
        "Minibatch standard deviation",
        "yes yes yes yes yes",
        [op_case("one group", minibatch_deviation, width=5, interacts=True)],
    ),
    Feature(
        "Differentiable augmentation",
        "yes yes yes yes yes",
        [Case("four operations", lambda: Net(augmented, body=convolutional()), shape=IMAGES, random=True)],
    ),
    Feature("Forward hooks", "yes yes yes yes yes", [Case("pre and post", hooked)]),
    Feature(
        "Backward hooks",
        "yes raises yes raises yes",
        [Case("full", backward_hooked, lambda: around(nn.Linear(4, 4)), culprit=USE_BATCH)],
    ),
    Feature("Writes to its buffers and attributes", "yes raises yes yes yes", [Case("counters", counter)]),
    Feature(
        "Writes to its input or arguments",
        "yes yes yes yes yes",
        [
            writing("input", lambda net, x: net.body(x.mul_(2)), lambda net, x: net.body(x * 2)),
            writing(
                "argument",
                lambda net, x, scale: net.body(x * scale.add_(1)),
                lambda net, x, scale: net.body(x * (scale + 1)),
                args=(torch.tensor([[1.0], [2.0], [3.0]]),),
            ),
        ],
    ),
    Feature(
        "Writes to its weights",
        "yes raises yes raises yes",
        [
            writing("data", clipping, culprit=USE_BATCH),
            writing("no_grad", clipping_without_grad, repeatable=False, culprit=USE_BATCH),
        ],
    ),
]

# Plain torch.func can crash the interpreter on an assignment to `.data`, so these have no row.
REBINDING = [
    writing("a weight", rebinding, culprit=USE_BATCH),
    Case("spectral norm", hand_made_spectral_norm, culprit=USE_BATCH),
]
