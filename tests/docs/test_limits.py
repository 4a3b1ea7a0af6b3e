"""Every cell of the table of option against feature, in docs/critics.md."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._cli.measure import peak_bytes
from tests.docs.test_docs import table
from tests.memory import peak_of
from tests.torch.critics.cases import FEATURES
from tests.torch.critics.harness import Net, around, float64_by_default, quietly, torchscript

pytestmark = pytest.mark.usefixtures("exact_kernels", "graphs")

COLUMNS = {
    '`method="vmap"`': {"method": "vmap"},
    "`chunk_size`": {"chunk_size": 2},
    "`per_sample_grads`": None,
    "`compile=True`": {"compile": True},
    '`backend="jax"`': {"backend": "jax"},
}


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


class Sine(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.sin())

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = inputs[0].cos()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.slope


class Reversal(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: -g)

    @staticmethod
    def forward(x):
        return x.clone()


class Tagged(torch.Tensor):
    pass


def packed(x, lengths, rnn):
    return rnn(pack_padded_sequence(x.view(-1, 2, 2), lengths.cpu(), batch_first=True))[1][0]


def clipping(x, layer):
    layer.weight.data.clamp_(-0.1, 0.1)
    return layer(x)


def thawing(x, layer):
    return layer.requires_grad_()(x)


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_full_backward_hook(lambda *_: None)
    return layer


def inner_gradient(x):
    return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


def with_layer(layer):
    return around(lambda x, layer: layer(x), layer=layer)


def attending(net, x):
    tokens = net.first(x)[:, None].expand(-1, 1024, -1)[:, None] * torch.linspace(0, 1, 1024)[:, None]
    return F.scaled_dot_product_attention(tokens, tokens, tokens).tanh().sum((1, 2, 3))


def checkpointed(net, x):
    x = net.first(x).repeat(1, 2000)
    for _ in range(16):
        x = checkpoint(lambda x: x.sin().cos().sin().cos().sin().cos().sin().cos(), x, use_reentrant=False)
    return x.sum(1)


def plain(**options):
    return lambda: (around(torch.sin), options)


ROWS = {
    "Samples that interact": lambda: around(lambda x: x * x.square().mean(0)),
    "Python branches on data": lambda: around(
        lambda x: torch.stack([row if row[0] > 0 else -row for row in x])
    ),
    "Packed sequences": lambda: (around(packed, rnn=nn.GRU(2, 4)), {"args": (torch.tensor([2, 2, 1, 1]),)}),
    "A draw from NumPy": lambda: around(lambda x: x + 0 * np.random.random()),
    "Writes to its weights": lambda: around(clipping, layer=nn.Linear(4, 4)),
    "Unfreezes a parameter": lambda: around(thawing, layer=nn.Linear(4, 4).requires_grad_(False)),
    "A gradient in `forward`": lambda: around(inner_gradient),
    "`autograd.Function` without `setup_context` (StyleGAN's fused ops)": lambda: around(Square.apply),
    "`autograd.Function` that saves an intermediate value": lambda: around(lambda x: Sine.apply(x)),
    "Gradient reversal, straight-through estimators": lambda: around(Reversal.apply),
    "Backward hooks": lambda: with_layer(hooked()),
    "TorchScript": lambda: with_layer(torchscript().script(nn.Linear(4, 4))),
    "Tensor subclasses": lambda: around(lambda x: x.as_subclass(Tagged).sin().as_subclass(torch.Tensor)),
    "Cholesky and other decompositions": lambda: around(
        lambda x: torch.linalg.cholesky(x[:, :, None] * x[:, None] + torch.eye(4)).sum(1)
    ),
    "Long attention": lambda: Net(attending, first=nn.Linear(4, 4)),
    "Checkpoints": lambda: Net(checkpointed, first=nn.Linear(4, 4)),
    "A shared array of the batch's length": lambda: (
        around(lambda x, shared: x @ shared),
        {"args": (torch.randn(4, 4),)},
    ),
    "`segments`": plain(segments=[1, 3]),
    "`max-gp`": plain(kind="max-gp"),
    "`dragan`": plain(kind="dragan"),
    "`approx-r1` on a critic that draws": lambda: (
        around(lambda x: x + 0 * torch.rand_like(x)),
        {"kind": "approx-r1"},
    ),
}
OF_MEMORY = ("Long attention", "Checkpoints")


def outcome(row, column):
    torch.manual_seed(0)
    with float64_by_default(), quietly():
        built, (real, fake) = ROWS[row](), torch.randn(2, 4, 4)
    critic, options = built if isinstance(built, tuple) else (built, {})
    options = {"kind": "r1", "key": 0} | options

    def call():
        return purepen.penalty(critic, None, real, fake, **options)

    def gradients():
        if COLUMNS[column] is None:
            each = purepen.per_sample_grads(critic, None, real, fake, **options)
            return {name: grads.mean(0) for name, grads in each.items()}
        return purepen.value_and_grad(critic, None, real, fake, **options, **COLUMNS[column])[1]

    flags = {parameter: parameter.requires_grad for parameter in critic.parameters()}
    values = [parameter.detach().clone() for parameter in flags]
    _, expected = purepen.value_and_grad(critic, None, real, fake, **options)
    for (parameter, flag), value in zip(flags.items(), values, strict=True):  # which the critic may change
        parameter.requires_grad_(flag).data.copy_(value)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            found = gradients()
        except (ValueError, TypeError):
            return "raises"
    if not all(torch.allclose(found[name], expected[name], rtol=1e-8, atol=1e-10) for name in expected):
        return "differs"
    if any("runs uncompiled" in str(warning.message) for warning in said):
        return "uncompiled"
    if row in OF_MEMORY and peak_bytes(gradients, real.device) > 2 * peak_of(call, critic):
        return "more memory"
    return "yes"


HEADER, *DOCUMENTED = table("critics.md", "feature")


def test_the_table_has_these_rows_and_columns():
    assert (HEADER[1:], [row for row, *_ in DOCUMENTED]) == (list(COLUMNS), list(ROWS))


@pytest.mark.parametrize("cells", DOCUMENTED, ids=lambda cells: cells[0])
def test_each_row_is_true(cells):
    if cells[0] == "A gradient in `forward`" and not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        cells = [*cells[:4], "uncompiled", *cells[5:]]
    assert [outcome(cells[0], column) for column in COLUMNS] == cells[1:]


def test_it_has_each_limit_of_the_other_critics():
    documented = {row: [cells[0], cells[-1]] for row, *cells in DOCUMENTED}
    for feature in FEATURES:
        _, _, default, *others = feature.cells.split()
        if default == "yes" and "raises" in others:
            assert documented[feature.name] == others
