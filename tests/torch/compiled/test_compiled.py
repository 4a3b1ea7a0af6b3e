"""`compile=True` gives what the eager call gives.

Tests with the `graphs` fixture leave Inductor out. The `test_inductor`s and the property suite run it.
"""

import collections
import gc
import operator
import sys
import weakref
from unittest import mock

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
from purepen._torch.compiled.program import Program
from tests.torch.compiled.compare import Critic, assert_as_eager


def test_inductor():
    critic = Critic()
    assert_as_eager(critic, None, critic.parameters(), function=purepen.critic_loss, kind="r1", weight=5.0)


def test_a_second_derivative_that_torch_makes_of_lazy_zeros(graphs):
    """`abs_` on a view gets no rule, so torch differentiates `sgn`."""

    class Absolute(nn.Linear):
        def forward(self, x):
            return super().forward(x).abs_().flatten(1).sum(1)

    critic = Absolute(3, 4)
    assert_as_eager(critic, None, critic.parameters(), *torch.randn(2, 5, 2, 3), purepen.critic_loss)
    assert graphs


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


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_convolutions_run_channels_last_and_views_and_results_keep_their_layout(layout, monkeypatch):
    def fn(x, w):
        y = torch.convolution(x, w, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
        rows = (y if layout is torch.contiguous_format else y.permute(0, 2, 3, 1)).view(2, -1)
        settings = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False]
        return y, rows, torch.ops.aten.convolution_backward(y.sin(), x, w, *settings)[1]

    inputs = [torch.randn(shape).contiguous(memory_format=layout) for shape in ((2, 3, 6, 6), (4, 3, 3, 3))]
    module = make_fx(fn, tracing_mode="fake")(*inputs)
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    monkeypatch.setattr(dynamo, "fake_mode", lambda: fakes[0].fake_mode)
    module = tracing.channels_last(module, fakes)
    assert_close(module(*inputs), fn(*inputs), check_stride=True, rtol=1e-4, atol=1e-4)
    convolutions = [node for node in module.graph.nodes if "convolution" in str(node.target)]
    assert [own.meta["val"].stride(1) for node in convolutions for own in node.all_input_nodes] == [1] * 5


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm(dim, graphs):
    critic = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4), dim=dim), nn.Tanh())
    assert_as_eager(critic, None, critic.parameters())
    assert "weight_norm_interface_backward" not in graphs[0]


def test_a_default_device(graphs):
    """Dynamo by itself puts `arange` and `randint` on the CPU, and cannot follow `unflatten`."""

    def critic(w, x):
        return (x * w * torch.arange(4) * torch.randint(3, (3, 1))).unflatten(1, (2, 2)).sin()

    with torch.device("meta"), mock.patch.object(Program, "_check"):  # which needs values
        value = purepen.penalty(
            critic, torch.ones(4).requires_grad_(), torch.ones(3, 4), kind="r1", compile=True
        )
    assert (value.is_meta, len(graphs)) == (True, 1)


def test_an_interrupt_leaves_dynamos_settings_as_they_were(graphs):
    def interrupt(frame, event, _):
        is_ours = event == "call" and frame.f_code.co_name == "__setattr__" and "name" in frame.f_locals
        if is_ours and (frame.f_locals["name"], frame.f_locals.get("value")) == ("allow_rnn", False):
            raise KeyboardInterrupt

    config, critic = torch._dynamo.config, nn.Linear(3, 1)
    before = config.recompile_limit, config.allow_rnn
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            purepen.penalty(critic, None, torch.ones(2, 3), kind="r1", compile=True)
    finally:
        sys.setprofile(None)
    assert (config.recompile_limit, config.allow_rnn) == before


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


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # Dynamo's own, at any graph break
def test_torch_compile_around_a_training_step():
    critic, (real, fake) = Critic().eval(), torch.randn(2, 5, 3)

    def step(real, fake):
        total = critic(fake).mean() - critic(real).mean() + purepen.penalty(critic, None, real, fake, key=0)
        return total, torch.autograd.grad(total, list(critic.rest.parameters()))

    assert_close(torch.compile(step, backend="aot_eager")(real, fake), step(real, fake))


def test_a_jax_critic_is_not_compiled_again_for_an_annealed_kind():
    def critic(w, x):
        return x @ w

    before = jax_compiled._compiled.cache_info().misses
    for target in (1.0, 2.0, 3.0, 0.0):
        kind = purepen.Kind(points="real", target=target, eps=9.0)
        value = purepen.penalty(critic, jnp.full(4, 2.0), jnp.ones((2, 4)), kind=kind, compile=True)
        assert value == (5 - target) ** 2
    assert jax_compiled._compiled.cache_info().misses == before + 2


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
