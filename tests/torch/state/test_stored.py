"""A differentiable tensor that the critic stores on itself trains it, or something raises."""

import contextlib
import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import purepen
from tests.core.routes import draw, input_gradient
from tests.torch.critics.checks import assert_same, right_or_raises
from tests.torch.critics.harness import Net
from tests.torch.rules.compare import as_if_large

ROUTES = [{}, {"chunk_size": 4}, {"method": "vmap"}, {"compile": True}, {"backend": "jax"}]
every_route = pytest.mark.parametrize("options", ROUTES, ids=str)
pytestmark = pytest.mark.usefixtures("graphs")


class Critic(nn.Module):
    def __init__(self, keep, *, in_a_list=False):
        super().__init__()
        self.score, self.gate, self.keep = nn.Linear(3, 1).double(), nn.Linear(3, 2).double(), keep
        self.in_a_list, self.aux = in_a_list, []

    def forward(self, x):
        kept = self.keep(self.gate(x).square())
        if self.in_a_list:
            self.aux.append(kept)
        else:
            self.aux = [kept]
        return self.score(x.tanh())


CALLS = {
    "critic_loss": lambda D, **options: purepen.critic_loss(D, None, *draw(2, 6, 3), kind="r1", **options)[0],
    "gradient_loss": lambda D, **options: purepen.gradient_loss(
        D, None, draw(6, 3), loss=lambda _, g: g.square().mean(), **options
    )[0],
}


def by_hand(call, critic):
    if call == "gradient_loss":
        return input_gradient(critic, draw(6, 3))[1].square().mean()
    real, fake = draw(2, 6, 3)
    scores, gradient = input_gradient(critic, real)
    return critic(fake).mean() - scores.mean() + gradient.square().sum(1).mean()


@every_route
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("in_a_list", [False, True])
def test_it_is_the_one_stored_and_its_gradient_is_right_or_raises(call, in_a_list, options):
    critic = Critic(torch.mean, in_a_list=in_a_list)
    twin = copy.deepcopy(critic)
    torch.manual_seed(0)
    total = CALLS[call](critic, **options)
    torch.manual_seed(0)
    (by_hand(call, twin) + sum(twin.aux)).backward()
    assert_same(critic.aux, twin.aux)
    with right_or_raises():
        (total + sum(critic.aux)).backward()
        assert_same(*([p.grad for p in model.parameters()] for model in (critic, twin)))


def test_under_compile_autograd_grad_does_not_skip_it():
    critic = Critic(torch.mean)
    total = CALLS["critic_loss"](critic, compile=True)
    with pytest.raises(RuntimeError, match="stored this tensor"):
        torch.autograd.grad(total + critic.aux[0], list(critic.parameters()), allow_unused=True)


@every_route
def test_one_that_is_detached_or_returned_or_only_validated_is_fine(options):
    CALLS["critic_loss"](logging := Critic(lambda t: t.mean().detach()), **options).backward()
    assert logging.aux[0].item() > 0
    critic, returned = Critic(torch.mean), {"score": lambda out: out[0], "extra": lambda real, fake: fake[1]}
    total, _ = purepen.critic_loss(
        lambda D, x: (D(x), D.aux[0]), critic, *draw(2, 6, 3), kind="r1", **returned, **options
    )
    total.backward()
    assert critic.gate.weight.grad.any()
    with torch.no_grad():
        CALLS["critic_loss"](critic, **options)
    assert not critic.aux[0].requires_grad or options == {"backend": "jax"}  # which records a graph


@pytest.mark.parametrize(
    "options", [{}, {"compile": True}, {"reduction": "none"}, {"backend": "jax"}], ids=str
)
@pytest.mark.parametrize("in_a_list", [False, True])
def test_extra_reads_it_from_the_critic(in_a_list, options):
    critic, (real, fake) = Critic(torch.mean, in_a_list=in_a_list), draw(2, 6, 3)
    twin = copy.deepcopy(critic)
    scores, gradient = input_gradient(twin, real)
    (twin(fake).mean() - scores.mean() + gradient.square().sum(1).mean() + sum(twin.aux)).backward()
    total, _ = purepen.critic_loss(
        critic, None, real, fake, kind="r1", extra=lambda *_: sum(critic.aux), **options
    )
    total.mean().backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (critic, twin)))


@pytest.mark.parametrize("kind", ["r1", "zero-gp"])
@pytest.mark.parametrize("reader", ["extra", "loss"])
def test_it_outlives_the_first_backward_pass_of_a_large_critic(kind, reader):
    """That pass frees the graph of a piecewise-linear critic, unless someone may still need it."""

    class Rectifying(nn.Linear):
        def forward(self, x):
            self.aux.append((hidden := super().forward(x).relu()).square().mean())
            return hidden.sum(1)

    critic, (real, fake) = Rectifying(3, 4).double(), draw(2, 6, 3)
    critic.aux, alpha = [], torch.full([6], 0.5).double()
    twin = copy.deepcopy(critic)
    scores, gradient = input_gradient(twin, real if kind == "r1" else (real + fake) / 2)
    scores = scores if kind == "r1" else twin(real)
    (twin(fake).mean() - scores.mean() + gradient.square().sum(1).mean() + sum(twin.aux)).backward()
    readers = {
        "extra": lambda *_: sum(critic.aux),
        "loss": lambda real, fake: (fake - real).mean() + sum(critic.aux),
    }
    options = {reader: readers[reader]} | ({} if kind == "r1" else {"alpha": alpha})
    with as_if_large():
        purepen.critic_loss(critic, None, real, fake, kind=kind, **options)[0].backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (critic, twin)))


@pytest.mark.parametrize("options", [{"chunk_size": 4}, {"method": "vmap"}], ids=str)
def test_where_it_cannot_the_remedy_is_named(options):
    critic = Critic(torch.mean)
    with pytest.raises(RuntimeError, match="have critic_fn return it"):
        CALLS["critic_loss"](critic, extra=lambda *_: critic.aux[0], **options)


@pytest.mark.parametrize("options", [{"chunk_size": 4}, {"method": "vmap"}], ids=str)
@pytest.mark.parametrize("place", [0, -1], ids=["the first", "the last"])
@pytest.mark.parametrize("by_hook", [False, True], ids=["in forward", "by a hook"])
def test_extra_never_trains_on_part_of_the_batch_from_an_outer_list(by_hook, place, options):
    def run(net, x):
        hidden = net.first(x)
        features.extend([] if by_hook else [hidden])
        return net.last(hidden.tanh())

    critic, features = Net(run, first=nn.Linear(3, 4), last=nn.Linear(4, 1)).double(), []
    if by_hook:
        critic.first.register_forward_hook(lambda _, __, hidden: features.append(hidden))
    with pytest.raises((RuntimeError, ValueError), match=r"critic_fn return|escaped"):
        CALLS["critic_loss"](critic, extra=lambda *_: features[place].square().mean(), **options).backward()


def test_it_cannot_lose_its_gradient_in_a_stand_in():
    critic = Critic(torch.mean)
    params = {name: 2 * tensor for name, tensor in critic.named_parameters()}
    total, _ = purepen.critic_loss(critic, params, *draw(2, 6, 3), kind="r1")
    with pytest.raises(RuntimeError, match="stored this tensor"):
        (total + critic.aux[0]).backward()


def test_a_normed_weight_is_the_call_s_own():
    """One from before the call, made while the critic was frozen, would silently give no gradient."""
    critic = nn.utils.spectral_norm(nn.Linear(3, 1)).double()
    critic.requires_grad_(False)(draw(6, 3))
    total = CALLS["critic_loss"](critic.requires_grad_())
    with pytest.raises(RuntimeError, match="a second time"):
        (total + critic.weight.square().sum()).backward()


def test_a_log_of_attached_scalars_keeps_no_activations():
    critic, log, activations = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)), [], []
    critic[1].register_forward_hook(lambda _, __, h: activations.append(weakref.ref(h.untyped_storage())))
    critic.register_forward_hook(lambda _, __, scores: log.append(scores.mean()))
    for _ in range(4):
        purepen.critic_loss(critic, None, *torch.randn(2, 1024, 64), kind="r1")[0].backward()
    assert [reference() for reference in activations[2:]] == [None] * 6


@every_route
@pytest.mark.parametrize("place", ["inside", "result"])
def test_one_from_a_checkpoint_is_right_or_raises(place, options):
    def run(net, x):
        def block(x):
            net.inside = net.first(x).tanh()
            return net.inside.sin()

        net.result = checkpoint(block, x, use_reentrant=False)
        return net.last(net.result)

    critic = Net(run, first=nn.Linear(3, 4), last=nn.Linear(4, 1)).double()
    twin = copy.deepcopy(critic)
    torch.manual_seed(0)
    is_uncompiled = options.get("compile") and torch.__version__ < "2.9"  # whose Dynamo stops at the store
    with pytest.warns(UserWarning, match="runs uncompiled") if is_uncompiled else contextlib.nullcontext():
        total = CALLS["critic_loss"](critic, **options)
    torch.manual_seed(0)
    expected = by_hand("critic_loss", twin) + getattr(twin, place).square().mean()
    assert_same(getattr(critic, place), getattr(twin, place))
    expected.backward()  # which runs the blocks again
    with right_or_raises():
        (total + getattr(critic, place).square().mean()).backward()
        assert_same(*([p.grad for p in model.parameters()] for model in (critic, twin)))
