"""`compile="reduce-overhead"` gives the eager run. On a CPU the graphs are a stand-in's."""

import collections
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import purepen
from purepen._torch import arrays
from purepen._torch.compiled import cuda_graphs, program
from tests.torch.compiled.compare import Critic, assert_as_eager, training_run
from tests.torch.compiled.stand_in import Cuda

MODE = "reduce-overhead"


@pytest.fixture(autouse=True)
def counts(device, monkeypatch):
    """Of the captures and the replays."""
    counts = collections.Counter()

    def count(name, method):
        original = getattr(cuda_graphs._Graph, method)
        monkeypatch.setattr(
            cuda_graphs._Graph, method, lambda *args: counts.update([name]) or original(*args)
        )

    count("captures", "__init__"), count("replays", "replay")
    monkeypatch.setattr(cuda_graphs, "_graphs", collections.OrderedDict())
    if device.type != "cuda":
        monkeypatch.setattr(cuda_graphs, "cuda", Cuda())
        monkeypatch.setattr(program, "GRAPHED_ON", "cpu")
    return counts


def stateful():
    critic = Critic()
    critic.rest.insert(0, nn.BatchNorm1d(8))
    return critic


def assert_same_run(critic, **options):
    twin = copy.deepcopy(critic)
    found, expected = (
        training_run(critic, compile=MODE, **options),
        training_run(twin, compile=False, **options),
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
@pytest.mark.parametrize("options", [{}, {"key": 3, "kind": "dragan"}], ids=str)
def test_state_and_draws(options, counts, graphs):
    assert_same_run(stateful(), rows=[5] * 5, **options)
    assert counts == {"captures": 1, "replays": 3}


def test_inductor_on_a_convolution_in_a_real_graph(device, counts):
    if device.type != "cuda":
        pytest.skip("the stand-in cannot see Inductor's kernels")
    body = (
        nn.Conv2d(4, 8, 3, 2, 1),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(32, 1),
    )
    assert_same_run(nn.Sequential(nn.Linear(3, 64), nn.Unflatten(1, (4, 4, 4)), *body), rows=[5] * 5)
    assert counts == {"captures": 1, "replays": 3}


def moved(layer):
    layer.weight.data = 2 * layer.weight.data


def replaced(layer):
    layer.weight = nn.Parameter(2 * layer.weight.detach())


@pytest.mark.parametrize("change", [moved, replaced])
def test_a_parameter_that_moves(change, counts, graphs):
    assert_same_run(Critic(), rows=[5] * 6, between=lambda critic, step: step == 3 and change(critic.rest[2]))
    assert counts == {"captures": 2, "replays": 2}


def test_changing_sizes(counts, graphs):
    assert_same_run(Critic(), rows=[5, 4, 6, 4, 6, 4, 6, 4, 7])
    assert counts == {"captures": 2, "replays": 3}


def test_results_outlive_later_calls_before_one_backward(counts, graphs):
    def run(compile):
        found = [
            purepen.critic_loss(critic, None, *pair, kind="r1", compile=compile)
            for pair in data
            for critic in critics
        ]
        gradients = torch.autograd.grad(sum(total for total, _ in found), list(critics.parameters()))
        return [(total, stats[:5]) for total, stats in found], gradients

    critics = nn.ModuleList(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)) for _ in range(2))
    data = torch.randn(4, 2, 5, 3)
    assert_close(run(MODE), run(False))
    assert counts == {"captures": 2, "replays": 4}


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_inputs_that_are_strided_or_expanded(reduction, counts, graphs):
    critic = Critic().eval()
    for step in range(4):
        real, shift = torch.randn(6, 7)[1:, ::3], torch.randn(3).expand(5, 3)
        options = {"kwargs": {"shift": shift}, "weight": step + 1.0, "reduction": reduction}
        assert_as_eager(critic, None, critic.parameters(), real, -real, mode=MODE, **options)
    assert counts["replays"] >= 2


def test_within_the_users_own_capture_the_kernels_are_just_launched(counts, graphs, monkeypatch):
    critic, x = Critic().eval(), torch.randn(5, 3)
    expected = [purepen.penalty(critic, None, x, kind="r1", compile=MODE) for _ in range(3)]
    monkeypatch.setattr(arrays, "is_capturing", lambda device: True)
    assert_close([purepen.penalty(critic, None, x, kind="r1", compile=MODE) for _ in range(3)], expected)
    assert counts == {"captures": 1, "replays": 1}


def test_graphs_are_bounded_and_captures_grow_rare(counts, device, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_GRAPHS", 2)
    code = cuda_graphs.Graphed(lambda x: [2 * x], make_fx(lambda: None)(), device)
    for size in [1, 2, 3] * 200:
        assert_close(code(x := torch.randn(size)), [2 * x])
    assert len(cuda_graphs._graphs) == 2
    assert counts["captures"] < 20


def test_a_graph_keeps_no_parameter_alive(device, counts):
    code = cuda_graphs.Graphed(lambda w: [w.detach().sin()], make_fx(lambda: None)(), device)
    weight = nn.Parameter(torch.ones(3))
    code(weight), code(weight)
    reference, weight = weakref.ref(weight), None
    gc.collect()
    assert (reference(), counts["captures"]) == (None, 1)


def test_code_that_waits_for_the_device_is_not_captured(counts, device):
    def waits(x):
        x.sum().item() if x.is_cuda else cuda_graphs.cuda.wait()
        return [2 * x]

    code, x = cuda_graphs.Graphed(waits, make_fx(lambda: None)(), device), torch.ones(3)
    with pytest.warns(UserWarning, match="no CUDA graph") as said:
        assert_close([code(x) for _ in range(4)], [[2 * x]] * 4)
    assert (len(said), counts, cuda_graphs.cuda.get_sync_debug_mode()) == (1, {}, 0)


@pytest.mark.parametrize(
    ("fn", "varies"),
    [
        (lambda: torch.ones((), device="cpu"), False),
        (lambda: torch.rand((), device="cpu"), True),
        (lambda: torch.arange(3, device="cpu"), True),
        (lambda x: x, True),
    ],
    ids=["a constant", "a draw", "an array", "an input"],
)
def test_what_a_graph_would_freeze_of_the_cpus(fn, varies):
    traced = make_fx(fn, tracing_mode="fake")(*[torch.ones((), device="cpu")] * fn.__code__.co_argcount)
    assert cuda_graphs.Graphed(fn, traced, torch.device("cuda", 0))._uses_host == varies


def test_another_mode_is_refused():
    with pytest.raises(ValueError, match=r'"reduce-overhead"; got .max-autotune'):
        purepen.penalty(nn.Linear(3, 1), None, torch.ones(2, 3), kind="r1", compile="max-autotune")
