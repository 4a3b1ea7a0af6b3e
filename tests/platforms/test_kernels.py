"""Fused kernels where one derivative is enough, and launches that fit a GPU's limits."""

import copy
import functools
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import purepen
from purepen._core import attention
from purepen._torch.attempt import Attempt
from purepen._torch.compat import private
from purepen._torch.forward.recurrent import layer_by_layer
from tests.platforms.spy import Spy
from tests.torch.critics.harness import Net, result


def attending(net, x):
    return F.scaled_dot_product_attention(*net.layer(x)[:, None].chunk(3, -1)).mean((1, 2, 3))


def recurrent(net, x):
    net.layer.flatten_parameters()
    return net.layer(x)[0].mean((1, 2))


FUSED = {
    "attention": lambda: Net(attending, layer=nn.Linear(16, 48)),
    "transformer": lambda: Net(
        lambda net, x: net.layer(x).square().mean((1, 2)),
        layer=nn.TransformerEncoderLayer(16, 2, 8, 0.0, batch_first=True),
    ),
    "lstm": lambda: Net(recurrent, layer=nn.LSTM(16, 8, 2, batch_first=True)),
}
FUSED_NAMES = ("_attention", "mkldnn_rnn", "cudnn_rnn")
ONCE = {
    "approx-r1": lambda critic, x: purepen.penalty(
        critic, None, x, kind=purepen.Kind.named("approx-r1", noise=0.1)
    ),
    "no penalty": lambda critic, x: purepen.critic_loss(critic, None, x, x, kind=None)[0],
    "beside a penalty": lambda critic, x: purepen.critic_loss(critic, None, x, x)[0],
    "each sample": lambda critic, x: purepen.critic_loss(critic, None, x, x, kind=None, reduction="none")[0],
}


@pytest.mark.parametrize("call", ONCE)
@pytest.mark.parametrize("name", FUSED)
def test_a_pass_with_one_derivative_runs_the_users_kernels(name, call, device):
    dtype = torch.float32 if name == "lstm" else torch.bfloat16
    critic, x = FUSED[name]().to(device, dtype), torch.randn(2, 32, 16, device=device, dtype=dtype)
    with Spy() as theirs:
        critic(x).sum().backward()
    with Spy() as ours:
        ONCE[call](critic, x).sum().backward()
    found, expected = (spy.names(*FUSED_NAMES) - spy.names("flatten_weight") for spy in (ours, theirs))
    assert len(expected) >= 2
    assert found == expected


@pytest.mark.parametrize("compile", [False, True])
def test_the_loss_through_fused_kernels_is_the_hand_written_one(compile, device):
    lstm = nn.LSTM(16, 16, batch_first=True)
    critic = Net(lambda net, x: attending(net, net.lstm(x)[0]), lstm=lstm, layer=nn.Linear(16, 48)).to(device)
    real, fake = torch.randn(2, 2, 2, 16, device=device)
    twin = copy.deepcopy(critic).to(device)  # which packs its weights for cuDNN again
    total, _ = purepen.critic_loss(critic.eval(), None, real, fake, kind=None, compile=compile)
    expected = result(twin(fake).mean() - twin(real).mean(), twin.parameters())
    assert_close(result(total, critic.parameters()), expected)


@pytest.mark.parametrize("kind", [None, "approx-r1"])
def test_a_critic_that_differentiates_its_attention_gets_a_second_derivative(kind, device):
    def normalised(net, x):
        scores = attending(net, F.dropout(x, 0.1))
        return scores / (1 + torch.autograd.grad(scores.sum(), x, create_graph=True)[0].norm(dim=(1, 2)))

    critic = Net(normalised, layer=nn.Linear(16, 48)).to(device, torch.float64)
    real, fake = torch.randn(2, 2, 3, 16, device=device, dtype=torch.float64)

    def total(bias):
        return purepen.critic_loss(critic, {"layer.bias": bias}, real, fake, kind=kind, key=0)[0]

    assert torch.autograd.gradcheck(total, critic.layer.bias.detach().requires_grad_(), fast_mode=True)


def flatten_as_on_a_gpu(layer):
    """The op raises if it does run, since it has no CPU kernel and these sizes are wrong."""
    assert len({weight.data_ptr() for weight in layer._flat_weights}) > 1
    with torch.no_grad():
        torch._cudnn_rnn_flatten_weight(layer._flat_weights, 4, 0, 2, 0, 0, 1, True, False)


@pytest.mark.parametrize("function", ["critic_loss", "per_sample_grads", "func.grad"])
def test_recurrent_weights_are_not_flattened_again(function, device, monkeypatch):
    critic, x = FUSED["lstm"]().to(device), torch.randn(4, 3, 16, device=device)
    expected = list(purepen.value_and_grad(critic, None, x, kind="r1")[1].values())
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten_as_on_a_gpu)
    monkeypatch.setattr(Attempt, "replaces", lambda self: True)  # as for any recurrent layer on a GPU
    if function == "func.grad":
        value = functools.partial(purepen.penalty, critic, real=x, kind="r1")
        found = torch.func.grad(value)(dict(critic.named_parameters())).values()
    elif function == "per_sample_grads":
        found = [rows.mean(0) for rows in purepen.per_sample_grads(critic, None, x, kind="r1").values()]
    else:
        found = result(purepen.critic_loss(critic, None, x, x, kind="r1")[0], critic.parameters())[1:]
    assert_close(list(found), expected)


def test_group_norm_keeps_within_the_launch_grid(device):
    layers = (
        nn.Conv1d(1, 512, 1),
        nn.Tanh(),
        nn.GroupNorm(512, 512),
        nn.Tanh(),
        nn.Conv1d(512, 1, 3),
    )
    critic = nn.Sequential(*layers).to(device, torch.float64)
    x = torch.randn(130, 1, 3, device=device, dtype=torch.float64)
    with Spy() as spy:
        found = purepen.value_and_grad(critic, None, x, kind="r1")
    groups = [args[8] for name, args in spy.calls if name == "native_group_norm_backward"]
    assert 0 < max(groups) <= 65_535 < 130 * 512
    assert_close(found, purepen.value_and_grad(critic, None, x, kind="r1", method="vmap"))


@pytest.mark.parametrize("method", ["batch", "vmap"])
def test_a_batch_longer_than_the_launch_grid(method, device):
    """A layer of each family whose rule reshapes."""
    critic = nn.Sequential(
        *(nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool1d(2, 1), nn.AdaptiveAvgPool1d(3)),
        *(nn.LayerNorm(3), nn.Softmax(1), nn.MaxPool1d(2), nn.Flatten(), nn.LeakyReLU(), nn.Linear(4, 1)),
    ).to(device, torch.float64)
    x = torch.randn(7, 2, 5, device=device, dtype=torch.float64)
    repeated = purepen.value_and_grad(critic, None, x.repeat(10_000, 1, 1), kind="r1", method=method)
    assert_close(repeated, purepen.value_and_grad(critic, None, x, kind="r1"))


def test_attention_over_more_heads_than_the_launch_grid(device, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 1)
    critic = Net(
        lambda net, x: F.scaled_dot_product_attention(net.layer(x), x, x).mean((1, 2, 3)),
        layer=nn.Linear(8, 8),
    )
    x = torch.randn(1, 2, 3, 8, device=device)
    with Spy() as spy:
        found = purepen.value_and_grad(
            critic.to(device), None, x.repeat(1, 2**15, 1, 1), kind="r1", method="vmap"
        )
    assert not spy.names("_attention")
    assert_close(found[0] * 2**15, purepen.penalty(critic, None, x, kind="r1"))


def test_cudnn_is_not_offered_attention_that_gets_two_cotangents(device, monkeypatch):
    """Its backward plan is cached without the cotangent's layout, which a rule sees to only on its node."""
    offered, choose = [], private.has_fused_attention

    def noting(*args, **kwargs):
        offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return choose(*args, **kwargs)

    critic, x = FUSED["attention"]().to(device), torch.randn(2, 600, 16, device=device)
    monkeypatch.setattr(private, "has_fused_attention", noting)
    with Spy() as spy:
        purepen.penalty(critic, None, x, kind="r1", method="vmap")
    assert (set(offered), torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)
    assert spy.names("_attention")
    assert not spy.names("cudnn_attention")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("layer", "op"), [(nn.GRU, torch.gru), (nn.LSTM, torch.lstm)])
def test_one_layer_at_a_time_is_the_whole_stack(layer, op, packed):
    """On a CPU, where the stack draws its dropout from the generator too."""
    stack, x = layer(3, 4, 3, dropout=0.5, bidirectional=True).double(), torch.randn(5, 2, 3).double()
    state = torch.randn(2, 6, 2, 4).double()
    data = nn.utils.rnn.pack_padded_sequence(x, [5, 3])[:2] if packed else (x,)
    given = *data, state[0] if layer is nn.GRU else state.unbind(), list(stack.parameters()), True, 3
    settings = (True, True) if packed else (True, True, False)
    torch.manual_seed(1)
    expected = op(*given, 0.5, *settings)
    torch.manual_seed(1)
    assert_close(layer_by_layer(op, 0.5, *given, 0.0, *settings), expected)


def test_dropout_between_recurrent_layers_is_shared_by_two_passes(device):
    critic = Net(recurrent, layer=nn.GRU(4, 16, 2, dropout=0.3, batch_first=True)).to(device, torch.float64)
    x = torch.randn(256, 5, 4, device=device, dtype=torch.float64)
    exact, approximate = (purepen.penalty(critic, None, x, kind=kind) for kind in ("r1", "approx-r1"))
    assert 0.5 < approximate / exact < 2


def test_backward_passes_stay_on_the_calling_thread(device):
    """Autograd's own thread for a device numbers its nodes apart, which reorders a rank's collectives."""
    seen = []

    def critic(w, x):
        (scores := (x @ w).tanh()).register_hook(
            lambda _: seen.append((threading.get_ident(), torch._C._is_multithreading_enabled()))
        )
        return scores

    w = torch.ones(3, device=device, requires_grad=True)
    purepen.penalty(critic, w, torch.ones(2, 3, device=device), kind="r1")
    assert set(seen) == {(threading.get_ident(), False)}
    assert torch._C._is_multithreading_enabled()


@pytest.mark.parametrize(
    "layer", [nn.Hardswish, lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))]
)
def test_crosscheck_spares_the_kernels_that_round_on_cuda(layer, device):
    critic = nn.Sequential(nn.Linear(3, 4), layer(), nn.Tanh(), nn.Linear(4, 1)).to(device)
    with Spy() as spy:
        assert purepen.crosscheck(critic, None, torch.randn(5, 3, device=device), kind="r1").ok
    names = [name for name, _ in spy.calls]
    after_rehearsal = set(names[names.index("_to_copy") :])
    assert "tanh" in after_rehearsal
    assert not after_rehearsal & {"hardswish", "_weight_norm_interface"}
