"""A tensor that is carried out of a call keeps its value, and refuses to be differentiated."""

import pytest
import torch
from torch import nn

import purepen
from tests.torch.critics.checks import assert_same
from tests.torch.routes import by_hand, data


def spied_on(layer):
    critic, caught = nn.Sequential(nn.Linear(4, 5), nn.LeakyReLU(0.2), nn.Linear(5, 1)).double(), []
    critic[layer].register_forward_hook(lambda module, args, output: caught.append(output))
    return critic, caught


@pytest.mark.parametrize("layer", [0, 1, 2])
@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 4}, {"reduction": "none"}, {"backend": "jax"}], ids=str
)
def test_backward_through_a_hook_s_features_raises(options, layer):
    (critic, caught), real = spied_on(layer), data()
    total, _ = purepen.critic_loss(critic, None, real, data(), kind="r1", **options)
    features = [tensor for tensor in caught if tensor.requires_grad]
    assert features
    for tensor in features:
        with pytest.raises(RuntimeError, match="escaped from a purepen call"):
            tensor.square().mean().backward()
    assert_same(features[0], critic[: layer + 1](real[: len(features[0])]))
    total.sum().backward()


def test_it_raises_for_autograd_grad_and_a_function_s_list_too():
    w, caught = torch.ones(4, dtype=torch.float64, requires_grad=True), []
    gp = purepen.penalty(lambda w, x: caught.append(x @ w) or caught[0].sin(), w, data(), kind="r1")
    with pytest.raises(RuntimeError, match="through the graph a second time"):
        torch.autograd.grad(gp + caught[0].sum(), w)


def test_a_tensor_from_before_the_call_is_not_sealed():
    critic, x = nn.Linear(4, 1).double(), data()
    gain = torch.ones(4, dtype=torch.float64, requires_grad=True)
    older = gain.exp()
    purepen.penalty(lambda D, x: D(x * older.contiguous()), critic, x, kind="r1")
    assert_same(torch.autograd.grad(older.sum(), gain), (older.detach(),))


def test_the_critic_s_own_forward_pass_still_feeds_its_hook():
    (critic, caught), x = spied_on(1), data()
    gp = purepen.penalty(critic, None, x, kind="r1")
    critic(x)
    found = torch.autograd.grad(gp + caught[-1].sum(), critic[0].weight)[0]
    assert_same(found, by_hand(critic, x)[0] + torch.autograd.grad(critic[:2](x).sum(), critic[0].weight)[0])
