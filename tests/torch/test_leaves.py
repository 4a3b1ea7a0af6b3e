"""A tensor that is carried out of a call keeps its value. Its gradient is right, or it raises."""

import pytest
import torch
from torch import nn

import purepen
from tests.torch.critics.checks import assert_same, right_or_raises
from tests.torch.routes import by_hand, data


def spied_on(layer):
    critic, caught = nn.Sequential(nn.Linear(4, 5), nn.LeakyReLU(0.2), nn.Linear(5, 1)).double(), []
    critic[layer].register_forward_hook(lambda module, args, output: caught.append(output))
    return critic, caught


@pytest.mark.parametrize("layer", [0, 1, 2])
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"backend": "jax"}], ids=str)
def test_backward_through_a_hook_s_features_is_right_or_raises(options, layer):
    (critic, caught), batches = spied_on(layer), (data(), data())
    total, _ = purepen.critic_loss(critic, None, *batches, kind="r1", **options)
    for features, x in zip(list(caught), batches, strict=True):
        expected = critic[: layer + 1](x)
        assert_same(features, expected)
        with right_or_raises():
            assert_same(
                *(
                    torch.autograd.grad(h.square().sum(), critic[0].weight, retain_graph=True)
                    for h in (features, expected)
                )
            )
    total.sum().backward()


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_backward_through_a_chunk_s_features_raises(layer):
    critic, caught = spied_on(layer)
    purepen.critic_loss(critic, None, data(), data(), kind="r1", chunk_size=4)
    features = [tensor for tensor in caught if tensor.requires_grad]
    assert features
    for tensor in features:
        with pytest.raises(RuntimeError, match="stored this tensor during a purepen call"):
            tensor.square().mean().backward()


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
