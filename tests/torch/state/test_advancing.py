"""A step's call leaves the modules as the hand-written passes do."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

import purepen
from tests.core.routes import draw, input_gradient
from tests.torch.critics.checks import assert_same, unchanged
from tests.torch.critics.harness import Net

pytestmark = pytest.mark.filterwarnings("ignore:The critic uses batch norm")


class Counting(nn.Module):
    """Its state ignores the data, and its output depends on all of that state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()), persistent=False)
        self.register_buffer("assigned", torch.ones(()))
        self.calls, self.log, self.counts, self.plain = 0, [], {"n": 0}, torch.zeros(())

    def forward(self, x):
        self.steps += 1
        self.plain.add_(2)
        self.assigned, self.calls = self.assigned * 0.9, self.calls + 1
        self.log.append(self.calls)
        self.counts["n"] += 3
        return x * (self.assigned + (self.steps + self.plain + len(self.log) + self.counts["n"]) / 100)


class Watching(nn.Module):
    """Its state depends on the data, and its output does not depend on that state."""

    def __init__(self):
        super().__init__()
        self.seen, self.mean = 0, torch.zeros(())

    def forward(self, x):
        self.seen += len(x)
        self.mean, self.features = 0.9 * self.mean + 0.1 * x.detach().mean(), x * 2
        return x


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc, self.scale, self.is_ready = nn.Parameter(torch.zeros(8)), nn.Parameter(torch.ones(8)), False

    def forward(self, x):
        if not self.is_ready:
            self.loc.data.copy_(-x.detach().mean(0))
            self.scale.data = 1 / x.detach().std(0)
            self.register_buffer("first", x.detach()[0].clone(), persistent=False)
            self.is_ready = True
        return self.scale * (x + self.loc)


LAYERS = {
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "parametrised spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "counters": Counting,
    "what was seen": Watching,
    "batch norm": lambda: nn.BatchNorm1d(8),
    "data-dependent initialisation": ActNorm,
}
PASSINGS = {
    "as critic_fn": lambda model: (model, None),
    "with a dict": lambda model: (model, dict(model.named_parameters()) | dict(model.named_buffers())),
    "as params": lambda model: (lambda module, x: module(x), model),
    "two modules": lambda model: (lambda p, x: p["D"](p["E"](x)), {"E": model[:2], "D": model[2:]}),
    "closed over": lambda model: (lambda _, x: model(x), None),
}


def pair(layer):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 8), LAYERS[layer](), nn.Tanh(), nn.Linear(8, 1)).double()

    return make(), make()


def everything(model):
    public = {
        (prefix, name): torch.as_tensor(list(value.values()) if isinstance(value, dict) else value).detach()
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        if name[0] != "_" and not isinstance(value, str) and value is not None
    }
    return public, dict(model.named_parameters()), dict(model.named_buffers()), dict(model.state_dict())


def ten_steps(layer, passing="as critic_fn", steps=10, **options):
    model, twin = pair(layer)
    ours, theirs = (torch.optim.Adam(module.parameters(), 1e-2, eps=1e-3) for module in (model, twin))
    for _ in range(steps):
        real, fake = draw(2, 6, 3)
        scores, gradient = input_gradient(twin, real)
        loss = F.softplus(twin(fake) - scores, threshold=40).mean()
        total, _ = purepen.critic_loss(
            *PASSINGS[passing](model), real, fake, loss="relativistic", kind="r1", **options
        )
        assert_same(everything(model), everything(twin))
        total.mean().backward()
        (loss + gradient.square().sum(1).mean()).backward()
        for optimiser in ours, theirs:
            optimiser.step()
            optimiser.zero_grad()
    assert_same(everything(model), everything(twin))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("passing", PASSINGS)
def test_however_the_modules_are_passed(layer, passing):
    ten_steps(layer, passing)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("options", [{"backend": "jax"}, {"reduction": "none"}], ids=str)
def test_on_the_whole_batch(layer, options):
    ten_steps(layer, steps=2, **options)


@pytest.mark.parametrize("layer", list(LAYERS)[:4])
@pytest.mark.parametrize("options", [{"chunk_size": 4}, {"method": "vmap"}], ids=str)
def test_on_a_split_batch(layer, options):
    ten_steps(layer, steps=3, **options)


@pytest.mark.parametrize("layer", ["spectral norm", "batch norm", "what was seen"])
def test_traced(layer, graphs):
    ten_steps(layer, steps=3, compile=True)
    assert graphs


def test_compiled_by_inductor():
    ten_steps("batch norm", steps=3, compile=True)


def test_chunks_never_show_spectral_norm_the_whole_batch():
    (model, _), sizes = pair("spectral norm"), []
    model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    purepen.critic_loss(model, None, draw(64, 3), draw(64, 3), kind="r1", chunk_size=8)
    assert max(sizes) == 8


def step(model):
    return purepen.critic_loss(model, None, draw(6, 3), draw(6, 3), kind="r1")


def test_two_totals_can_be_added_if_all_that_moves_is_a_derived_weight():
    with pytest.warns(FutureWarning):
        model = nn.utils.weight_norm(nn.Linear(3, 1)).double()
    (step(model)[0] + step(model)[0]).backward()
    assert model.weight_v.grad.any()


@pytest.mark.parametrize("layer", list(LAYERS)[:4])
@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}, {"backend": "jax"}], ids=str)
def test_per_sample_grads_with_a_loss_advances_it(layer, options):
    (model, twin), (real, fake) = pair(layer), draw(2, 6, 3)
    with unchanged(model):
        purepen.per_sample_grads(model, None, real, kind="r1", **options)
    purepen.per_sample_grads(model, None, real, fake, loss="hinge", kind="r1", **options)
    twin(real), twin(fake)
    assert_same(everything(model), everything(twin))


def test_it_spoils_no_graph_that_an_ordinary_pass_would_not():
    model, twin = pair("batch norm")
    x = draw(6, 3)
    earlier = model(x).square().sum()
    step(model)
    expected = torch.autograd.grad(twin(x).square().sum(), list(twin.parameters()))
    assert_same(torch.autograd.grad(earlier, list(model.parameters())), expected)


def test_stats_hold_no_activation():
    (model, _), caught = pair("batch norm"), []
    model[2].register_forward_hook(lambda module, inputs, output: caught.append(weakref.ref(output)))
    kept = step(model)
    gc.collect()
    assert kept
    assert [reference() for reference in caught] == [None, None]


def test_several_modules_buffers_are_named_by_their_place():
    model, _ = pair("batch norm")
    _, stats = purepen.critic_loss(*PASSINGS["two modules"](model), draw(6, 3), draw(6, 3), kind="r1")
    assert stats.buffers["params['E'].1.num_batches_tracked"] == 2


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("grad_enabled", [True, False])
def test_it_needs_no_backward(layer, grad_enabled):
    (model, twin), (real, fake) = pair(layer), draw(2, 6, 3)
    with torch.set_grad_enabled(grad_enabled):
        purepen.critic_loss(model, None, real, fake, kind="r1")
        twin(real), twin(fake)
    assert_same(everything(model), everything(twin))


@pytest.mark.parametrize("layer", LAYERS)
def test_the_critic_may_run_again_before_backward(layer):
    (model, twin), (real, fake, other) = pair(layer), draw(3, 6, 3)
    totals = [purepen.critic_loss(model, None, real, fake, kind="r1")[0] for _ in range(2)]
    (sum(totals) + model(other).mean()).backward()
    for _ in range(2):
        scores, gradient = input_gradient(twin, real)
        (twin(fake).mean() - scores.mean() + gradient.square().sum(1).mean()).backward()
    twin(other).mean().backward()
    assert_same(*((everything(m), [p.grad for p in m.parameters()]) for m in (model, twin)))


def test_a_backbone_that_hooks_itself_once_still_has_one_hook_a_layer():
    """transformers does so for `output_hidden_states`, and notes in a flag that it has."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Dinov2Config(image_size=2, patch_size=1, num_channels=1, **sizes)
    backbone, (real, fake) = transformers.Dinov2Model(config), torch.randn(2, 4, 1, 2, 2)

    def critic(x):
        _, last = backbone(x, output_hidden_states=True).hidden_states
        return last.square().mean((1, 2))

    first = purepen.penalty(critic, None, real, kind="r1")
    total, stats = purepen.critic_loss(critic, None, real, fake, kind="r1")
    (total + critic(real).mean()).backward()
    torch.testing.assert_close(stats.penalty, first)


@pytest.mark.parametrize("call", [purepen.penalty, purepen.critic_loss])
@pytest.mark.parametrize("options", [{}, {"method": "vmap"}], ids=str)
def test_a_long_log_is_never_read(call, options):
    class Log(list):
        def __iter__(self):
            pytest.fail("the call went through the log")

    critic = nn.Linear(3, 1).double()
    critic.history = Log(range(100_000))
    critic.register_forward_hook(lambda module, *_: module.history.append(0))
    call(critic, None, *draw(2, 6, 3), kind="r1", **options)
    assert len(critic.history) <= 100_002


@pytest.mark.parametrize("shape", [(4,), (256, 256)], ids=["small", "large"])
@pytest.mark.parametrize("options", [{}, {"compile": True}], ids=str)
def test_stats_keep_their_buffers_through_the_next_step(shape, options, graphs):
    critic = Net(
        lambda net, x: net.body(x) + 0 * net.queue.add_(1).sum(),
        body=nn.Linear(3, 1),
        queue=nn.Buffer(torch.zeros(shape)),
    )
    found = [
        purepen.critic_loss(critic, None, *torch.randn(2, 6, 3), kind="r1", **options)[1] for _ in range(3)
    ]
    assert [stats.buffers["queue"].mean() for stats in found] == [2, 4, 6]


@pytest.mark.parametrize("layer", list(LAYERS)[:4])
def test_both_sweeps_over_the_chunks_start_from_one_state(layer):
    (model, twin), (real, fake) = pair(layer), draw(2, 6, 3)
    for module, size in (model, 4), (twin, None):
        options = {"loss": lambda real, fake: (fake.mean() - real).square().mean(), "chunk_size": size}
        purepen.critic_loss(module, None, real, fake, kind="r1", **options)[0].backward()
    assert_same(*((everything(m), [p.grad for p in m.parameters()]) for m in (model, twin)))
