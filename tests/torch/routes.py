"""Every way to the parameters' gradient of R1, and the hand-written one."""

import pytest
import torch

import purepen


def by_backward(**options):
    def gradients(critic, x):
        value = purepen.penalty(critic, None, x, kind="r1", **options).mean()
        return torch.autograd.grad(value, list(critic.parameters()), materialize_grads=True)

    return gradients


def by_name(critic, x):
    params = {name: tensor.detach().clone() for name, tensor in critic.named_parameters()}
    return tuple(purepen.value_and_grad(critic, params, x, kind="r1")[1].values())


def in_torch_func(critic, x):
    params = {name: tensor.detach() for name, tensor in critic.named_parameters()}
    return tuple(torch.func.grad(lambda p: purepen.penalty(critic, p, x, kind="r1"))(params).values())


def per_sample(critic, x):
    return tuple(rows.mean(0) for rows in purepen.per_sample_grads(critic, None, x, kind="r1").values())


ROUTES = {
    "default": by_backward(),
    "vmap": by_backward(method="vmap"),
    "chunks": by_backward(chunk_size=2),
    "each sample": by_backward(reduction="none"),
    "oracle": by_backward(backend="jax"),
    "a dict": by_name,
    "torch.func": in_torch_func,
    "per sample": per_sample,
}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def by_hand(critic, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    value = gradient.square().flatten(1).sum(1).mean()
    return torch.autograd.grad(value, list(critic.parameters()), materialize_grads=True)


def data():
    return torch.randn(6, 4, dtype=torch.float64)
