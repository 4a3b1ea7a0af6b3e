"""Flax Linen, Flax NNX and Equinox critics, each trained for a step by optax under `jit`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import purepen
from tests.jax import models as by_hand
from tests.jax.models import (
    ALPHA,
    FAKE,
    REAL,
    EquinoxCritic,
    LinenCritic,
    NnxCritic,
    arrays,
    assert_same_arrays,
)

pytestmark = pytest.mark.usefixtures("x64")

OPTIMISER = optax.sgd(0.1, momentum=0.9)
OPTIONS = pytest.mark.parametrize("options", [{}, {"method": "vmap", "chunk_size": 2}], ids=str)


@functools.cache
def linen(*, train):
    model = LinenCritic(train)
    state = jax.jit(model.init)(jax.random.key(0), REAL)
    params = state.pop("params")

    def critic_fn(params, x):
        rngs = {"dropout": jax.random.key(1)}
        return model.apply({"params": params, **state}, x, rngs=rngs, mutable=["batch_stats"])[0]

    return critic_fn, params, ()


def flax_nnx(*, train):
    return lambda model, x: model(x), NnxCritic(train=train), ()


def equinox(*, train):
    """Its dropout has a key for each sample, so the samples stay independent in training."""
    model = eqx.nn.inference_mode(EquinoxCritic(), not train)
    return lambda model, x, keys: jax.vmap(model)(x, keys), model, (jax.random.split(jax.random.key(1), 4),)


def gradient_and_step(loss, model):
    """The value, the gradient and the updated model, in each library's own idiom."""
    if isinstance(model, nnx.Module):

        @nnx.jit
        def step(model, optimiser):
            value, grads = nnx.value_and_grad(loss)(model)
            optimiser.update(model, grads)
            return value, grads

        model = nnx.clone(model)
        return step(model, nnx.Optimizer(model, OPTIMISER, wrt=nnx.Param)), nnx.state(model, nnx.Param)

    @eqx.filter_jit
    def step(model):
        value, grads = eqx.filter_value_and_grad(loss)(model)
        updates, _ = OPTIMISER.update(grads, OPTIMISER.init(eqx.filter(model, eqx.is_inexact_array)))
        return (value, grads), eqx.apply_updates(model, updates)

    return step(model)


def bound(critic_fn, model, args):
    return lambda x: critic_fn(nnx.clone(model) if isinstance(model, nnx.Module) else model, x, *args)


@functools.cache
def independent(library):
    """A critic whose samples do not interact, and its hand-written step."""
    critic_fn, model, args = library(train=library is equinox)

    def loss(model):
        return by_hand.wasserstein_gp(bound(critic_fn, model, args), REAL, FAKE, ALPHA)

    return critic_fn, model, args, gradient_and_step(loss, model)


LIBRARIES = pytest.mark.parametrize("library", [linen, flax_nnx, equinox])


@LIBRARIES
@OPTIONS
def test_a_step_on_critic_loss(library, options):
    critic_fn, model, args, expected = independent(library)

    def loss(model):
        return purepen.critic_loss(
            critic_fn, model, REAL, FAKE, weight=10, alpha=ALPHA, args=args, **options
        )[0]

    assert_same_arrays(gradient_and_step(loss, model), expected)


@LIBRARIES
def test_per_sample_grads_average_to_the_batch_s(library):
    critic_fn, model, args, ((_, expected), _) = independent(library)
    jit = nnx.jit if library is flax_nnx else eqx.filter_jit
    options = {"loss": "wasserstein", "weight": 10, "alpha": ALPHA, "args": args, "chunk_size": 2}
    grads = jit(lambda model: purepen.per_sample_grads(critic_fn, model, REAL, FAKE, **options))(model)
    floats = eqx.filter(grads, eqx.is_inexact_array)
    assert {len(leaf) for leaf in arrays(floats)} == {4}
    assert_same_arrays(jax.tree.map(lambda leaf: leaf.mean(0), floats), expected)


@pytest.mark.parametrize("library", [linen, flax_nnx])
def test_a_step_in_training_mode(library):
    critic_fn, model, _ = library(train=True)
    expected = gradient_and_step(lambda m: by_hand.wgan_gp(bound(critic_fn, m, ()), REAL, FAKE, ALPHA), model)
    with pytest.warns(UserWarning, match="batch norm"):
        actual = gradient_and_step(lambda m: purepen.penalty(critic_fn, m, REAL, FAKE, alpha=ALPHA), model)
    assert_same_arrays(actual, expected)


@pytest.mark.parametrize("library", [linen, flax_nnx])
def test_training_mode_batch_norm_is_refused_in_chunks(library):
    critic_fn, model, _ = library(train=True)
    for function, options in ((purepen.penalty, {"chunk_size": 2}), (purepen.per_sample_grads, {})):
        with pytest.raises(ValueError, match="interact"):
            eqx.filter_jit(functools.partial(function, critic_fn, kind="r1", **options))(
                model, jnp.asarray(REAL)
            )


def test_an_nnx_model_is_updated_and_its_state_comes_back_in_buffers():
    model, plain = NnxCritic(train=True), NnxCritic(train=True)
    expected = plain(REAL), plain(FAKE)

    @nnx.jit
    def run(model):
        return purepen.critic_loss(model, None, REAL, FAKE, kind="r1")[1]

    with pytest.warns(UserWarning, match="batch norm"):
        stats = run(model)
    assert_same_arrays(nnx.state(model), nnx.state(plain))
    assert_same_arrays((stats.real_scores, stats.fake_scores), expected)
    nnx.update(model := NnxCritic(train=True), stats.buffers)
    assert_same_arrays(nnx.state(model), nnx.state(plain))


def test_value_and_grad_of_an_nnx_model_suits_its_optimiser():
    model = NnxCritic(train=False)
    _, expected = gradient_and_step(lambda m: by_hand.wgan_gp(m, REAL, FAKE, ALPHA), model)

    @nnx.jit
    def step(model, optimiser):
        optimiser.update(model, purepen.value_and_grad(model, None, REAL, FAKE, alpha=ALPHA)[1])

    step(model, nnx.Optimizer(model, OPTIMISER, wrt=nnx.Param))
    assert_same_arrays(nnx.state(model, nnx.Param), expected)


def test_value_and_grad_of_an_equinox_model_suits_apply_updates():
    critic_fn, model, args = equinox(train=True)
    _, expected = gradient_and_step(
        lambda m: by_hand.wgan_gp(bound(critic_fn, m, args), REAL, FAKE, ALPHA), model
    )

    @eqx.filter_jit
    def step(model):
        _, grads = purepen.value_and_grad(critic_fn, model, REAL, FAKE, alpha=ALPHA, args=args)
        grads = eqx.filter(grads, eqx.is_inexact_array)
        return eqx.apply_updates(model, OPTIMISER.update(grads, OPTIMISER.init(grads))[0])

    assert_same_arrays(step(model), expected)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_half_precision_norm_beyond_float16_s_range(dtype):
    weight, x = jnp.full(3 * 64 * 64, 4, dtype), jnp.ones((2, 3, 64, 64), dtype) / 1024
    r1 = functools.partial(purepen.value_and_grad, lambda w, x: x.reshape(2, -1) @ w, kind="r1")
    value, grad = jax.jit(r1)(weight, x)
    assert (value.dtype, value.item()) == (jnp.float32, 196_608)
    assert (grad == 8).all()


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
def test_an_nnx_model_advances_once_however_the_call_is_made():
    plain, eager, compiled, inside = (NnxCritic(train=True) for _ in range(4))
    plain(REAL), plain(FAKE)

    def step(model, **options):
        return purepen.critic_loss(model, None, REAL, FAKE, kind="r1", **options)[0]

    step(eager), step(compiled, compile=True, extra=lambda real, fake: real.mean())
    nnx.jit(nnx.grad(step))(inside)
    assert_same_arrays([nnx.state(model) for model in (eager, compiled, inside)], [nnx.state(plain)] * 3)
    with pytest.raises(ValueError, match="0-d array"):
        step(eager, extra=lambda real, fake: real)
    assert_same_arrays(nnx.state(eager), nnx.state(plain))
    with pytest.raises(ValueError, match=r"one nnx\.Module"):
        purepen.critic_loss(lambda p, x: p["D"](x), {"D": plain}, REAL, FAKE, kind="r1")


def test_an_nnx_model_that_nothing_changes_may_be_closed_over_by_jit():
    model = NnxCritic(train=False)
    total = jax.jit(lambda real: purepen.critic_loss(model, None, real, FAKE, kind="r1")[0])(REAL)
    assert_same_arrays(total, purepen.critic_loss(model, None, REAL, FAKE, kind="r1")[0])


class Noting(nnx.Module):
    def __init__(self):
        self.layer = nnx.SpectralNorm(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))

    def __call__(self, x):
        self.size = nnx.Intermediate(jnp.array(x.size))
        return jnp.tanh(self.layer(x))


def test_a_new_variable_and_an_overwritten_param_arrive_too():
    (model, plain), x = (Noting(), Noting()), jnp.ones((4, 2), jnp.float32)
    purepen.critic_loss(model, None, x, x[:3], kind="r1")
    plain(x), plain(x[:3])
    assert model.size[...] == 6
    assert_same_arrays(nnx.state(model), nnx.state(plain))


def test_per_sample_grads_with_a_loss_advances_an_nnx_model():
    (model, plain), x = (Noting(), Noting()), jnp.ones((4, 2), jnp.float32)
    purepen.per_sample_grads(model, None, x, -x, loss="hinge", kind="r1")
    plain(x), plain(-x)
    assert_same_arrays(nnx.state(model), nnx.state(plain))


@pytest.mark.parametrize("inference", [False, True])
def test_equinoxs_batch_norm_earns_the_warning_in_training_mode(inference, recwarn):
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch", inference=inference)

    def critic_fn(layer, x):
        return jnp.tanh(jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)[0])

    eqx.filter_jit(purepen.penalty)(critic_fn, layer, jnp.arange(12.0).reshape(4, 3), kind="r1")
    assert ["batch norm" in str(warning.message) for warning in recwarn] == [True] * (not inference)


def test_another_sum_over_the_batch_is_no_batch_norm(recwarn):
    purepen.penalty(
        lambda w, x: (x - x.mean(0)) ** 2 @ w, jnp.ones(3), jnp.arange(12.0).reshape(4, 3), kind="r1"
    )
    assert [str(warning.message) for warning in recwarn] == []
