"""Ops in disguise, as kernels with one derivative."""

import jax
import numpy as np
import torch


def opaque(op):
    """A torch op as a custom Function whose backward is `once_differentiable`."""

    class Opaque(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=torch.get_default_device().type)
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return op(*inputs)

        @staticmethod
        @torch.autograd.function.once_differentiable
        @torch.amp.custom_bwd(device_type=torch.get_default_device().type)
        def backward(ctx, g):
            inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
            with torch.enable_grad():
                return torch.autograd.grad(op(*inputs), inputs, g)

    return lambda *inputs: Opaque.apply(*inputs)


def on_the_host(function, derivative):
    """An elementwise NumPy function, of which JAX can differentiate neither it nor its backward."""

    def called(fn, x):
        return jax.pure_callback(lambda x: fn(np.asarray(x)).astype(x.dtype), x, x, vmap_method="expand_dims")

    kernel = jax.custom_vjp(lambda x: called(function, x))
    kernel.defvjp(lambda x: (kernel(x), x), lambda x, g: (g * called(derivative, x),))
    return kernel
