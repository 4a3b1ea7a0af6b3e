"""Outside a call, what purepen wraps behaves as torch's own."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import purepen
from tests.torch.critics.functions import Cube, Scale
from tests.torch.critics.harness import Net


class Busy(nn.Module):
    """Uses everything that is wrapped."""

    def __init__(self):
        super().__init__()
        self.first, self.count, self.calls = nn.Linear(3, 3), nn.Buffer(torch.zeros(())), 0

    def forward(self, x):
        self.count = self.count + 1
        self.calls += 1
        return Cube.apply(checkpoint(self.first, x, use_reentrant=False))


@pytest.fixture(autouse=True)
def _after_a_call():
    purepen.penalty(lambda _, x: Busy()(x), None, torch.ones(2, 3), kind="r1")


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # Dynamo's own, for a custom Function
def test_torch_compile_still_makes_one_graph():
    module, x = Busy(), torch.randn(2, 3)
    found = torch.compile(module, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(found, module.first(x) ** 3)
    assert (module.count, module.calls) == (1, 1)


def test_a_gradient_in_compiled_code_is_still_a_graph_break():
    def slope(x):
        return torch.autograd.grad(x.sin().sum(), x)[0]

    x = torch.randn(3, requires_grad=True)
    torch.testing.assert_close(torch.compile(slope, backend="eager")(x), x.cos())


def test_export_still_sees_an_assigned_buffer():
    module = Busy()
    exported = torch.export.export(module, (torch.randn(2, 3),)).module()
    exported(torch.randn(2, 3))
    assert exported.count == 1


def test_a_module_that_is_built_during_a_call_stays_whole():
    cache = {}

    def critic(_, x):
        return cache.setdefault("layer", nn.Linear(3, 1))(x)

    purepen.penalty(critic, None, torch.ones(2, 3), kind="r1").backward()
    torch.testing.assert_close(cache["layer"].weight.grad, 2 * cache["layer"].weight)


HELD = Scale.apply


def test_a_dict_of_params_reaches_a_function_whose_apply_is_held_by_name():
    critic, x = (
        Net(lambda net, x: HELD(x, net.gain).sum(1), gain=nn.Parameter(torch.ones(2))),
        torch.ones(3, 2),
    )
    assert purepen.penalty(critic, {"gain": torch.tensor([3.0, 4.0])}, x, kind="r1") == 25
