"""`compile=True` gives what the eager call gives.

Tests with the `graphs` fixture leave Inductor out. The `test_inductor`s and the property suite run it.
"""

import collections
import gc
import operator
import os
import subprocess
import sys
import weakref

import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import purepen
from bench.harness import Workload
from bench.penalty import ours
from purepen._jax import compiled as jax_compiled
from purepen._torch.compat import dynamo
from purepen._torch.compiled import call, tracing
from tests.torch.compiled.compare import Critic, assert_as_eager


def test_inductor():
    critic = Critic()
    assert_as_eager(critic, None, critic.parameters(), function=purepen.critic_loss, kind="r1", weight=5.0)


def test_inductor_on_two_transformer_blocks(device):
    """With its outer-loop fusion on, Inductor gets these gradients 1% wrong."""
    work = Workload.named("vit", device)
    compiled, eager = (
        torch.cat([part.flatten() for part in ours(work, compile=on)()]) for on in (True, False)
    )
    assert (compiled - eager).norm() <= 1e-5 * eager.norm()


def test_inductor_keeps_a_part_of_a_cat_alive(device):
    """With its in-place buffers on, `product` is stored inside the `cat`, whose memory `mixed` then takes."""
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in ((4, 32), (32, 32), (8, 4))]

    def fn(x, w, v):
        part = x.exp()
        joined = torch.cat([part, x.cos()]) @ w
        product = joined[:4] * part
        mixed = v @ (product @ w)
        return [joined, mixed @ product.T, mixed]

    module = make_fx(fn, tracing_mode="fake")(*inputs)
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    code = tracing.by_inductor(module, fakes, device, draws=False)
    assert_close(list(code(*inputs)), fn(*inputs))


@pytest.mark.parametrize("wrong_at", [5, 6], ids=["the first size", "the next"])
def test_miscompiled_code_is_not_used(wrong_at, graphs, monkeypatch):
    def miscompile(graph, *_):
        def code(*inputs):
            is_wrong = any(torch.is_tensor(x) and x.shape == (wrong_at, 3) for x in inputs)
            return [(1.02 if is_wrong else 1) * output for output in graph(*inputs)]

        return torch.no_grad()(code)

    monkeypatch.setattr(dynamo, "inductor", miscompile)
    critic = Critic()
    with pytest.warns(UserWarning, match="runs uncompiled"):  # noqa: PT031
        for rows in (4, 5, 6):
            assert_as_eager(critic, None, critic.parameters(), *torch.randn(2, rows, 3))


@pytest.mark.parametrize(
    "options",
    [{"reduction": "none"}, {"method": "vmap"}, {"chunk_size": 2, "kind": "max-gp"}, {"kind": "dragan"}],
    ids=str,
)
def test_options(options, graphs):
    critic = Critic()
    for rows in (5, 5, 4, 7):
        assert_as_eager(critic, None, critic.parameters(), *torch.randn(2, rows, 3), key=0, **options)


@pytest.mark.parametrize(
    "score", [operator.itemgetter(1), operator.itemgetter(0, 1), operator.attrgetter("max.real")]
)
def test_a_score_from_the_operator_module(score, graphs):
    layer = nn.Linear(3, 4)
    assert_as_eager(
        lambda layer, x: Ends(*layer(x).sin().chunk(2, 1)), layer, layer.parameters(), score=score
    )


Ends = collections.namedtuple("Ends", "min max")


class Irrep(tuple):
    """As in e3nn."""

    def __len__(self):
        raise NotImplementedError


def test_a_tuple_without_a_length(graphs):
    layer = nn.Linear(3, 1)
    layer.irrep = Irrep((0, 2))
    assert_as_eager(lambda layer, x: layer(x).sin() * layer.irrep[1], layer, layer.parameters())


def test_the_cache_is_bounded_and_keeps_no_critic_alive(graphs, monkeypatch):
    monkeypatch.setattr(call, "MOST_SCRIPTS", 2)
    critic, x = nn.Linear(3, 1), torch.randn(4, 3)
    for kind in ("r1", "r2", "wgan-gp", "wgan-gp"):
        purepen.penalty(lambda _, x: critic(x), None, x, x, kind=kind, compile=True)
        purepen.penalty(critic, None, x, x, kind=kind, compile=True)
    assert len(call._scripts) == len(call._repeatable) == 2
    watched = [critic, critic.weight, critic.weight.untyped_storage(), x.untyped_storage()]
    watched = list(map(weakref.ref, watched))
    critic = x = None
    gc.collect()
    assert [reference() for reference in watched] == [None] * 4


def test_a_missing_compiler_is_named(tmp_path):
    call = "purepen.penalty(torch.nn.Linear(2, 1), None, torch.ones(3, 2), kind='r1', compile=True)"
    script = f"import purepen, torch; {call}"
    environment = {**os.environ, "CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "compile=True needs a C++ compiler" in result.stderr.splitlines()[-1]


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # Dynamo's own, at any graph break
def test_torch_compile_around_a_training_step():
    critic, (real, fake) = Critic().eval(), torch.randn(2, 5, 3)

    def step(real, fake):
        total = critic(fake).mean() - critic(real).mean() + purepen.penalty(critic, None, real, fake, key=0)
        return total, torch.autograd.grad(total, list(critic.rest.parameters()))

    assert_close(torch.compile(step, backend="aot_eager")(real, fake), step(real, fake))


def test_a_jax_critic_is_compiled_once_and_never_stale():
    settings, x = {"gain": 1.0, "offset": jnp.zeros(3)}, jnp.ones((4, 3))

    def r1(w, **options):
        def critic(w, x):
            return settings["gain"] * x @ (w + settings["offset"])

        return purepen.penalty(critic, w, x, kind="r1", compile=True, **options)

    assert r1(jnp.ones(3)) == 3
    compiled = jax_compiled._compiled.cache_info().misses
    settings["offset"] = jnp.ones(3)
    assert r1(2 * jnp.ones(3), weight=2.0) == 54
    assert jax_compiled._compiled.cache_info().misses == compiled
    settings["gain"] = 2.0
    assert r1(jnp.ones(3)) == 48
