"""CPU kernels for CUDA's own ops, so that a test meets their real nodes. They save what the real ones do."""

import contextlib
import functools

import torch
from torch.nn import functional as F

from purepen._torch.arrays import widen

aten = torch.ops.aten


def logits_of(q, k, bias, reach, scale):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + (0 if bias is None else bias)
    hidden = torch.ones(logits.shape[-2:], dtype=torch.bool, device=q.device).triu(1 + (reach or 0))
    return logits if reach is None else logits.masked_fill(hidden, -torch.inf)


def attend(q, k, v, bias=None, reach=None, scale=None):
    """Query `i` sees the keys up to `i + reach`. One that sees none gives zero."""
    logits = logits_of(q, k, bias, reach, scale)
    sees = (logits > -torch.inf).any(-1, keepdim=True)
    return torch.where(sees, logits, 0).softmax(-1) * sees @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)


def pulled(g, q, k, v, bias, reach, scale):
    """The gradients of `q`, `k`, `v` and the bias, with no graph."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch.enable_grad(),
    ):
        leaves = [t.detach().requires_grad_() for t in (q, k, v, q.new_zeros(()) if bias is None else bias)]
        return torch.autograd.grad(attend(*leaves, reach, scale), leaves, g.detach())


def sums_of(q, k, bias, *options, unseeing=-torch.inf):
    """In float32 at least. The kernels differ in what they give a row that sees no key."""
    return logits_of(widen(q), widen(k), bias, *options).logsumexp(-1).nan_to_num(neginf=unseeing)


def padded_sums_of(q, *others):
    return F.pad(sums_of(q, *others, unseeing=0.0), (0, -q.shape[2] % 32), value=torch.inf)


def seed():
    return torch.zeros((), dtype=torch.long)


def flash(q, k, v, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    options = None, k.shape[2] - q.shape[2] if is_causal else None, scale
    return (
        attend(q, k, v, *options),
        sums_of(q, k, *options, unseeing=torch.inf),
        None,
        None,
        q.shape[2],
        k.shape[2],
        seed(),
        seed(),
        None,
    )


def flash_backward(g, q, k, v, o, sums, cum_q, cum_k, rows, keys, dropout_p, is_causal, *_, scale=None):
    return pulled(g, q, k, v, None, keys - rows if is_causal else None, scale)[:3]


def efficient(q, k, v, bias, needs_sums, dropout_p=0.0, is_causal=False, *, scale=None):
    options = bias, 0 if is_causal else None, scale
    return attend(q, k, v, *options), padded_sums_of(q, k, *options), seed(), seed()


def efficient_backward(g, q, k, v, bias, o, sums, seed, offset, p, wanted, is_causal=False, *, scale=None):
    *found, by_bias = pulled(g, q, k, v, bias, 0 if is_causal else None, scale)
    return *found, by_bias if wanted[3] else None


def tokens_first(
    q, k, v, bias, cum_q, cum_k, rows, keys, dropout_p, variant, needs_sums=False, *, scale=None
):
    reach = [None, 0, k.shape[1] - q.shape[1]][variant]
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    output = attend(q, k, v, bias, reach, scale).transpose(1, 2).contiguous()
    return output, padded_sums_of(q, k, bias, reach, scale), seed(), seed(), q.shape[2], k.shape[2]


def tokens_first_backward(g, q, k, v, bias, o, *others, scale=None):
    reach = [None, 0, k.shape[1] - q.shape[1]][others[-2]]
    found = pulled(*(t.transpose(1, 2) for t in (g, q, k, v)), bias, reach, scale)
    return *(t.transpose(1, 2) for t in found[:3]), None


def cudnn(q, k, v, bias, needs_sums, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    options = bias, 0 if is_causal else None, scale
    sums = sums_of(q, k, *options)[..., None]
    return attend(q, k, v, *options), sums, None, None, q.shape[2], k.shape[2], seed(), seed(), None


def cudnn_backward(plans, g, q, k, v, o, sums, seed, offset, bias, *others, scale=None):
    """It raises where the real one, whose plan is cached without the cotangent's strides, is wrong."""
    strides = (g if g.stride(-1) == 1 else o).stride()
    assert plans.setdefault(tuple((t.shape, t.stride()) for t in (q, k, v)), strides) == strides, (
        "a stale plan"
    )
    return pulled(g, q, k, v, bias, 0 if others[-1] else None, scale)[:3]


def batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    found = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *found, torch.empty(0, dtype=torch.uint8)


def batch_norm_backward(x, g, weight, running_mean, running_var, mean, r, eps, reserve):
    return aten.native_batch_norm_backward(g, x, weight, None, None, mean, r, True, eps, [True] * 3)


def rms_norm(x, shape, weight, eps):
    r = (x.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + (eps or 0)).rsqrt()
    return x * r * (1 if weight is None else weight), r


def rms_norm_backward(g, x, shape, r, weight, wanted):
    u, z = g * (1 if weight is None else weight), x * r
    by_x = r * (u - z * (u * z).mean(tuple(range(-len(shape), 0)), keepdim=True))
    return by_x, (g * z).sum_to_size(shape) if wanted[1] else None


@contextlib.contextmanager
def on_the_cpu():
    kernels = {
        "_scaled_dot_product_flash_attention": (flash, flash_backward),
        "_scaled_dot_product_efficient_attention": (efficient, efficient_backward),
        "_efficient_attention_forward": (tokens_first, tokens_first_backward),
        "_scaled_dot_product_cudnn_attention": (cudnn, functools.partial(cudnn_backward, {})),
        "cudnn_batch_norm": (batch_norm, batch_norm_backward),
    }
    if hasattr(aten, "_fused_rms_norm_backward"):
        kernels["_fused_rms_norm"] = rms_norm, rms_norm_backward
    with torch.library._scoped_library("aten", "IMPL") as library, torch.device("cpu"):
        for name, (forward, backward) in kernels.items():
            library.impl(name, forward, "CPU")
            library.impl(f"{name.removesuffix('_forward')}_backward", backward, "CPU")
        yield
