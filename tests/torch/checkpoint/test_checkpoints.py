"""A checkpoint changes no result, and is honoured through both derivatives."""

import copy
import functools
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import purepen
from purepen._torch.checkpoint import recomputed
from tests.memory import peak_of
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net, result

pytestmark = pytest.mark.filterwarnings("ignore:The critic uses batch norm")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g


class Once(Cube):
    backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))


def keywords(net, h, wrap):
    return wrap(lambda h, *, gain, shift: net.a(h).sin() * gain + shift["by"])(
        h, gain=2.0, shift={"by": h.cos()}
    )


def several_outputs(net, h, wrap):
    first, rest, count, same = wrap(lambda h: (net.a(h).sin(), {"b": net.b(h).cos(), "idle": h.exp()}, 3, h))(
        h
    )
    return first * rest["b"] * count + same


def hooked_result(net, h, wrap):
    y = wrap(lambda h: net.a(h).tanh())(h)
    if y.requires_grad:
        y.register_hook(lambda g: g if g is None else g / 10)
    return y


def view_carried_out(net, h, wrap):
    caught = []
    y = wrap(lambda h: caught.append(net.a(h)[None]) or caught[-1])(h)
    y += net.b(h)
    return (y.tanh() + caught[0].sin())[0]


def tagged_view(net, h, wrap):
    def block(h):
        (y := net.a(h)[None]).gain = 3
        return y

    return (y := wrap(block)(h))[0].sin() * y.gain


def overwritten_view(net, h, wrap):
    """The second derivative of `prelu` sends that view a zero that has no `vmap` axis."""
    return wrap(lambda h: F.prelu(F.hardtanh_(net.a(h[:, None])), net.norm.weight[:1] / 4))(h)[:, 0]


def closed_over(net, h, wrap):
    later = net.b(h).sin()  # it descends from the block's argument
    return wrap(lambda h: net.a(h * later).tanh() + later)(h)


def nested(net, h, wrap):
    inner = wrap(lambda h: F.dropout(net.a(h), 0.3).sin())
    return wrap(lambda h: inner(net.b(inner(h))).tanh())(h)


def own_generator(net, h, wrap):
    generator = torch.Generator(h.device).manual_seed(5)
    return wrap(lambda h: (h * torch.rand(h.shape[1:], generator=generator)).sin())(h)


def from_numpy(net, h, wrap):
    rng = np.random.default_rng(0)
    return wrap(lambda h: net.a(h * rng.random()).sin())(h)


def assigned_before(net, h, wrap):
    net.gain = h.cos()
    h = wrap(lambda h: net.a(h * net.gain).sin())(h)
    net.gain = None
    return h


def caught(net, h, wrap):
    features = []

    def block(h):
        features.append(net.a(h).sin())
        features.append(net.b(features[0]).tanh())
        return features[1]

    return wrap(block)(h) + sum(features) * len(features)


def filled_by_numpy(net, h, wrap):
    def block(h):
        factor = torch.zeros(4, dtype=h.dtype, device="cpu")
        factor.numpy()[:] = 1.5
        return (h * factor.to(h.device)).sin()

    return wrap(block)(h)


def hooked(net, h, wrap):
    def block(h):
        (h := net.a(h)).register_hook(lambda g: 2 * g)
        return h.sin()

    return wrap(block)(h)


def overwritten_later(net, h, wrap):
    h = h + 1
    h += wrap(lambda h: (2 * h).sin())(h)
    return h


def aliased_outputs(net, h, wrap):
    whole, part = wrap(lambda h: (y := h.sin() + 1, y[:, :2]))(h)
    part *= 3
    return whole


def slices(*where):
    def body(net, h, wrap):
        first, second = wrap(lambda h: [*map(net.a(h).sin().add(1).__getitem__, where)])(h)
        first *= 3
        return h + first.sum() * second.cos().mean()

    return body


def running_mean(net, h):
    view = net.mean[:]
    before = h * net.mean.clone()
    net.mean.lerp_(h.detach().mean(0), 0.5)
    return (before + h * view.clone()).sin()


def without_grad(net, h):
    with torch.no_grad():
        factor = net.b(h).cos()
    return (net.a(h) * factor * h.detach()).sin()


def simply(block):
    return lambda net, h, wrap: wrap(functools.partial(block, net))(h)


class Case(NamedTuple):
    body: object
    honoured: bool = True
    reentrant: bool = True


CASES = {
    "keyword arguments": Case(keywords, reentrant=False),
    "several outputs": Case(several_outputs),
    "closed-over activation": Case(closed_over),
    "nested, with dropout": Case(nested),
    "its own generator": Case(own_generator),
    "NumPy's draws": Case(from_numpy),
    "an attribute that changes": Case(assigned_before),
    "features that escape": Case(caught),
    "batch norm": Case(simply(lambda net, h: net.norm(net.norm(net.a(h)).sin()))),
    "spectral norm": Case(simply(lambda net, h: net.spectral(net.spectral(h).sin()))),
    "a buffer and its view": Case(simply(running_mean)),
    "no_grad and detach": Case(simply(without_grad)),
    "in-place ops": Case(simply(lambda net, h: net.a(h).mul_(2).relu_() * h)),
    "a custom Function": Case(simply(lambda net, h: Cube.apply(net.a(h)))),
    "stochastic depth": Case(simply(lambda net, h: h.sin() * h.new_empty(len(h), 1).bernoulli_(0.7))),
    "a branch on data": Case(simply(lambda net, h: net.a(h).sin() if h.sum() > 0 else net.b(h).cos())),
    "an overwritten output": Case(lambda net, h, wrap: wrap(lambda h: net.a(h[:, None]))(h).mul_(2)[:, 0]),
    "an overwritten argument": Case(lambda net, h, wrap: wrap(lambda h: h.mul_(2).sin())(h + 1), False),
    "outputs that share memory": Case(aliased_outputs, False),
    "slices that overlap": Case(slices(np.s_[:, :3], np.s_[:, 2:]), False),
    "slices of other rows that overlap": Case(slices(np.s_[:3, :2], np.s_[2:, 1:3]), False),
    "two halves of each row": Case(slices(np.s_[:, :1], np.s_[:, 1:])),
    "two halves of the batch": Case(slices(np.s_[2:], np.s_[:2])),
    "a tensor filled by NumPy": Case(filled_by_numpy, False),
    "vmap inside": Case(simply(lambda net, h: torch.vmap(net.a)(h.sin()).sin())),
    "a gradient hook": Case(hooked, False),
    "a gradient hook on the result": Case(hooked_result, False),
    "a view that is carried out and overwritten": Case(view_carried_out, False),
    "a view with an attribute": Case(tagged_view),
}


def critic_of(body, wrap):
    torch.manual_seed(0)
    net = Net(
        lambda net, x: net.last(body(net, net.first(x).tanh(), wrap).tanh()),
        **{name: nn.Linear(4, 4) for name in ("first", "a", "b")},
        norm=nn.BatchNorm1d(4),
        spectral=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        mean=nn.Buffer(torch.ones(4)),
        last=nn.Linear(4, 1),
    )
    return net.double()


def checkpointed(reentrant):
    return lambda block: functools.partial(checkpoint, block, use_reentrant=reentrant)


def step(critic, **options):
    real, fake = torch.linspace(-2, 2, 48, dtype=torch.float64).view(2, 6, 4).sin()
    total, stats = purepen.critic_loss(critic, None, real, fake, loss="logistic", kind="r1", key=0, **options)
    return result(total.sum(), critic.parameters()), stats.buffers


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_changes_no_result(name, reentrant):
    case = CASES[name]
    replay = recomputed.PurepenRecomputed
    with mock.patch.object(replay, "backward", side_effect=replay.backward) as backward:
        found = step(critic_of(case.body, checkpointed(reentrant and case.reentrant)))
    assert_same(found, step(critic_of(case.body, lambda block: block)))
    assert backward.called == case.honoured


def test_an_argument_that_is_overwritten_later_raises_as_under_torch():
    critic = critic_of(overwritten_later, checkpointed(False))
    for call in step, lambda critic: critic(torch.ones(6, 4, dtype=torch.float64)).sum().backward():
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            call(critic)


@pytest.mark.parametrize(
    "options", [{"method": "vmap"}, {"chunk_size": 4}, {"reduction": "none"}, {"backend": "jax"}], ids=str
)
@pytest.mark.parametrize(
    "body", [several_outputs, closed_over, nested, caught, assigned_before, overwritten_view]
)
def test_with_other_options(body, options):
    found, expected = (step(critic_of(body, wrap), **options) for wrap in (checkpointed(False), lambda f: f))
    assert_same(found, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_repeated_as_it_was(dtype, device):
    def body(net, h, wrap):
        def block(h):
            h = net.a(h).sin()
            with torch.autocast(device.type, enabled=False):
                return net.b(h.float()).sin()

        return wrap(block)(h)

    def gradients(wrap):
        critic = critic_of(body, wrap).float()
        with torch.autocast(device.type, dtype):
            value = purepen.penalty(critic, None, torch.linspace(-2, 2, 24).view(6, 4), kind="r1")
        return result(value, critic.parameters())

    found, expected = gradients(checkpointed(False)), gradients(lambda f: f)
    assert found[0] == expected[0]
    # The second derivative's terms are rounded as they are added, in another order.
    ours, theirs = (torch.cat([part.flatten() for part in side[1:]]) for side in (found, expected))
    assert (ours - theirs).norm() <= torch.finfo(dtype).eps * theirs.norm()


def test_a_function_with_one_derivative_is_still_refused():
    critic = critic_of(simply(lambda net, h: Once.apply(net.a(h))), checkpointed(False))
    with pytest.raises(ValueError, match="Once, which is marked once_differentiable"):
        step(critic)


def test_the_blocks_python_runs_once():
    calls = []
    critic = critic_of(simply(lambda net, h: calls.append(1) or net.a(h).sin()), checkpointed(False))
    purepen.penalty(critic, None, torch.ones(2, 4, dtype=torch.float64), kind="r1").backward()
    assert calls == [1]


def in_sequence(wrap):
    return lambda blocks: Net(
        lambda net, x: functools.reduce(lambda x, b: wrap(b)(x), net.body, x), body=blocks
    )


def with_hooks(blocks):
    """As a critic does that scores the features of a backbone's blocks."""
    features = []
    for block in blocks:
        block.register_forward_hook(lambda module, args, output: features.append(output))

    def run(net, x):
        in_sequence(checkpointed(False))(net.body)(x)
        return sum(features.pop() for _ in net.body)

    return Net(run, body=blocks)


SPELLINGS = {
    "reentrant": in_sequence(checkpointed(True)),
    "not reentrant": in_sequence(checkpointed(False)),
    "sequential": lambda blocks: Net(
        lambda net, x: checkpoint_sequential(net.body, len(blocks), x, use_reentrant=False), body=blocks
    ),
    "wrapper": lambda blocks: nn.Sequential(*map(checkpoint_wrapper, blocks)),
    "reentrant wrapper": lambda blocks: nn.Sequential(
        *(checkpoint_wrapper(block, CheckpointImpl.REENTRANT) for block in blocks)
    ),
    "with hooks": with_hooks,
}


@pytest.mark.filterwarnings("ignore:Please specify")
@pytest.mark.parametrize(("name", "method"), [*((name, "batch") for name in SPELLINGS), ("wrapper", "vmap")])
def test_memory_is_that_of_about_one_block(name, method):
    blocks = nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 128), nn.GELU(), nn.Linear(128, 4), nn.Tanh()) for _ in range(12))
    )
    x = torch.randn(4, 128, 4)
    plain, ours = (
        peak_of(functools.partial(purepen.penalty, critic, None, x, kind="r1", method=method), critic)
        for critic in (blocks, SPELLINGS[name](copy.deepcopy(blocks)))
    )
    assert ours < plain / 3


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_enable(reentrant):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(
        hidden_size=16, num_hidden_layers=8, num_attention_heads=2, image_size=32, patch_size=2
    )
    plain, x = Dinov2Model(config).double().train(), torch.randn(2, 3, 32, 32, dtype=torch.float64)
    (ours := copy.deepcopy(plain)).gradient_checkpointing_enable({"use_reentrant": reentrant})

    def penalty(model):
        return purepen.penalty(model, None, x, kind="r1", score=lambda out: out.last_hidden_state[..., 0])

    assert peak_of(lambda: penalty(ours), ours) < peak_of(lambda: penalty(plain), plain) * 0.75
    assert_same(*(result(penalty(model), model.parameters()) for model in (ours, plain)))


def test_a_block_with_one_derivative_is_left_to_torch():
    critic = critic_of(nested, checkpointed(False))
    critic.norm = critic.spectral = None
    twin, x = critic_of(nested, lambda block: block), torch.randn(6, 4, dtype=torch.float64)
    twin.norm = twin.spectral = None
    expected = purepen.value_and_grad(twin, None, x, kind="approx-r1", key=0)
    with mock.patch.object(recomputed.PurepenRecomputed, "forward", side_effect=AssertionError):
        for _ in range(2):  # the first call also looks inside each block
            assert_same(purepen.value_and_grad(critic, None, x, kind="approx-r1", key=0), expected)
