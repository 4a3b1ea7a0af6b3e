"""Ctrl-C at any moment of a call leaves torch, and the critic of a pure call, as they were."""

import itertools
import sys

import pytest
import torch
from torch import nn

import purepen
from purepen._torch.compat import kernels, patches, private
from tests.torch.critics.checks import assert_same, unchanged
from tests.torch.critics.harness import Net, quietly


def interrupted(call, moment, file):
    """Whether `call` lasted until that moment. Python looks for signals as a function starts or returns."""
    events = itertools.count()

    def profile(frame, event, argument):
        counts = event in ("call", "c_return") and frame.f_code.co_filename.endswith(file)
        if counts and next(events) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(events) > moment


def settings():
    switches = torch.is_grad_enabled(), torch.is_autocast_cache_enabled(), private.in_transform()
    threads = patches.listener(), dict(private.global_pre_hooks()), private.function_modes()
    return switches, threads, kernels.count_modes(), torch.get_rng_state().tolist()


def stateful(net, x):
    net.last = x
    return net.body(x)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # interrupts of a finaliser
@pytest.mark.parametrize(
    ("options", "stride", "file"),
    [
        ({}, 3, ""),
        ({"chunk_size": 2}, 211, ""),
        ({"chunk_size": 2}, 7, "contextlib.py"),
        ({"chunk_size": 2}, 3, "kernels.py"),
        ({"method": "vmap"}, 1, ("predispatch.py", "vmap.py")),
    ],
    ids=str,
)
def test_an_interrupt_changes_nothing(options, stride, file):
    with quietly():
        layers = nn.utils.spectral_norm(nn.Linear(2, 3)), nn.Dropout(), nn.ReLU(), nn.Linear(3, 1)
    critic, (real, fake) = Net(stateful, body=nn.Sequential(*layers)), torch.randn(2, 4, 2)

    def call():
        return purepen.penalty(lambda _, x: critic(x), None, real, fake, kind="r1+r2", key=0, **options)

    expected, before = call(), settings()
    for moment in itertools.count(0, stride):
        with unchanged(critic):
            reached = interrupted(call, moment, file)
        assert settings() == before, moment
        if not reached:
            break
    assert moment > (10 if file else 1000)
    assert_same(call(), expected)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_step_leaves_the_critic_its_own_buffers():
    with quietly():
        critic, (real, fake) = nn.utils.spectral_norm(nn.Linear(2, 1)), torch.randn(2, 4, 2)

    def call():
        purepen.critic_loss(critic, None, real, fake, kind="r1", key=0, method="vmap")

    call()
    own, before = critic.weight_u, settings()
    for moment in itertools.count(0, 211):
        reached = interrupted(call, moment, "")
        assert critic.weight_u is own
        assert settings() == before, moment
        if not reached:
            break
    assert moment > 1000
