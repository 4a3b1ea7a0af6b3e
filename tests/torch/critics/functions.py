"""Critics with a custom `autograd.Function`."""

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from tests.torch.critics.harness import USE_BATCH, Case, Feature, Net, around, op_case


class BiasAct(torch.autograd.Function):
    """A fused op in StyleGAN's manner: no `setup_context`, and a second function for its backward."""

    @staticmethod
    def forward(ctx, x, bias):
        y = F.leaky_relu(x + bias, 0.2)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        dx = BiasActGrad.apply(dy, *ctx.saved_tensors)
        return dx, dx.sum(0)


class BiasActGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, dy, y):
        ctx.save_for_backward(y)
        return torch.where(y > 0, dy, 0.2 * dy)

    @staticmethod
    def backward(ctx, ddx):
        return BiasActGrad.apply(ddx, *ctx.saved_tensors), None


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, dy):
        x, scale = ctx.saved_tensors
        return dy * scale, (dy * x).sum(0)


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, dy):
        return 3 * ctx.saved_tensors[0] ** 2 * dy


class OnceCube(Cube):
    @staticmethod
    @once_differentiable
    def backward(ctx, dy):
        return 3 * ctx.saved_tensors[0] ** 2 * dy


class DetachedCube(Cube):
    """Its backward leaves autograd, as a CUDA kernel's does, and says nothing of it."""

    @staticmethod
    def backward(ctx, dy):
        return (3 * ctx.saved_tensors[0] ** 2 * dy).detach()


def bias():
    return nn.Parameter(torch.randn(4))


def cubed(cube, place):
    """A residual critic, so that a path round `cube` keeps the gradient differentiable."""

    def run(net, x):
        def at(here, value):
            return value + cube(value) if here == place else value

        return at("last", net.last(at("middle", net.first(at("first", x)).tanh())))

    return Net(run, first=nn.Linear(4, 4), last=nn.Linear(4, 1))


def cube_case(function, place):
    return Case(
        f"{function.__name__} {place}",
        lambda: cubed(function.apply, place),
        lambda: cubed(lambda x: x**3, place),
        culprit=function.__name__,
    )


FEATURES = [
    Feature(
        "`autograd.Function` with `setup_context` and a `vmap` rule",
        "yes yes yes yes yes",
        [op_case("cube", Cube.apply, lambda hidden: hidden**3)],
    ),
    Feature(
        "`autograd.Function` without `setup_context` (StyleGAN's fused ops)",
        "yes raises yes raises yes",
        [
            Case(
                "bias and activation",
                lambda: around(lambda hidden, bias: BiasAct.apply(hidden, bias), bias=bias()),
                lambda: around(lambda hidden, bias: F.leaky_relu(hidden + bias, 0.2), bias=bias()),
                culprit=USE_BATCH,
            )
        ],
    ),
    Feature(
        "`once_differentiable`, before the last layer",
        "raises wrong raises raises yes",
        [cube_case(OnceCube, "first"), cube_case(OnceCube, "middle")],
    ),
    Feature(
        "`once_differentiable`, after the last layer",
        "wrong wrong raises raises yes",
        [cube_case(OnceCube, "last")],
    ),
    Feature(
        "A custom backward that leaves autograd",
        "wrong wrong raises raises yes",
        [cube_case(DetachedCube, place) for place in ("first", "middle", "last")],
    ),
]
