"""The five symptoms in docs/migration.md: the hand-written code shows each, and purepen does not."""

import copy
import weakref

import pytest
import torch
from torch import nn

import purepen
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net, mix, result, textbook

STEPS = 4


class Activations:
    """Counts how many of a layer's outputs still have their memory."""

    def __init__(self, layer):
        self._seen = []
        layer.register_forward_hook(lambda _, __, out: self._seen.append(weakref.ref(out.untyped_storage())))

    def alive(self):
        return sum(storage() is not None for storage in self._seen)


def pair(conv, channels, *size):
    """A critic, a generator and a real batch. Each network's layer 1 is an activation."""
    critic = nn.Sequential(conv(channels, 4, 3), nn.Tanh(), conv(4, 1, size[0] - 2), nn.Flatten())
    generator = nn.Sequential(conv(channels, 4, 1), nn.Tanh(), conv(4, channels, 1))
    return critic.double(), generator.double(), torch.randn(3, channels, *size, dtype=torch.float64)


def hand_written(critic, real, fake, *args, alpha=None):
    """The usual recipe, in which nothing detaches `fake`."""
    x = mix(real, fake, torch.rand(len(real)) if alpha is None else alpha).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(x, *args).sum(), x, create_graph=True)
    return ((gradient.flatten(1).norm(dim=1) - 1) ** 2).mean()


def pure(critic, real, fake, *args, alpha=None):
    return purepen.penalty(critic, None, real, fake, args=args, alpha=alpha)


def test_1_retain_graph_keeps_every_step_s_activations():
    def live(penalty, **backward):
        critic, generator, real = pair(nn.Conv2d, 3, 4, 4)
        watched, log, counts = [Activations(critic[1]), Activations(generator[1])], [], []
        for _ in range(STEPS):
            log.append(penalty(critic, real, generator(torch.randn_like(real))))
            log[-1].backward(**backward)
            counts.append([activations.alive() for activations in watched])
        return counts

    assert live(hand_written, retain_graph=True) == [[1, 1], [2, 2], [3, 3], [4, 4]]
    assert live(pure) == live(pure, retain_graph=True) == [[0, 0]] * STEPS


def test_1_allow_unused_hides_a_detached_score():
    critic, _, real = pair(nn.Conv2d, 3, 4, 4)
    x = real.clone().requires_grad_()
    score = critic(x).detach().requires_grad_()
    assert torch.autograd.grad(score.sum(), x, create_graph=True, allow_unused=True) == (None,)

    with pytest.raises(ValueError, match="stray detach"):
        purepen.penalty(lambda critic, x: critic(x).detach().requires_grad_(), critic, real, -real)


def test_2_a_skipped_update_never_frees_its_graph():
    def live(penalty):
        body, generator, real = pair(nn.Conv3d, 1, 4, 4, 4)
        critic = Net(lambda net, x, labels: net.body(x), body=body)
        watched, log, counts = Activations(body[1]), [], []
        for too_accurate in (False, True, True, False):
            log.append(penalty(critic, real, generator(torch.randn_like(real)).detach(), None))
            if not too_accurate:
                log[-1].backward()
            counts.append(watched.alive())
        return counts

    assert live(hand_written) == [0, 1, 2, 2]
    assert live(pure) == [0] * STEPS


def test_3_backward_through_the_generator_s_graph_a_second_time():
    critic, generator, real = pair(nn.Conv1d, 80, 6)
    alpha = torch.rand(3, dtype=torch.float64)

    def train(penalty):
        critic.zero_grad()
        fake = generator(torch.ones_like(real))
        critic.requires_grad_(False)
        (-critic(fake).mean()).backward()
        generator.zero_grad()
        critic[2].requires_grad_(True)
        return result(penalty(critic, real, fake, alpha=alpha), critic.parameters())

    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        train(hand_written)

    expected = train(lambda *inputs, alpha: textbook(*inputs, alpha))
    assert_same(train(pure), expected)
    assert all(parameter.grad is None for parameter in (*generator.parameters(), *critic[0].parameters()))
    assert [parameter.requires_grad for parameter in critic.parameters()] == [False, False, True, True]


def test_4_a_running_total_keeps_each_step_s_history():
    def history(penalty, *, backward):
        """The live activations, and the kinds of node that the total can reach."""
        critic, generator, real = pair(nn.Conv2d, 3, 4, 4)
        watched, total = Activations(critic[1]), 0
        for _ in range(STEPS):
            loss = penalty(critic, real, generator(torch.randn_like(real)))
            if backward:
                loss.backward()
            total += loss
        waiting, reached = [total.grad_fn], set()
        while waiting:
            fresh = {parent for parent, _ in waiting.pop().next_functions} - reached - {None}
            reached |= fresh
            waiting += fresh
        return watched.alive(), [node.name() for node in reached]

    assert history(hand_written, backward=False)[0] == STEPS
    assert history(pure, backward=False)[0] == 0

    # backward() frees the activations, but not the nodes: here both networks' Tanh, for each step.
    assert history(hand_written, backward=True)[1].count("TanhBackward0") == 2 * STEPS
    nodes = history(pure, backward=True)[1]
    assert not any("Tanh" in name for name in nodes)
    assert len(nodes) <= 4 + 2 * STEPS  # the critic's parameters; an addition and a penalty for each step


def test_5_an_optimiser_step_before_backward():
    def one_sided(critic, real, fake, alpha):
        x = mix(real, fake.detach(), alpha).requires_grad_()
        (gradient,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        return (gradient.flatten(1).norm(dim=1) - 1).relu().mean()

    def step_in_between(critic, penalty):
        optimiser = torch.optim.SGD(critic.parameters(), lr=0.1)
        critic(real).mean().backward()
        value = penalty(critic, real, fake, alpha)
        optimiser.step()
        optimiser.zero_grad()
        return result(value, critic.parameters())

    def pure_one_sided(critic, real, fake, alpha):
        return purepen.penalty(critic, None, real, fake, kind="linear-lp", alpha=alpha)

    critic, generator, real = pair(nn.Conv2d, 3, 4, 4)
    nn.init.normal_(critic[2].weight)
    fake, alpha = generator(real), torch.rand(3, dtype=torch.float64)
    first, second = copy.deepcopy(critic), copy.deepcopy(critic)
    expected = result(one_sided(critic, real, fake, alpha), critic.parameters())
    assert expected[0] > 0

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step_in_between(first, one_sided)
    assert_same(step_in_between(second, pure_one_sided), expected)
