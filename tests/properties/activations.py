"""Every spelling of the activations, by name."""

import operator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tests.properties.modules import Call, Hardswish

PIECEWISE = {
    "LeakyReLU": partial(nn.LeakyReLU, 0.2),
    "ReLU": nn.ReLU,
    "torch.relu": partial(Call, torch.relu),
    "Tensor.relu": partial(Call, Tensor.relu),
    "leaky_relu, negative": partial(Call, F.leaky_relu, -0.3),
    "leaky_relu, flat": partial(Call, F.leaky_relu, 0.0),
    "Hardtanh": partial(nn.Hardtanh, -0.7, 1.3),
    "relu6": partial(Call, F.relu6),
    "Threshold": partial(nn.Threshold, -0.3, 0.4),
    "torch.threshold": partial(Call, torch.threshold, -0.3, -0.3),
    "abs": partial(Call, operator.abs),
    "torch.abs": partial(Call, torch.abs),
    "Tensor.abs": partial(Call, Tensor.abs),
    "Tensor.prelu": partial(Call, lambda x: x.prelu(x.new_full((1,), 0.3))),
    "clamp": partial(Call, torch.clamp, -0.9, 1.1),
}

SMOOTH = {
    "SiLU": nn.SiLU,
    "GELU": nn.GELU,
    "gelu, tanh": partial(Call, F.gelu, approximate="tanh"),
    "Tanh": nn.Tanh,
    "Sigmoid": nn.Sigmoid,
    "Softplus": nn.Softplus,
    "Mish": nn.Mish,
    "ELU": nn.ELU,
    "Hardswish": Hardswish,
    "sin": partial(Call, torch.sin),
    "Softmax": partial(nn.Softmax, 1),
    "torch.softmax": partial(Call, torch.softmax, -1),
    "Tensor.softmax": partial(Call, Tensor.softmax, dim=1),
}

IN_PLACE = {
    "LeakyReLU in place": partial(nn.LeakyReLU, 0.2, inplace=True),
    "ReLU in place": partial(nn.ReLU, inplace=True),
    "torch.relu_": partial(Call, torch.relu_),
    "Tensor.relu_": partial(Call, Tensor.relu_),
    "leaky_relu_": partial(Call, F.leaky_relu_, 0.1),
    "hardtanh_": partial(Call, F.hardtanh_, -0.7, 1.3),
    "ReLU6 in place": partial(nn.ReLU6, inplace=True),
    "threshold_": partial(Call, torch.threshold_, -0.3, 0.4),
    "torch.abs_": partial(Call, torch.abs_),
    "Tensor.abs_": partial(Call, Tensor.abs_),
    "SiLU in place": partial(nn.SiLU, inplace=True),
    "ELU in place": partial(nn.ELU, inplace=True),
}
