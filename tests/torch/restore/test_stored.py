"""A differentiable tensor that the critic stores on itself trains it, or something raises."""

import copy
import io

import pytest
import torch
from torch import nn

import purepen
from tests.core.routes import draw, input_gradient
from tests.torch.critics.checks import assert_same, unchanged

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


@every_route
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_loss_that_nothing_used_raises(call, in_a_list, options):
    critic = Critic(torch.mean, in_a_list=in_a_list)
    with unchanged(critic), pytest.raises(ValueError, match=r"(Critic\.aux|list), and nothing used it"):
        CALLS[call](critic, **options)


def test_so_does_one_of_one_element():
    with pytest.raises(ValueError, match="nothing used it"):
        CALLS["critic_loss"](Critic(lambda t: t.mean()[None]))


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
        purepen.update_state(CALLS["critic_loss"](critic, **options))
    assert not critic.aux[0].requires_grad


@pytest.mark.parametrize("options", [{}, {"compile": True}, {"reduction": "none"}], ids=str)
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


@pytest.mark.parametrize("options", [{"chunk_size": 4}, {"method": "vmap"}, {"backend": "jax"}], ids=str)
def test_where_it_cannot_the_remedy_is_named(options):
    critic = Critic(torch.mean)
    with pytest.raises(ValueError, match="have critic_fn return it"):
        CALLS["critic_loss"](critic, extra=lambda *_: critic.aux[0], **options)


@every_route
def test_backward_through_any_other_raises(options):
    critic = Critic(torch.clone)
    purepen.update_state(total := CALLS["critic_loss"](critic, **options))
    assert critic.aux[0].shape == (6, 2)
    with pytest.raises(RuntimeError, match="return it"):
        (total + critic.aux[0].mean()).backward()


def test_the_critic_can_still_be_copied_and_saved():
    CALLS["critic_loss"](critic := Critic(torch.clone)).backward()
    torch.save(critic, io.BytesIO())
    assert_same(copy.deepcopy(critic).aux, critic.aux)
