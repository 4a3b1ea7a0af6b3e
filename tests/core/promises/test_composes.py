"""Promise 3: transforms work around the call, and what cannot be right raises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.test_util import check_grads
from torch.autograd import forward_ad
from torch.testing import assert_close

import purepen
from tests.core.promises.models import conv_critic, expected, gradients, images, jax_critic, jax_problem

ROUTES = pytest.mark.parametrize(
    "options", [{}, {"method": "vmap"}, {"chunk_size": 2}, {"backend": "jax"}], ids=str
)


def detached(module):
    return {name: parameter.detach() for name, parameter in module.named_parameters()}


@ROUTES
def test_torch_func_grad(options):
    critic, (real, fake) = conv_critic(), images()
    found = torch.func.grad(lambda p: purepen.penalty(critic, p, real, fake, key=1, **options))(
        detached(critic)
    )
    assert_close(tuple(found.values()), expected(critic, real, fake, key=1)[1])


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_torch_func_grad_of_critic_loss_by_the_parameters_and_the_data(backend):
    critic, (real, fake) = conv_critic(), images()
    options = {"kind": "r1", "loss": "logistic", "detach": False}

    def total(params, real):
        return purepen.critic_loss(critic, params, real, fake, backend=backend, **options)[0]

    by_params, by_real = torch.func.grad(total, (0, 1))(detached(critic), real)
    value = purepen.critic_loss(critic, None, real.requires_grad_(), fake, **options)[0]
    assert_close((*by_params.values(), by_real), torch.autograd.grad(value, [*critic.parameters(), real]))


@ROUTES
def test_vmap_over_an_ensemble(options):
    members, (real, fake) = [conv_critic() for _ in range(3)], images()
    stacked, _ = torch.func.stack_module_state(members)
    values, grads = zip(*(expected(member, real, fake, key=1) for member in members), strict=True)
    wanted = torch.stack(values), tuple(map(torch.stack, zip(*grads, strict=True)))

    found = torch.vmap(lambda p: purepen.penalty(members[0], p, real, fake, key=1, **options))(stacked)
    assert_close(
        (found, torch.autograd.grad(found.sum(), list(stacked.values()), materialize_grads=True)), wanted
    )
    value, by_name = torch.vmap(
        lambda p: purepen.value_and_grad(members[0], p, real, fake, key=1, **options)
    )(stacked)
    assert_close((value, tuple(by_name.values())), wanted)


def test_vmap_over_keys():
    critic, (real, fake) = conv_critic(), images()
    found = torch.vmap(lambda key: purepen.penalty(critic, None, real, fake, key=key))(torch.arange(3))
    assert_close(found, torch.stack([purepen.penalty(critic, None, real, fake, key=key) for key in range(3)]))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_and_a_second_gradient_are_right_in_torch_func():
    critic, (real, fake) = conv_critic(), images()
    params = detached(critic)
    tangent = {name: torch.randn_like(tensor) for name, tensor in params.items()}

    def penalty(params):
        return purepen.penalty(critic, params, real, fake, key=1)

    def slope(params):
        return sum((g * tangent[name]).sum() for name, g in torch.func.grad(penalty)(params).items())

    assert_close(torch.func.jvp(penalty, (params,), (tangent,))[1], slope(params))
    with forward_ad.dual_level():
        dual = penalty({name: forward_ad.make_dual(params[name], tangent[name]) for name in params})
        assert_close(forward_ad.unpack_dual(dual).tangent, slope(params))
    ahead, behind = ({name: params[name] + step * tangent[name] for name in params} for step in (1e-6, -1e-6))
    curvature = sum((g * tangent[name]).sum() for name, g in torch.func.grad(slope)(params).items())
    assert_close(curvature, (slope(ahead) - slope(behind)) / 2e-6, rtol=1e-6, atol=0)


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"backend": "jax"}], ids=str)
def test_differentiating_a_stored_gradient_raises(options):
    critic, (real, fake) = conv_critic(), images()
    value = purepen.penalty(critic, None, real, fake, **options).mean() + critic(real).square().mean()
    first = torch.autograd.grad(value, list(critic.parameters()), create_graph=True)
    with pytest.raises(RuntimeError, match="cannot be differentiated again"):
        gradients(sum(g.square().sum() for g in first), critic)


def test_a_second_gradient_through_the_oracle_raises():
    x = torch.randn(3, 2)
    first = torch.func.grad(
        lambda w: purepen.penalty(lambda w, x: (x * w).sin().sum(1), w, x, kind="r1", backend="jax")
    )
    with pytest.raises(RuntimeError, match="cannot be differentiated again"):
        torch.func.grad(first)(torch.tensor(2.0))


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 2}, {"compile": True}], ids=str)
def test_jax_transforms(options, x64):
    params, real, fake = jax.tree.map(lambda array: array.astype(jnp.float64), jax_problem())

    def penalty(params, key):
        return purepen.penalty(jax_critic, params, real, fake, key=key, **options)

    plain = [purepen.value_and_grad(jax_critic, params, real, fake, key=key) for key in range(3)]
    wanted = jax.tree.map(lambda *rows: np.stack(rows), *plain)
    step, keys = jax.value_and_grad(penalty), jnp.arange(3)
    for found in (
        jax.tree.map(lambda *rows: np.stack(rows), *(jax.jit(step)(params, key) for key in range(3))),
        jax.vmap(step, (None, 0))(params, keys),
        jax.lax.scan(lambda params, key: (params, step(params, key)), params, keys)[1],
    ):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-10), found, wanted)
    # Outside jit, each of its many calls would compile the loop over the chunks again.
    wrap = jax.jit if "chunk_size" in options else lambda fn: fn
    check_grads(wrap(lambda params: penalty(params, 0)), (params,), order=2)


@pytest.mark.parametrize("key", [None, torch.Generator()], ids=["no key", "a generator"])
def test_a_draw_that_jit_would_freeze_raises(key):
    params, real, fake = jax_problem()

    def penalty(kind):
        return purepen.penalty(jax_critic, params, real, fake, kind=kind, key=key)

    assert penalty("wgan-gp") != penalty("wgan-gp")
    np.testing.assert_allclose(jax.jit(lambda: penalty("r1"))(), penalty("r1"), rtol=1e-5)
    with pytest.raises(ValueError, match="frozen"):
        jax.jit(lambda: penalty("wgan-gp"))()
    with pytest.raises(ValueError, match="frozen"):
        jax.lax.scan(lambda carry, _: (carry, penalty("dragan")), 0, length=2)


@pytest.mark.parametrize("method", ["batch", "vmap"])
def test_batch_norm_on_a_lone_transposed_sample(method):
    """torch's own kernel gets this layout's gradient wrong."""
    first, last = torch.nn.Linear(3, 3).double(), torch.nn.Linear(4, 4).double()
    norm, x = torch.nn.BatchNorm2d(3).double().eval(), torch.randn(3, 3, 5, 4, dtype=torch.float64)

    def critic(_, x):
        return last(norm(first(x.flatten(2).mT).tanh().mT.reshape(x.shape))).sin()

    alone, together = (
        purepen.penalty(critic, None, x, kind="r1", **options)
        for options in ({"chunk_size": 1, "method": method}, {})
    )
    assert_close((alone, gradients(alone, first)), (together, gradients(together, first)))
