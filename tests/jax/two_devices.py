"""Run by `test_meshes.py`, since the number of devices is fixed when JAX starts."""

import functools
from unittest import mock

import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_enable_x64", True)

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from jax.sharding import AxisType, PartitionSpec  # noqa: E402

import purepen  # noqa: E402
from purepen._core import attention  # noqa: E402
from tests import compiling  # noqa: E402

SHARED, BY_SAMPLE = PartitionSpec(), PartitionSpec("d")
w = jax.random.normal(jax.random.key(0), (4, 3))
real, fake, gain = jax.random.normal(jax.random.key(1), (3, 12, 4))


def critic(w, x, gain):
    return jnp.tanh((x * gain) @ w).sum(1)


def each_sample(w, real, fake, gain, method="batch", **options):
    return purepen.per_sample_grads(critic, w, real, fake, args=(gain,), loss="hinge", **options)


def total(w, real, fake, gain, **options):
    extra = lambda real, fake: (real**2).mean()  # noqa: E731
    return purepen.critic_loss(critic, w, real, fake, args=(gain,), extra=extra, **options)[0]


gradient = jax.grad(total)


@jax.value_and_grad
def step(w, real, fake, gain, **options):
    return purepen.critic_loss(critic, w, real, fake, args=(gain,), key=3, **options)[0]


@functools.cache
def on_one_device(fn, **options):
    return jax.jit(functools.partial(fn, **options))(w, real, fake, gain)


def check(actual, expected, case):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12, err_msg=str(case))


def under_shard_map(**options):
    mesh, specs = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,)), (SHARED, *[BY_SAMPLE] * 3)
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=specs)
    rows = mapped(functools.partial(each_sample, kind="r1+r2", **options), out_specs=BY_SAMPLE)
    mean = mapped(lambda *a: jax.lax.pmean(total(*a, kind="r1+r2", **options), "d"), out_specs=SHARED)
    check(jax.jit(rows)(w, real, fake, gain), on_one_device(each_sample, kind="r1+r2"), options)
    check(jax.jit(jax.grad(mean))(w, real, fake, gain), on_one_device(gradient, kind="r1+r2"), options)


def on_an_explicit_mesh(kind, transform=jax.jit, **options):
    for fn in (gradient,) if kind == "dragan" else (each_sample, gradient):
        expected = on_one_device(fn, kind=kind, key=1)
        with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(AxisType.Explicit,))):
            placed = jax.device_put(w, SHARED), *jax.device_put((real, fake, gain), BY_SAMPLE)
            check(
                transform(functools.partial(fn, kind=kind, key=1, **options))(*placed),
                expected,
                (kind, options),
            )


def with_a_sharded_batch(axis_type, **options):
    expected = on_one_device(step, **options)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(axis_type,))):
        shards = jax.device_put((real, fake, gain), BY_SAMPLE)
        assert len(shards[0].sharding.device_set) == 2
        found = jax.jit(functools.partial(step, **options))(jax.device_put(w, SHARED), *shards)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12, err_msg=str((axis_type, options)))


def with_sharded_queries(**options):
    """Causal attention, whose blocks take two queries from each device and leave one over."""

    def attending(w, x):
        whole = jax.sharding.reshard(x, SHARED)
        sees = jnp.arange(x.shape[1]) <= jax.lax.broadcasted_iota(int, (x.shape[1], 1), 0)
        return jnp.sin(jax.nn.softmax(jnp.where(sees, x @ w @ (whole @ w).mT, -jnp.inf)) @ whole).sum((1, 2))

    by_hand = jax.grad(lambda w, x: (jax.grad(lambda x: attending(w, x).sum())(x) ** 2).sum() / 2)
    ours = jax.jit(jax.grad(lambda w, x: purepen.penalty(attending, w, x, kind="r1", **options)))
    with (
        jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(AxisType.Explicit,))),
        mock.patch.multiple(attention, BLOCK=2, BYTES_ON_CPU=0),
    ):
        placed = (
            jax.device_put(w, SHARED),
            jax.device_put(jnp.stack([real, fake])[:, :10], PartitionSpec(None, "d")),
        )
        assert "scan" in str(ours.trace(*placed).jaxpr)
        check(ours(*placed), jax.jit(by_hand)(*placed), options)


def by_torch_on_sharded_arrays():
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto,))
    placed = jax.device_put((real, fake, gain), jax.NamedSharding(mesh, BY_SAMPLE))
    by_torch = functools.partial(gradient, kind="r1", backend="torch")
    for fn in (by_torch, jax.jit(by_torch)):
        check(fn(w, *placed), on_one_device(gradient, kind="r1"), "torch")
    for on_a_mesh in (under_shard_map, functools.partial(on_an_explicit_mesh, "r1")):
        with pytest.raises(purepen.UnsupportedCritic, match="one device"):
            on_a_mesh(backend="torch")


with compiling.quickly():
    by_torch_on_sharded_arrays()
    with_sharded_queries()
    with_sharded_queries(method="vmap")
    for options in ({}, {"method": "vmap"}, {"kind": "dragan"}, {"kind": "max-gp"}, {"kind": "r1+r2"}):
        with_a_sharded_batch(AxisType.Auto, **options)
        with_a_sharded_batch(AxisType.Explicit, **options)
    for options in ({}, {"chunk_size": 4}, {"chunk_size": 5}, {"method": "vmap"}):
        under_shard_map(**options)
        on_an_explicit_mesh("wgan-gp", **options)
    on_an_explicit_mesh("dragan", chunk_size=4)
    on_an_explicit_mesh("r1", transform=lambda fn: fn, chunk_size=4)
print("equal")
