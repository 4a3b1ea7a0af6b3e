"""Complex weights, sparse matrices, gradient hooks and custom ops."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import purepen
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Case, around, result, textbook_norms


def r1_gradients(critic, x, parameters):
    return result(textbook_norms(critic, x).square().mean(), parameters)[1:]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("route", ["torch", "vmap", "oracle", "jax"])
def test_complex_weights(route):
    w, x = (
        torch.randn(3, 2, dtype=torch.complex128, requires_grad=True),
        torch.randn(4, 3, dtype=torch.float64),
    )

    def critic(w, x):
        return (abs((x * (1 + 2j)) @ w) ** 3).sum(1)

    (expected,) = r1_gradients(lambda x: critic(w, x), x, [w])
    options = {"kind": "r1", **{"vmap": {"method": "vmap"}, "oracle": {"backend": "jax"}}.get(route, {})}
    if route == "jax":  # whose gradient is by convention the conjugate of torch's
        w, expected = jnp.asarray(w.numpy(force=True)), expected.conj()
    whole = purepen.value_and_grad(critic, w, x, **options)
    each = purepen.per_sample_grads(critic, w, x, kind="r1", backend=options.get("backend", "auto"))
    for found in (whole[1], each.mean(0)):
        np.testing.assert_allclose(found.tolist(), expected.tolist(), rtol=1e-10)
    if route != "jax":
        assert_same(torch.func.grad(lambda w: purepen.penalty(critic, w, x, **options))(w), expected)
        assert purepen.crosscheck(critic, w, x, kind="r1", method=options.get("method", "batch")).ok


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_sparse_matrix_is_refused_by_vmap_and_looped_over_by_per_sample_grads():
    matrix = torch.randn(4, 4, dtype=torch.float64).triu().to_sparse()
    case = Case("sparse", lambda: around(lambda hidden: torch.sparse.mm(matrix, hidden.T).T))
    critic, x = case.critic(), case.data()[0]
    with pytest.raises(ValueError, match='method="batch"'):
        purepen.penalty(critic, None, x, kind="r1", method="vmap")
    found = [rows.mean(0) for rows in purepen.per_sample_grads(critic, None, x, kind="r1").values()]
    assert_same(found, r1_gradients(critic, x, critic.parameters()))


HOOKS = {
    "on a tensor": lambda hidden: hidden.register_hook(lambda g: g.clamp(-0.05, 0.05)),
    "on a node": lambda hidden: hidden.grad_fn.register_prehook(lambda g: (g[0].clamp(-0.05, 0.05),)),
}


@pytest.mark.parametrize("hook", HOOKS)
def test_a_gradient_hook_sees_the_loss_s_own_backward_pass(hook):
    w, v = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(8, 4), (1, 8)])
    real, fake = torch.randn(2, 16, 4, dtype=torch.float64)

    def critic(params, x):
        HOOKS[hook](hidden := F.linear(x, params[0]))
        return F.linear(hidden.relu(), params[1])

    total, _ = purepen.critic_loss(critic, (w, v), real, fake, loss="logistic", kind="r1", weight=0.0)
    by_hand = F.softplus(-critic((w, v), real)).mean() + F.softplus(critic((w, v), fake)).mean()
    assert_same(torch.autograd.grad(total, (w, v)), torch.autograd.grad(by_hand, (w, v)))


@pytest.mark.parametrize("kind", ["r1", "approx-r1", None])
def test_vmap_refuses_a_backward_hook_however_often_it_differentiates(kind):
    critic = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 1))
    critic[1].register_full_backward_hook(lambda module, results, given: (-results[0],))
    with pytest.raises(purepen.UnsupportedCritic, match='method="batch"'):
        purepen.critic_loss(critic, None, *torch.randn(2, 5, 4), kind=kind, method="vmap")


def test_a_custom_op_whose_backward_has_no_derivative_is_named():
    @torch.library.custom_op("purepen_tests::wave", mutates_args=())
    def wave(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    @torch.library.custom_op("purepen_tests::wave_backward", mutates_args=())
    def wave_backward(g: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return g * x.cos()

    wave.register_autograd(
        lambda ctx, g: wave_backward(g, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    with pytest.raises(ValueError, match=r"wave_backward.*no second derivative.*approx-r1"):
        purepen.penalty(around(wave), None, torch.randn(3, 4), kind="r1")
