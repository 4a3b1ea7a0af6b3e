"""New code is compared with its graph, at every precision."""

import pytest
import torch
from torch import nn

import purepen
from purepen._torch.compat import dynamo
from tests.torch.compiled.compare import Critic, assert_as_eager

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.fixture
def miscompile(monkeypatch):
    """Takes what to run in place of a graph, as a function of it and the inputs."""

    def install(code):
        monkeypatch.setattr(dynamo, "inductor", lambda graph, *_: torch.no_grad()(lambda *a: code(graph, a)))

    return install


@pytest.mark.parametrize("factor", [1.02, torch.nan])
@pytest.mark.parametrize("wrong_at", [4, 6], ids=["the first size", "the second of varying ones"])
def test_miscompiled_code_is_not_used(wrong_at, factor, miscompile):
    def code(graph, inputs):
        is_wrong = any(torch.is_tensor(x) and x.shape == (wrong_at, 3) for x in inputs)
        return [(factor if is_wrong else 1) * output for output in graph(*inputs)]

    miscompile(code)
    critic = Critic()
    with pytest.warns(UserWarning, match="runs uncompiled.*rounding does not explain"):  # noqa: PT031
        for rows in (4, 5, 6):
            assert_as_eager(critic, None, critic.parameters(), *torch.randn(2, rows, 3))


def test_data_with_a_nan_leaves_the_check_to_the_next_call(miscompile):
    miscompile(lambda graph, inputs: [2 * output for output in graph(*inputs)])
    critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    assert purepen.penalty(critic, None, torch.full((4, 3), torch.nan), kind="r1", compile=True).isnan()
    with pytest.warns(UserWarning, match="runs uncompiled"):
        purepen.penalty(critic, None, torch.randn(4, 3), kind="r1", compile=True)


def kinked():
    layers = [layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers, nn.Linear(32, 1))


def test_in_half_precision_rounding_passes_and_a_fault_does_not(miscompile, device):
    def penalty(kind):
        with torch.autocast(device.type, torch.bfloat16):
            purepen.penalty(kinked(), None, *torch.randn(2, 64, 32), kind=kind, compile=True)

    miscompile(lambda graph, inputs: graph(*[t * (1 + torch.randn_like(t) / 512) for t in inputs]))
    penalty("r1")
    miscompile(lambda graph, inputs: [2 * output for output in graph(*inputs)])
    with pytest.warns(UserWarning, match="runs uncompiled"):
        penalty("r2")


@pytest.mark.parametrize("second_derivative", ["exact", "difference"])
def test_the_check_and_a_difference_run_without_tf32(second_derivative, miscompile, default_precision):
    flags, critic = [], Critic()
    miscompile(lambda graph, inputs: flags.append(torch.backends.cudnn.allow_tf32) or graph(*inputs))
    purepen.penalty(
        critic, None, torch.randn(4, 3), kind="r1", compile=True, second_derivative=second_derivative
    )
    assert [*flags, torch.backends.cudnn.allow_tf32] == [False, second_derivative == "exact", True]
