"""Which spellings of a critic let the loss share the penalty's backward pass, and which must not."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils.checkpoint import checkpoint

import purepen
from bench.flops import flops
from purepen._torch.backward import merge
from tests.torch.by_hand import layers, slope
from tests.torch.critics.harness import result

SAMPLES = WIDTH = 4  # so that no shape betrays a mix-up


class Critic(nn.Module):
    """`before` the first layer, `between` the two, and `head` in place of the last."""

    def __init__(self, before=None, between=None, head=None):
        super().__init__()
        self.first, self.second = nn.Conv2d(WIDTH, WIDTH, 3, 1, 1), nn.Conv2d(WIDTH, WIDTH, 3, 1, 1)
        self.last, self.classes = nn.Linear(WIDTH, 1), nn.Embedding(WIDTH, WIDTH)
        self.normed = nn.Sequential(
            spectral_norm(nn.Conv2d(WIDTH, WIDTH, 1)), weight_norm(nn.Conv2d(WIDTH, WIDTH, 1))
        )
        self.normed.eval()
        self.frozen, self.prelu = nn.BatchNorm2d(WIDTH).eval(), nn.PReLU(WIDTH)
        self.gain, self.matrix = (
            nn.Parameter(torch.randn(WIDTH, 1, 1)),
            nn.Parameter(torch.randn(WIDTH, WIDTH)),
        )
        self.parts = before, between, head
        self.frozen.running_mean.normal_()

    def forward(self, x, y):
        before, between, head = self.parts
        h = F.leaky_relu(self.first(before(self, x, y) if before else x), 0.2)
        h = F.leaky_relu(self.second(between(self, h, y) if between else h), 0.2).mean((2, 3))
        return head(self, h, y) if head else self.last(h)


def folded_blur(d, h, y):
    """As StyleGAN2's ports resample, with the channels folded into the batch."""
    one = F.pad(h.reshape(-1, 4, 1, 4, 1, 1), [0, 0, 0, 1, 0, 0, 0, 1]).view(-1, 8, 8, 1).permute(0, 3, 1, 2)
    return F.conv2d(one, h.new_ones(1, 1, 2, 2))[:, :, ::2, ::2].reshape(h.shape)


def augmented(d, x, y):
    """As DiffAugment does: contrast, a shift by indexing, and a cut-out."""
    x = (x - (mean := x.mean((1, 2, 3), keepdim=True))) * (y + 1).view(-1, 1, 1, 1) + mean
    sample, row, column = torch.meshgrid(*[torch.arange(4)] * 3, indexing="ij")
    x = (
        F.pad(x, [1, 1, 1, 1])
        .permute(0, 2, 3, 1)[sample, row + y.view(-1, 1, 1) % 3, column]
        .permute(0, 3, 1, 2)
    )
    return x * (row > 0)[:, None]


def written_into_a_view(d, h, y):
    h = h.clone()
    h[:, :2] += d.gain[:2]
    h.flatten(2).relu_()
    return h


class Clipped(torch.autograd.Function):
    """Its backward is not linear, so no scaled cotangent can stand in for the loss's own."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-1e-3, 1e-3)


def two_samples_touch(d, h, y):
    return h.index_add(0, torch.tensor([1]), 1e-6 * h[2:3])


MERGES = {
    "plain": {},
    "bias and gain outside": {"between": lambda d, h, y: (h * d.gain + d.gain) / (d.gain.abs() + 1)},
    "a weighted sum": {"between": lambda d, h, y: torch.add(d.gain, h, alpha=2).add(d.gain, alpha=-3)},
    "a bias for each sample": {"between": lambda d, h, y: d.classes(y)[..., None, None] + h},
    "in place": {"between": lambda d, h, y: h.clone().add_(d.gain).mul_(2).relu_()},
    "normalised weights": {"between": lambda d, h, y: d.normed(h)},
    "shared weights": {"between": lambda d, h, y: d.first(h + d.first.bias[:, None, None]) + d.gain},
    "frozen batch norm": {"between": lambda d, h, y: d.frozen(h)},
    "learned slopes": {"between": lambda d, h, y: d.prelu(h)},
    "conditional gain": {"between": lambda d, h, y: torch.addcmul(d.gain, h, d.classes(y)[..., None, None])},
    "channels in the batch": {"between": folded_blur},
    "resampling": {
        "between": lambda d, h, y: F.max_pool2d(F.interpolate(h, scale_factor=2, mode="bilinear"), 2)
    },
    "shifts and windows": {
        "between": lambda d, h, y: h.roll(1, 2).unfold(3, 2, 1).sum(-1).repeat(1, 1, 1, 2)
    },
    "halves": {"between": lambda d, h, y: torch.stack(h.chunk(2, 1)[::-1], 2).flatten(1, 2).flip(3)},
    "a detached branch": {"between": lambda d, h, y: h + d.first(h.detach().flip(0))},
    "augmentation": {"before": augmented},
    "anything before the parameters": {"before": lambda d, x, y: Clipped.apply(x.tanh() + x.flip(0))},
    "layers that the input gradient misses": {"before": lambda d, x, y: x.round()},
    "label channels": {
        "before": lambda d, x, y: torch.cat([x[:, 1:], d.classes(y)[:, None, None].expand(-1, 1, 4, 4)], 1)
    },
    "projection": {"head": lambda d, h, y: d.last(h)[:, 0] + (h * d.classes(y)).sum(1)},
    "projection by einsum": {"head": lambda d, h, y: torch.einsum("bi,bi->b", h, d.classes(y))},
    "a score for each class": {"head": lambda d, h, y: (h @ d.matrix)[torch.arange(len(y)), y]},
    "addmm": {"head": lambda d, h, y: d.last(torch.addmm(d.matrix[:1], h, d.matrix.T))},
    "a vector as the head": {"head": lambda d, h, y: h @ d.matrix[0]},
}
DOES_NOT_MERGE = {
    "in place on a view": {"between": written_into_a_view},
    "smooth": {"between": lambda d, h, y: h.tanh()},
    "closed form": {"between": lambda d, h, y: F.silu(h)},
    "product": {"between": lambda d, h, y: h * h},
    "quotient": {"between": lambda d, h, y: d.gain / (h.abs() + 1)},
    "custom backward": {"between": lambda d, h, y: Clipped.apply(h)},
    "checkpoint": {"between": lambda d, h, y: checkpoint(d.first, h, use_reentrant=False)},
    "rolled samples": {"between": lambda d, h, y: h.roll(1, 0)},
    "flipped samples": {"between": lambda d, h, y: h.flip((0, 2))},
    "indexed samples": {"between": lambda d, h, y: h[y]},
    "stacked on the first axis": {"between": lambda d, h, y: torch.stack(h.unbind(1), -4)},
    "running sum": {"between": lambda d, h, y: h.cumsum(0)},
    "a faint touch": {"between": two_samples_touch},
    "folded the other way": {"between": lambda d, h, y: h.repeat(2, 1, 1, 1).view(4, 8, 4, 4)[:, :4]},
    "samples as a matrix's columns": {"head": lambda d, h, y: d.last(d.matrix @ h)},
    "another sample's class": {"head": lambda d, h, y: (h @ d.matrix)[y, torch.arange(len(y))]},
    "sparse": {"head": lambda d, h, y: d.last(h.to_sparse().mul(2).to_dense())},
    "several scores": {"head": lambda d, h, y: h},
}


@pytest.fixture
def merges(monkeypatch):
    """Whether each evaluation merged, as if that paid at any size."""
    made, make = [], merge.Merge.__init__
    monkeypatch.setattr(merge, "pays", lambda *_: True)
    monkeypatch.setattr(merge.Merge, "__init__", lambda self, *args: made.append(self) or make(self, *args))
    with torch.device("cpu"):  # elsewhere no node is asked
        yield lambda: [one.obstacle is None for one in made]


def set_up(parts):
    torch.manual_seed(0)
    return (
        Critic(**parts).double(),
        *torch.randn(2, SAMPLES, WIDTH, 4, 4).double(),
        torch.tensor([2, 0, 3, 1]),
    )


def by_hand(critic, real, fake, labels):
    """One value a sample."""
    data = [x.detach().requires_grad_() for x in (real, fake)]
    scores = [critic(x, labels) for x in data]
    gradients = torch.autograd.grad([s.sum() for s in scores], data, create_graph=True)
    loss = F.softplus(scores[1] - scores[0]).view(len(real), -1).mean(1)
    return loss + sum(g.square().flatten(1).sum(1) for g in gradients)


def ours(critic, real, fake, labels, **options):
    return purepen.critic_loss(
        critic, None, real, fake, loss="relativistic", kind="r1+r2", args=(labels,), **options
    )[0]


def gradients(value, critic):
    return value.detach(), torch.autograd.grad(value, list(critic.parameters()), materialize_grads=True)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", MERGES | DOES_NOT_MERGE)
def test_the_step_is_the_hand_written_one_and_merges_where_it_may(merges, name):
    critic, *data = set_up((MERGES | DOES_NOT_MERGE)[name])
    pattern = torch.linspace(-3, 5, SAMPLES).double()
    expected = by_hand(critic, *data)
    assert_same(gradients(ours(critic, *data), critic), gradients(by_hand(critic, *data).mean(), critic))
    assert merges() == [name in MERGES] * 2
    # Deferred, the shares are taken inside the caller's own autograd.grad.
    found = ours(critic, *data, reduction="none")
    assert_same(gradients(found @ pattern, critic), gradients(expected @ pattern, critic))


@pytest.mark.parametrize("name", ["bias and gain outside", "projection", "a score for each class", "addmm"])
def test_under_bfloat16_it_is_as_close_as_by_hand(merges, name, device):
    critic, *data = set_up(MERGES[name])
    exact = torch.cat([g.flatten() for g in gradients(by_hand(critic, *data).mean(), critic)[1]])
    critic, data, errors = critic.float(), [data[0].float(), data[1].float(), data[2]], []
    for step in (ours, by_hand):
        with torch.autocast(device.type, torch.bfloat16):
            value = step(critic, *data).mean()
        errors.append((torch.cat([g.flatten() for g in gradients(value, critic)[1]]) - exact).norm())
    assert merges() == [True, True]
    assert errors[0] <= 2 * errors[1]


def test_a_bias_of_lower_precision_gets_its_share(merges):
    critic, *data = set_up({"between": lambda d, h, y: h + d.gain})
    critic.gain.data = critic.gain.data.float()
    found, expected = (gradients(step(critic, *data).mean(), critic) for step in (ours, by_hand))
    torch.testing.assert_close(found, expected)
    assert merges() == [True, True]


def test_samples_whose_first_factors_are_equal_are_told_apart(merges):
    def swapped(d, h, y):
        order = torch.arange(40)
        order[1], order[33] = 33, 1
        return h[order]

    critic, *_ = set_up({"between": swapped})
    data = *torch.randn(2, 40, WIDTH, 4, 4).double(), torch.zeros(40).long()
    assert_same(gradients(ours(critic, *data), critic), gradients(by_hand(critic, *data).mean(), critic))
    assert merges() == [False, False]


@pytest.mark.parametrize("name", ["bias and gain outside", "in place", "projection", "augmentation", "addmm"])
def test_merging_leaves_two_thirds_of_the_multiplications(merges, name):
    critic, *data = set_up(MERGES[name])
    counts = [flops(lambda step=step: step(critic, *data).mean().backward()) for step in (ours, by_hand)]
    assert counts[0] <= 0.72 * counts[1]


@pytest.mark.parametrize("name", ["in place on a view", "projection", "smooth", "rolled samples"])
def test_no_node_outlives_the_call(monkeypatch, name):
    monkeypatch.setattr(merge, "pays", lambda *_: True)
    with torch.device("cpu"):
        critic, *data = set_up((MERGES | DOES_NOT_MERGE)[name])
        storages = []
        critic.second.register_forward_pre_hook(
            lambda _, args: storages.append(weakref.ref(args[0].untyped_storage()))
        )
        gc.disable()
        try:
            total = ours(critic, *data)
            assert [storage() for storage in storages] == [None, None]
        finally:
            gc.enable()
    total.backward()


def test_the_input_of_a_frozen_layer_may_be_overwritten():
    def critic(net, x):
        h = net[0](x)
        h += net[1](h)
        return net[2](h.relu())

    net, (real, fake) = layers((4096, 16), (16, 16), (16, 1)), torch.randn(2, 8, 4096, dtype=torch.float64)
    net[1].requires_grad_(False)
    scores = critic(net, x := real.clone().requires_grad_())
    by_hand = critic(net, fake).mean() - scores.mean() + slope(scores, x).square().sum(1).mean()
    expected = result(by_hand, net.parameters())
    net.zero_grad()
    assert_same(
        result(purepen.critic_loss(critic, net, real, fake, kind="r1")[0], net.parameters()), expected
    )
