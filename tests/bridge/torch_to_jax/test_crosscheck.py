import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import purepen


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, g):
        return g * (1 - ctx.saved_tensors[0].tanh() ** 2)


class SlightlyOff(Tanh):
    @staticmethod
    def backward(ctx, g):
        return 1.001 * Tanh.backward(ctx, g)


class Forgetful(Tanh):
    @staticmethod
    def backward(ctx, g):
        return g * (1 - ctx.saved_tensors[0].detach().tanh() ** 2)


class SlightlyForgetful(Tanh):
    """By too little for the torch backend to notice."""

    @staticmethod
    def backward(ctx, g):
        return torch.lerp(Tanh.backward(ctx, g), Forgetful.backward(ctx, g), 1e-3)


class OnlyOnce(Tanh):
    backward = staticmethod(torch.autograd.function.once_differentiable(Tanh.backward))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g


class Critic(nn.Module):
    def __init__(self, function=Tanh):
        super().__init__()
        self.first, self.last = nn.utils.spectral_norm(nn.Linear(3, 8)), nn.Linear(8, 1)
        self.drop, self.function = nn.Dropout(0.3), function

    def forward(self, x):
        hidden = Tanh.apply(self.first(x.float()))
        return self.last(self.drop(hidden + self.function.apply(2 * hidden)))


@pytest.fixture
def data():
    return torch.randn(2, 6, 3)


@pytest.mark.parametrize(
    "options", [{}, {"kind": "r1+r2", "reduction": "none"}, {"kind": "approx-r1"}], ids=str
)
def test_a_correct_critic_passes_and_is_left_as_it_was(data, options):
    critic = Critic()
    state, draws = copy.deepcopy(critic.state_dict()), torch.get_rng_state()
    report = purepen.crosscheck(critic, None, *data, **options)
    assert report.ok
    assert report.worst.error < 1e-10
    assert [row.name for row in report.rows] == ["value", "input gradients", *dict(critic.named_parameters())]
    assert all(row.name in str(report) for row in report.rows)
    torch.testing.assert_close(critic.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in critic.parameters())
    assert torch.equal(torch.get_rng_state(), draws)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("function", [SlightlyOff, Forgetful, SlightlyForgetful, OnlyOnce, StraightThrough])
def test_a_wrong_backward_fails_and_only_it_is_named(data, function):
    report = purepen.crosscheck(Critic(function), None, *data)
    assert not report.ok
    assert not report
    assert function.__name__ in str(report)
    assert "Tanh" not in str(report)


def test_a_lost_second_derivative_shows_in_the_parameters_alone(data):
    report = purepen.crosscheck(Critic(SlightlyForgetful), None, *data)
    assert [row.ok for row in report.rows[:2]] == [True, True]
    assert report.worst.name.startswith("first.")
    assert f"{report.worst.name}{list(report.worst.position)}" in str(report)


def test_a_closed_over_tensor_is_compared_too(data):
    scale = torch.randn(3, requires_grad=True)
    for function, ok in ((Tanh, True), (SlightlyForgetful, False)):
        report = purepen.crosscheck(lambda _, x, f=function: f.apply(x * scale).sum(1), None, *data)
        assert (report.rows[-1].name, report.ok) == ("other tensor 0", ok)


def test_nan_is_no_agreement(data):
    data[0, 0, 0] = torch.nan
    report = purepen.crosscheck(Critic(), None, *data)
    assert not report.ok
    assert "NaN" in str(report)


class Filtered(torch.autograd.Function):
    """As NVIDIA's ops: both directions insist on a float32 filter."""

    error = 1.0

    @staticmethod
    def forward(ctx, x, taps):
        assert taps.dtype == torch.float32
        ctx.save_for_backward(taps)
        return x * taps.to(x.dtype)

    @classmethod
    def backward(cls, ctx, g):
        assert ctx.saved_tensors[0].dtype == torch.float32
        return cls.error * Filtered.apply(g, *ctx.saved_tensors), None


class FilteredOff(Filtered):
    error = 1.001


class Insistent(nn.Module):
    """As StyleGAN's blocks: each has its own precision, and asserts it."""

    def __init__(self, inner, function=Filtered):
        super().__init__()
        self.first, self.last, self.inner, self.function = nn.Linear(3, 8), nn.Linear(8, 1), inner, function
        self.register_buffer("taps", torch.rand(8))

    def forward(self, x):
        assert x.dtype == self.taps.dtype == self.first.weight.dtype == torch.float32
        inner, weight = x.to(dtype=self.inner), self.first.weight.to(self.inner)
        hidden = self.function.apply((inner @ weight.T).tanh(), self.taps)
        assert (hidden.dtype, weight.dtype, x.dtype) == (self.inner, self.inner, torch.float32)
        return self.last(hidden.float())


@pytest.mark.parametrize("inner", [torch.float32, torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_a_critic_may_assert_its_dtypes_and_is_still_computed_in_float64(data, inner):
    report = purepen.crosscheck(Insistent(inner), None, *data)
    assert report.ok, report
    assert report.worst.error < 1e-12


@pytest.mark.parametrize("inner", [torch.float32, torch.bfloat16], ids=str)
def test_a_slightly_wrong_backward_is_named_in_a_critic_that_asserts(data, inner):
    report = purepen.crosscheck(Insistent(inner, FilteredOff), None, *data)
    assert report.rows[1].error == pytest.approx(1e-3, rel=0.01)
    assert [note.split()[1] for note in report.notes] == ["FilteredOff"]


def test_a_critic_sees_the_dtypes_that_its_own_call_would(data):
    table, seen = torch.ones(3, dtype=torch.float64), []

    def critic(params, x, labels):
        half = x.half()
        made = [
            *(x, labels, params["w"], params["h"], table, x.data, x.T, half, half.float(), half * x),
            *(half * x.sum(), half * 2, x * table, x.to(half), x.type_as(table), half.view_as(x)),
            *(
                x.type(torch.HalfTensor),
                x.type(half.type()),
                x.to("cpu", torch.bfloat16),
                half.clone().add_(x),
            ),
            *(torch.ones(2), torch.ones(2, dtype=half.dtype), half.new_zeros(2), torch.ones_like(half)),
            *(torch.as_tensor(np.ones(2)), torch.arange(2) / 2, torch.cat([half, x]), half.max(1).values),
            *(
                torch.fft.fft(x),
                torch.fft.fft(x).abs(),
                x.softmax(1, dtype=torch.float64),
                x.argmax(),
                x.double(),
            ),
        ]
        seen.append([tensor.dtype for tensor in made] + [half.type(), torch.result_type(half, x)])
        return (x.type(x.type()) @ params["w"]).tanh()

    params, labels = {"w": torch.randn(3), "h": torch.ones(1).half()}, torch.ones(6, dtype=torch.bfloat16)
    critic(params, data[0], labels)
    report = purepen.crosscheck(critic, params, *data, args=(labels,))
    assert report.worst.error < 1e-12
    assert len(seen) > 3
    assert all(found == seen[0] for found in seen)


@pytest.mark.parametrize("given", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("own", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("closed_over", [False, True])
def test_data_of_either_precision_suits_any_critic(own, given, closed_over):
    layer, (x, labels) = nn.Bilinear(3, 3, 1).to(own), torch.randn(2, 6, 3, dtype=given)

    def function(_, x, labels):
        return layer(x, labels)

    report = purepen.crosscheck(function if closed_over else layer, None, x, kind="r1", args=(labels,))
    expected = (layer.weight[0].double() @ labels.double().T).square().sum(0).mean().item()
    assert report.ok
    assert report.rows[0].torch == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize("given", [torch.float32, torch.float64], ids=str)
def test_a_cache_holds_what_the_critics_own_call_would_put_there(data, given):
    @functools.cache
    def taps(dtype):
        return torch.linspace(0, 1, 3, dtype=dtype).exp()

    layer = nn.Linear(3, 1)
    assert purepen.crosscheck(lambda D, x: D((x * taps(x.dtype)).tanh()), layer, *data.to(given)).ok
    assert taps.cache_info().currsize == 1
    torch.testing.assert_close(taps(torch.float32), taps.__wrapped__(torch.float32), rtol=0, atol=0)


def test_whatever_the_critic_keeps_from_any_pass_has_its_own_dtype(data):
    kept = []

    def critic(layer, x):
        kept.append((torch.ones(3), x.detach().half(), torch.ones(3, dtype=torch.float64)))
        return layer(x * kept[-1][0]).tanh()

    assert purepen.crosscheck(critic, nn.Linear(3, 1), *data).ok
    assert len(kept) > 3
    assert {tuple(t.dtype for t in row) for row in kept} == {(torch.float32, torch.float16, torch.float64)}


def test_a_critic_that_needs_its_own_precision_is_not_compared(data):
    def critic(layer, x):
        assert x.element_size() == 4
        return layer(x)

    report = purepen.crosscheck(critic, nn.Linear(3, 1), *data)
    assert (report.ok, report.rows) == (False, ())
    assert f"test_crosscheck.py:{critic.__code__.co_firstlineno + 1} raised AssertionError" in str(report)


def test_a_critic_that_rejects_the_data_in_any_precision_raises_its_own_error(data):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        purepen.crosscheck(nn.Linear(4, 1), None, *data.double())


def test_a_lazy_critic_is_built_in_its_own_precision(data):
    critic = nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(1))
    assert purepen.crosscheck(critic, None, *data.double()).ok
    assert {parameter.dtype for parameter in critic.parameters()} == {torch.float32}


def test_half_data_under_autocast_suits_a_layer_that_compares_dtypes(data):
    with torch.autocast(data.device.type, torch.bfloat16):
        report = purepen.crosscheck(
            nn.GRU(3, 2), None, *data.bfloat16()[:, :, None], score=lambda out: out[0]
        )
    assert report.ok, report
