"""What a recording holds, and when two recordings are the same program."""

import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from purepen._core.errors import UnsupportedCritic
from tests.bridge.torch_to_jax.cases.recording import Cube
from tests.bridge.torch_to_jax.compare import assert_matches_torch, normal, recorded, replayed


def test_new_data_draws_and_scalars_are_the_same_program():
    layer = nn.Linear(3, 3).double()

    def program(fade, batch=4):
        def fn(x):
            h = F.dropout(layer(x)).masked_fill(x > 9, float("nan"))
            h[x > 0] = 0.0
            return fade * h + (1 - fade) * x.lerp(h, fade) / fade - fade

        return recorded(fn, normal(batch, 3)).program

    assert program(0.25) == program(1.0)
    assert hash(program(0.25)) == hash(program(1.0))
    assert program(0.25) != program(0.25, batch=5)


def test_a_branch_on_the_data_is_followed():
    def fn(x):
        return x.sin() if x.sum() > 0 else x.cos()

    x = torch.ones(2, requires_grad=True)
    assert [step.op for step in recorded(fn, x).program.steps] == ["sin"]
    assert [step.op for step in recorded(fn, -x).program.steps] == ["cos"]


def test_ops_that_no_output_needs_are_left_out():
    def logging(x):
        torch.linalg.eigvals(x * 2.0)
        return x.sin()

    assert recorded(logging, normal(2, 2)).program == recorded(torch.sin, normal(2, 2)).program


def test_parameters_are_captured_themselves_and_constants_as_they_were():
    leaf, derived, buffer = normal(3), normal(3).exp(), torch.ones(3, dtype=torch.float64)

    def fn(x):
        return ((x + derived) * buffer + leaf) * leaf * x.detach().requires_grad_()

    x = normal(3)
    recording = recorded(fn, x)
    buffer.zero_()
    first, second, third, fourth = recording.captured
    assert first is derived
    assert third is leaf
    assert second.tolist() == [1, 1, 1]
    assert fourth.tolist() == x.tolist()
    assert not any(each.requires_grad for each in (second, fourth, *recording.outputs))


@pytest.mark.parametrize(
    ("stop", "connected"),
    [
        (torch.sign, True),
        (torch.detach, False),
        (lambda x: x.data, False),
        (torch.no_grad()(lambda x: x.view(-1)), False),
        (torch.inference_mode()(torch.exp), False),
        (lambda x: (x > 0).double(), False),
        (torch.zeros_like, False),
    ],
)
def test_connected_is_autograds_verdict(stop, connected):
    weight = normal(3)
    assert recorded(lambda x: stop(x) + weight, normal(3)).connected is connected


def test_an_untranslated_op_names_itself_and_the_line():
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(UnsupportedCritic, match=rf"aten\.linalg_eig.*test_record\.py, line {line}\)"):
        recorded(lambda x: torch.linalg.eig(x)[0].abs(), normal(2, 2))


def test_an_option_without_a_translation_is_refused():
    with pytest.raises(UnsupportedCritic, match=r"aten\.scatter_reduce"):
        recorded(lambda x: x.scatter_reduce(0, torch.tensor([0, 0]), x, "prod"), normal(2))


def test_work_on_another_thread_is_refused():
    with ThreadPoolExecutor(1) as pool, pytest.raises(UnsupportedCritic, match="another thread"):
        recorded(lambda x: x + pool.submit(torch.sin, x).result(), normal(2))


def test_an_untranslated_op_on_constants_is_left_to_torch():
    assert_matches_torch(lambda x: x * torch.linalg.eigvals(x.detach()).abs(), normal(2, 2))


def test_an_auxiliary_result_without_a_translation_is_refused():
    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.native_layer_norm(x, [3], None, None, 1e-5)[1]

    x = normal(2, 3)
    with pytest.raises(UnsupportedCritic, match=r"auxiliary result of aten\.native_layer_norm"):
        replayed(recorded(Mean.apply, x), x)


def test_dtypes_are_torchs():
    def fn(x):
        return (
            x * 0.1,
            x * torch.tensor(2.0).double(),
            x.double() + x,
            x.half() * 2,
            x.sum(dtype=torch.float64),
        )

    x = normal(3, dtype=torch.float32)
    dtypes = [result.dtype for result in replayed(recorded(fn, x), x)]
    assert dtypes == [np.float32, np.float32, np.float64, np.float32, np.float64]


def test_autocast_reaches_the_parameters_past_its_cache_and_replays_in_float32(device):
    layer, x = nn.Linear(3, 2), normal(4, 3, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        layer(x)
        recording = recorded(layer, x)
        assert torch.is_autocast_cache_enabled()
    assert recording.outputs[0].dtype == torch.bfloat16
    assert {id(tensor) for tensor in recording.captured} == {id(layer.weight), id(layer.bias)}
    np.testing.assert_allclose(replayed(recording, x)[0], layer(x).numpy(force=True), atol=1e-6)


def test_a_recording_keeps_no_activation_and_a_program_no_tensor():
    seen = []

    def fn(x):
        h = Cube.apply(x).exp()
        seen.append(weakref.ref(h))
        return h * torch.ones(3)

    gc.disable()
    try:
        recording = recorded(fn, normal(3))
        assert seen[0]() is None
    finally:
        gc.enable()
    assert not any(isinstance(leaf, torch.Tensor) for leaf in jax.tree.leaves(recording.program.steps))


def test_the_critics_own_exception_comes_through_and_ends_the_recording():
    before = torch._C._len_torch_function_stack()  # a default device is such a mode
    with pytest.raises(RuntimeError, match="size of tensor a"):
        recorded(lambda x: x + torch.ones(2), normal(3))
    assert torch.is_autocast_cache_enabled()
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() - before == 0


def test_cudnn_is_off_for_a_recurrent_layer_only():
    flags = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.gru, torch.sin):
                flags.append(torch.backends.cudnn.enabled)
            return func(*args, **(kwargs or {}))

    layer, x = nn.GRU(2, 2).double(), normal(3, 1, 2)
    with Spy():
        recorded(lambda x: torch.sin(layer(x)[0]), x)
    assert flags == [False, True]
