"""`compile=True` notices each change in the Python that a critic reads, and no other."""

import contextlib
import dataclasses
import sys
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purepen
from tests.torch.compiled.compare import assert_as_eager, training_run
from tests.torch.critics.harness import Net

pytestmark = pytest.mark.usefixtures("graphs")

GAIN = STRENGTH = 1.0
SETTINGS = types.SimpleNamespace(gains={"last": [1.0]})


def last_gain():
    return SETTINGS.gains["last"][0]


class Strengthened(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * ctx.saved_tensors[0] ** 2 * g * STRENGTH * Strengthened.strength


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
        self.slotted, self.numpy_gain = Child(), np.sqrt(2)
        self.slotted.gain = first.bias.gain = 1.0

    def forward(self, x):
        x = Strengthened.apply((x + self.offsets).sin()) * torch.as_tensor(self.table, device=x.device)
        x = x * self.slotted.gain * self.body[0].bias.gain
        x = x * self.numpy_gain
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
    "a Function's class attribute": lambda critic, patch: patch.setattr(Strengthened, "strength", 0.2),
    "a NumPy float": lambda critic, patch: patch.setattr(critic, "numpy_gain", np.sqrt(3)),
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
    except UserWarning as error:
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


@pytest.mark.parametrize(
    ("name", "numbers", "options"),
    [
        ("wgan-gp", {"target": [1, 0.5, 0, 2], "eps": [0, 0.1, 0.2, 0]}, {}),
        ("r1", {"power": [2, 1, 3, 2.5]}, {"reduction": "none"}),
        ("wgan-lp", {"target": [0.1, 0.2, 0.3, 0]}, {"chunk_size": 1}),
        ("dragan", {"noise": [0.5, 0.4, 0.3, 0.2]}, {}),
        ("approx-r1", {"noise": [0.5, 0.4, 0.3, 0.2]}, {}),
    ],
    ids=str,
)
def test_an_annealed_kind_compiles_only_once_more(name, numbers, options, graphs):
    critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    counts = []
    for step in range(4):
        kind = purepen.Kind.named(name, **{field: values[step] for field, values in numbers.items()})
        assert_as_eager(critic, None, critic.parameters(), kind=kind, key=step, **options)
        counts.append(len(graphs))
    assert counts[1:] == [2 * counts[0]] * 3


class Quiet(warnings.catch_warnings):
    def __enter__(self):
        super().__enter__()
        warnings.simplefilter("ignore")


def test_numpys_floats_as_in_stylegan(graphs):
    """A constant one may be branched on, and one that changes becomes an input."""

    def forward(net, x):
        with Quiet():
            gain = float(net.gain * np.sqrt(0.5))
        return net.layer(x * gain if gain != 1 else x).sin() * net.fade

    critic = Net(forward, layer=nn.Linear(3, 1))
    critic.gain = np.sqrt(3)
    for critic.fade in np.linspace(0.1, 1, 4):
        assert_as_eager(critic, None, critic.parameters())
    assert len(graphs) == 2


WRITES = {
    "foreach": lambda net, x: torch._foreach_add_([net.mean, net.scale], 0.1),
    "through data": lambda net, x: net.mean.data.lerp_(x.detach().mean(0), 0.1),
    "an aten op on a view": lambda net, x: torch.ops.aten.mul_.Scalar(net.scale[1:], 1.1),
    "out": lambda net, x: torch.add(net.mean, 0.1, out=net.mean),
    "batch norm's op": lambda net, x: torch.batch_norm(
        x, None, None, net.mean, net.scale, True, 0.1, 1, False
    ),
}


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_to_a_buffer_happens_once_a_pass(write, graphs):
    def forward(net, x):
        write(net, x)
        return net.layer((x - net.mean) * net.scale.clone()).sin()

    def run(compile):
        net = Net(forward, layer=nn.Linear(3, 1))
        net.mean, net.scale = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.ones(3))
        return training_run(net, compile=compile, kind="r1")

    assert_close(run(True), run(False))
    assert len(graphs) == 1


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
