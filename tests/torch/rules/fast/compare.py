"""Compare a function under the rules with the same function in plain torch, to second order."""

import contextlib

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from purepen._torch.compat.private import in_transform, without_dispatch
from purepen._torch.rules.table import rules_for

FOR_MERGING = {
    F.linear,
    torch.matmul,
    torch.Tensor.matmul,
    torch.Tensor.__matmul__,
    torch.mm,
    torch.Tensor.mm,
    torch.addmm,
    torch.Tensor.addmm,
}


class Ruled(TorchFunctionMode):
    """Applies the rules whether they pay or not, and notes the functions whose rule accepted a call."""

    def __init__(self, merging):
        super().__init__()
        self.merging, self.accepted = merging, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        rule = rules_for(3 if in_transform() else 2).get(func)
        if func in FOR_MERGING and not self.merging:
            rule = rules_for(1).get(func)
        result = rule.replacement(*args, **(kwargs or {})) if rule else NotImplemented
        if result is NotImplemented and func is F.multi_head_attention_forward:
            with self:
                return without_dispatch(func)(*args, **kwargs)
        if result is NotImplemented:
            return func(*args, **(kwargs or {}))
        self.accepted.add(func)
        return result


@contextlib.contextmanager
def under_rules(*, merging=False):
    with Ruled(merging) as mode:
        yield mode.accepted


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def derivatives(fn, x, *weights, context, per_sample=False):
    """The output, a gradient by `x`, and that gradient's norm's gradient by `x` and the weights."""
    x, *weights = inputs = [tensor.clone().requires_grad_() for tensor in (x, *weights)]

    def score(x):
        with context():
            output = fn(x * 1, *weights)
        slopes = torch.arange(output.numel(), dtype=x.dtype).view(output.shape).cos()
        return (output * slopes).sin().sum(), output

    if per_sample:
        gradient, output = torch.vmap(torch.func.grad(lambda one: score(one[None]), has_aux=True))(x)
    else:
        total, output = score(x)
        (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    return [output, gradient, *torch.autograd.grad(gradient.square().sum(), inputs, materialize_grads=True)]


def assert_same_to_second_order(fn, x, *weights, methods=("batch", "vmap"), merging=False):
    """Returns the functions whose rule was used, of which there must be some."""
    used = set()

    @contextlib.contextmanager
    def ruled():
        with under_rules(merging=merging) as accepted:
            yield
        used.update(accepted)

    for method in methods:
        if method == "vmap":
            rows = [derivatives(fn, row, *weights, context=_plain) for row in x.split(1)]
            columns = list(zip(*rows, strict=True))
            expected = [torch.stack(columns[0]), *map(torch.cat, columns[1:3]), *map(sum, columns[3:])]
        else:
            expected = derivatives(fn, x, *weights, context=_plain)
        actual = derivatives(fn, x, *weights, context=ruled, per_sample=method == "vmap")
        for ours, theirs in zip(actual, expected, strict=True):
            scale = max(theirs.detach().abs().max().item(), 1)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-11 * scale)
    assert used
    return used


def assert_no_zeros_sent_back(fn, x):
    """The second backward pass of a piecewise-linear function must not reach its input."""
    x = x.clone().requires_grad_()
    with under_rules():
        output = fn(x * 1)
    weight = torch.ones_like(output, requires_grad=True)
    (gradient,) = torch.autograd.grad(output, x, weight, create_graph=True)
    assert torch.autograd.grad(gradient.square().sum(), [x, weight], allow_unused=True)[0] is None


def _plain():
    return sdpa_kernel(SDPBackend.MATH)
