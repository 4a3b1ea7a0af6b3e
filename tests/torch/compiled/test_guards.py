"""`compile=True` notices each change in the Python that a critic reads, and no other."""

import contextlib
import dataclasses
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purepen
from tests.torch.compiled.compare import assert_as_eager

pytestmark = pytest.mark.usefixtures("graphs")

GAIN = STRENGTH = 1.0
SETTINGS = types.SimpleNamespace(gains={"last": [1.0]})


def last_gain():
    return SETTINGS.gains["last"][0]


class Strengthened(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g * STRENGTH


class Slotted:
    __slots__ = ("gain",)


class Child(Slotted):
    pass


class Critic(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        first = nn.utils.spectral_norm(nn.Linear(3, 8))
        self.body = nn.Sequential(first, nn.LeakyReLU(0.2), nn.Dropout(), nn.Linear(8, 1))
        self.fade, self.offsets, self.table, self.log = 0.5, torch.zeros(3), np.ones(3, np.float32), []
        self.slotted = Child()
        self.slotted.gain = first.bias.gain = 1.0

    def forward(self, x):
        x = Strengthened.apply((x + self.offsets).sin()) * torch.as_tensor(self.table, device=x.device)
        x = x * self.slotted.gain * self.body[0].bias.gain
        return self.body(x) ** self.power * self.fade * GAIN * last_gain()


def test_new_values_keys_weights_and_twins_do_not_compile_again(graphs):
    for step in range(3):
        critic = Critic()
        critic.offsets += step
        critic.log.append(step)
        assert_as_eager(critic, None, critic.parameters(), key=step, weight=step + 1)
    assert len(graphs) == 1


CHANGES = {
    "an attribute": lambda critic, patch: patch.setattr(critic, "fade", 0.9),
    "a layer's setting": lambda critic, patch: patch.setattr(critic.body[1], "negative_slope", 0.6),
    "a class attribute": lambda critic, patch: patch.setattr(Critic, "power", 2),
    "a global": lambda critic, patch: patch.setitem(globals(), "GAIN", 3.0),
    "deep in a helper's global": lambda critic, patch: patch.setitem(SETTINGS.gains, "last", [2.0]),
    "a replaced helper": lambda critic, patch: patch.setitem(globals(), "last_gain", lambda: 4.0),
    "a global that a backward reads": lambda critic, patch: patch.setitem(globals(), "STRENGTH", 3.0),
    "a parameter's attribute": lambda critic, patch: patch.setattr(critic.body[0].bias, "gain", 2.0),
    "a slot": lambda critic, patch: patch.setattr(critic.slotted, "gain", 2.0),
    "a plain tensor": lambda critic, patch: patch.setattr(critic, "offsets", torch.ones(3)),
    "an array, in place": lambda critic, patch: critic.table.fill(2),
    "the mode": lambda critic, patch: critic.eval(),
    "a layer": lambda critic, patch: critic.body.insert(1, nn.Tanh()),
    "a hook": lambda critic, patch: critic.body.register_forward_hook(lambda module, x, y: 2 * y),
    "a frozen parameter": lambda critic, patch: critic.body[3].weight.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_python_state_is_noticed(change, monkeypatch):
    critic = Critic()
    for _ in range(2):
        assert_as_eager(critic, None, critic.parameters())
    CHANGES[change](critic, monkeypatch)
    assert_as_eager(critic, None, critic.parameters())


@dataclasses.dataclass
class Gains:
    first_gain: float = 1.0


@contextlib.contextmanager
def unless_dynamo_lacks(feature):
    try:
        yield
    except purepen.UnsupportedCritic as error:
        if feature not in str(error):
            raise
        pytest.skip(f"this torch cannot follow {feature}, and the call says so")


def test_an_attribute_in_a_pattern_is_noticed():
    stage, w = types.SimpleNamespace(number=0), torch.randn(3, requires_grad=True)

    def critic(w, x):
        match stage:
            case types.SimpleNamespace(number=0):
                return x @ w
        return 2 * x @ w

    with unless_dynamo_lacks("MATCH_CLASS"):
        for stage.number in (0, 0, 1):
            assert_as_eager(critic, w, [w])


def test_state_that_no_name_in_the_critic_leads_to_is_noticed(monkeypatch):
    config, gains, w = types.ModuleType("settings_of_a_user"), Gains(), torch.randn(3, requires_grad=True)
    monkeypatch.setitem(sys.modules, config.__name__, config)

    def critic(w, x):
        from settings_of_a_user import FADE

        return x @ w * FADE * dataclasses.astuple(gains)[0]

    with unless_dynamo_lacks("deepcopy"):
        for config.FADE, gains.first_gain in [(1.0, 1.0), (0.5, 1.0), (0.5, 3.0)]:
            assert_as_eager(critic, w, [w])


def test_a_new_closure_at_each_step_is_noticed_but_compiled_once(graphs):
    critic, scale = Critic(), torch.randn(3, requires_grad=True)
    for gain in (1.0, 1.0, 2.0, 1.0):
        assert_as_eager(lambda _, x, gain=gain: critic(x * scale) * gain, None, [scale, *critic.parameters()])
    assert len(graphs) == 2


def test_a_number_that_keeps_changing_earns_one_warning_that_names_it():
    critic = Critic()
    with pytest.warns(UserWarning, match="keeps compiling.*fade") as warnings:  # noqa: PT031
        for step in range(6):
            critic.fade = step / 10
            assert_as_eager(critic, None, critic.parameters())
    assert len(warnings) == 1


class Meter:
    def __init__(self):
        self.mean, self.count, self.calls, self.log = torch.zeros(()), torch.zeros(()), 0, []


def test_what_the_users_code_changes_advances_as_in_an_eager_call():
    def run(compile):
        torch.manual_seed(0)
        critic, meter = nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 1))), Meter()
        critic.steps = 0

        def count(module, x, y):
            module.steps += 1
            meter.log.append(y.detach())

        def extra(real, fake):
            meter.mean = 0.5 * meter.mean + 0.5 * real.detach().mean()
            meter.count.add_(1)
            meter.calls += 1
            return (fake - meter.mean).square().mean() * meter.count

        critic.register_forward_hook(count)
        for data in torch.randn(4, 2, 5, 3):
            purepen.critic_loss(critic, None, *data, kind="r1", extra=extra, compile=compile)[0].backward()
        return vars(meter), critic.steps, critic.state_dict(), [p.grad for p in critic.parameters()]

    assert_close(run(True), run(False))
