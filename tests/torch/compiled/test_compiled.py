"""`compile=True`: what it notices, what it refuses, and what it keeps.

Tests with the `graphs` fixture leave Inductor out. The `test_inductor`s and the property suite run it.
"""

import copy
import dataclasses
import gc
import os
import random
import subprocess
import sys
import time
import types
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purepen
from bench.harness import Workload
from bench.penalty import ours
from purepen._jax import compiled as jax_compiled
from purepen._torch.compat import private
from purepen._torch.compiled import engine, tracing

GAIN = 1.0
SETTINGS = types.SimpleNamespace(gains={"last": [1.0]})


def last_gain():
    return SETTINGS.gains["last"][0]


class Critic(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        first = nn.utils.spectral_norm(nn.Linear(3, 8))
        self.body = nn.Sequential(first, nn.LeakyReLU(0.2), nn.Dropout(), nn.Linear(8, 1))
        self.fade, self.offsets, self.table, self.log = 0.5, torch.zeros(3), np.ones(3, np.float32), []

    def forward(self, x):
        x = (x + self.offsets).sin() * torch.tensor(self.table.tolist())
        return self.body(x) ** self.power * self.fade * GAIN * last_gain()


def assert_as_eager(critic_fn, params, trainable, batch=5, function=purepen.penalty, **options):
    real, fake = torch.randn(2, batch, 3)
    results, trainable = [], list(trainable)
    state = copy.deepcopy(critic_fn.state_dict()) if function is purepen.critic_loss else None
    for compile in (True, False):
        if state:  # which the first gradient advances
            critic_fn.load_state_dict(state)
        found = function(critic_fn, params, real, fake, **{"key": 0, "compile": compile, **options})
        value = found[0] if isinstance(found, tuple) else found
        weighted = (value * torch.arange(1, 1 + value.numel())).sum()
        results.append((found, torch.autograd.grad(weighted, trainable)))
    assert_close(*results, rtol=1e-4, atol=1e-5)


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


def test_inductor_keeps_a_part_of_a_cat_alive():
    """With its in-place buffers on, `product` is stored inside the `cat`, whose memory `mixed` then takes."""
    inputs = x, w, v = [torch.randn(shape, dtype=torch.float64) for shape in ((4, 32), (32, 32), (8, 4))]

    def fn():
        part = x.exp()
        joined = torch.cat([part, x.cos()]) @ w
        product = joined[:4] * part
        mixed = v @ (product @ w)
        return [joined, mixed @ product.T, mixed]

    assert_close(list(tracing.Graph(fn, inputs).compile()(*inputs)), fn())


def test_miscompiled_code_is_not_used(graphs, monkeypatch):
    def miscompile(graph, *_):
        return lambda *inputs: [1.02 * output for output in graph(*inputs)]

    monkeypatch.setattr(private, "inductor_compile", miscompile)
    critic = Critic()
    with pytest.warns(UserWarning, match="runs uncompiled"):
        assert_as_eager(critic, None, critic.parameters())


def test_new_values_keys_weights_and_twins_do_not_compile_or_run_python_again(graphs):
    runs = []
    for step in range(3):
        critic = Critic()
        critic.offsets += step
        critic.log.append(step)
        critic.register_forward_hook(lambda *_: runs.append(None))
        assert_as_eager(critic, None, critic.parameters(), key=step, weight=step + 1)
    assert len(graphs) == 1
    x = torch.randn(5, 3)
    purepen.penalty(critic, None, x, x, compile=True)
    count = len(runs)
    purepen.penalty(critic, None, x, x, compile=True, weight=0.1)
    assert len(runs) == count


CHANGES = {
    "an attribute": lambda critic, patch: patch.setattr(critic, "fade", 0.9),
    "a layer's setting": lambda critic, patch: patch.setattr(critic.body[1], "negative_slope", 0.6),
    "a class attribute": lambda critic, patch: patch.setattr(Critic, "power", 2),
    "a global": lambda critic, patch: patch.setitem(globals(), "GAIN", 3.0),
    "deep in a helper's global": lambda critic, patch: patch.setitem(SETTINGS.gains, "last", [2.0]),
    "a replaced helper": lambda critic, patch: patch.setitem(globals(), "last_gain", lambda: 4.0),
    "a plain tensor": lambda critic, patch: patch.setattr(critic, "offsets", torch.ones(3)),
    "an array, in place": lambda critic, patch: critic.table.fill(2),
    "the mode": lambda critic, patch: critic.eval(),
    "a layer": lambda critic, patch: critic.body.insert(1, nn.Tanh()),
    "a hook": lambda critic, patch: critic.body.register_forward_hook(lambda module, x, y: 2 * y),
    "a frozen parameter": lambda critic, patch: critic.body[3].weight.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_python_state_is_noticed(change, graphs, monkeypatch):
    critic = Critic()
    assert_as_eager(critic, None, critic.parameters())
    CHANGES[change](critic, monkeypatch)
    assert_as_eager(critic, None, [parameter for parameter in critic.parameters() if parameter.requires_grad])


@dataclasses.dataclass
class Gains:
    first_gain: float = 1.0


def test_state_that_no_name_in_the_critic_leads_to_is_noticed(graphs, monkeypatch):
    config, gains, w = types.ModuleType("settings_of_a_user"), Gains(), torch.randn(3, requires_grad=True)
    monkeypatch.setitem(sys.modules, config.__name__, config)

    def critic(w, x):
        from settings_of_a_user import FADE

        return x @ w * FADE * dataclasses.astuple(gains)[0]

    for config.FADE, gains.first_gain in [(1.0, 1.0), (0.5, 1.0), (0.5, 3.0)]:
        assert_as_eager(critic, w, [w])


def test_a_new_closure_at_each_step_is_noticed_but_compiled_once(graphs):
    critic, scale = Critic(), torch.randn(3, requires_grad=True)
    for gain in (1.0, 1.0, 2.0, 1.0):
        assert_as_eager(lambda _, x, gain=gain: critic(x * scale) * gain, None, [scale, *critic.parameters()])
    assert len(graphs) == 2


@pytest.mark.parametrize(
    "options",
    [{"reduction": "none"}, {"method": "vmap"}, {"chunk_size": 2, "kind": "max-gp"}, {"kind": "dragan"}],
    ids=str,
)
def test_options(options, graphs):
    critic = Critic()
    for batch in (5, 5, 4):
        assert_as_eager(critic, None, critic.parameters(), batch, **options)


def counting(w, x, steps=[0]):  # noqa: B006
    steps[0] += 1
    return x @ w * steps[0]


@pytest.mark.parametrize(
    ("critic", "reason"),
    [
        (lambda w, x: x @ w * random.random(), "changes by itself"),
        (lambda w, x: x @ w * np.random.rand(), "changes by itself"),
        (lambda w, x: x @ w * time.time(), "time.time"),
        (lambda w, x: x @ w if x.sum() > 0 else -x @ w, "branches.*augment.real."),
        (lambda w, x: x @ w * x.tolist()[0][0], "tolist"),
        (lambda w, x: x @ w.data.clamp_(-1, 1) + x @ w, "overwrites"),
        (counting, "changes Python state"),
    ],
)
def test_what_no_graph_can_stand_for_is_refused(critic, reason, graphs):
    with pytest.raises(ValueError, match=f"compile=True.*{reason}"):
        purepen.penalty(critic, torch.ones(3, requires_grad=True), torch.randn(4, 3), kind="r1", compile=True)


def test_approx_r1_is_compiled_only_if_both_points_get_the_same_critic(graphs):
    critic = Critic()
    with pytest.raises(ValueError, match=r"compile=True.*same draws"):
        assert_as_eager(critic, None, critic.parameters(), kind="approx-r1")
    assert_as_eager(critic.eval(), None, critic.parameters(), kind="approx-r1")


def test_the_cache_is_bounded_and_keeps_no_critic_alive(graphs):
    critic = nn.Linear(3, 1)
    for batch in range(1, tracing.CACHE_SIZE + 3):
        purepen.penalty(critic, None, torch.randn(batch, 3), kind="r1", compile=True)
    assert len(engine._entries) == tracing.compiled.cache_info().currsize == tracing.CACHE_SIZE
    watched = [weakref.ref(critic), weakref.ref(critic.weight), weakref.ref(critic.weight.untyped_storage())]
    del critic
    gc.collect()
    assert [reference() for reference in watched] == [None] * 3


def start_a_collection():
    return len([[] for _ in range(2 * gc.get_threshold()[0])])


def test_an_activation_left_in_a_reference_cycle_is_still_followed(graphs):
    def critic(w, x):
        start_a_collection()  # so that the cycle is young when it is dropped
        cycle = [x @ w]
        cycle.append(cycle)
        scores = cycle[0].sin().sum(1)
        del cycle
        start_a_collection()
        return scores

    w = torch.randn(3, 3, requires_grad=True)
    assert_as_eager(critic, w, [w])
    assert gc.isenabled()


def test_what_the_collector_runs_is_not_taken_for_the_critics_code(graphs):
    def critic(w, x):
        start_a_collection()
        return (x @ w).sin()

    w, times = torch.randn(3, requires_grad=True), []
    gc.callbacks.append(monitor := lambda *_: times.append(time.perf_counter()))
    try:
        assert_as_eager(critic, w, [w])
    finally:
        gc.callbacks.remove(monitor)
    assert times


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
        return total, torch.autograd.grad(total, list(critic.parameters()))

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
