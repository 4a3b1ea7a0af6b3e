"""The Triton kernels equal the blocks and the oracle: on a GPU, or else under Triton's interpreter."""

import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import purepen
from purepen._core import attention
from purepen._torch.rules.attention import fused
from purepen._torch.rules.attention.blocks import Blocks
from tests.properties.checks import examples
from tests.properties.layers import pick
from tests.torch.critics.harness import Net, result

triton = pytest.importorskip("triton")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Each product's operand and each result is rounded once. The interpreter has no bfloat16, and keeps all
# of a float32's digits where a GPU cuts it to TF32.
BOUNDS = {torch.float16: 2e-3} | (
    {torch.float32: 1e-5} if IS_INTERPRETED else {torch.float32: 1.6e-2, torch.bfloat16: 1.6e-2}
)
LENGTHS = (1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130)


@pytest.fixture(scope="module")
def can_run(device):
    if device.type != "cuda" and not IS_INTERPRETED:
        pytest.skip("test_all_of_this_under_the_interpreter runs it")
    with mock.patch.object(fused, "allows_tf32", return_value=True):  # the references stay in full float32
        yield


runs_kernels = pytest.mark.usefixtures("can_run")


def test_all_of_this_under_the_interpreter(device, pytestconfig):
    """Triton reads that setting as it is imported, so it takes another process."""
    if device.type == "cuda" or IS_INTERPRETED:
        pytest.skip("the kernels run in this process")
    profile = pytestconfig.getoption("--hypothesis-profile") or "quick"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "--device",
        "cpu",
        "--hypothesis-profile",
        profile,
    ]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert " passed, 1 skipped" in done.stdout


def error(found, expected):
    ours, theirs = (torch.cat([part.flatten().double() for part in side]) for side in (found, expected))
    return (ours - theirs).norm() / theirs.norm()


def by_kernels(blocks, *operands):
    with mock.patch.object(fused, "launch", side_effect=fused.launch) as launch:
        found = fused.second(blocks, *operands)
    assert launch.called
    return found


@st.composite
def attentions(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype, queries, keys = pick(draw, *BOUNDS), pick(draw, *LENGTHS), pick(draw, *LENGTHS)
    width = pick(draw, 32, 40, 64, 72, 128)
    value_width, key_heads = pick(draw, width, width, 32), pick(draw, 2, 1)
    q, g = (torch.randn(2, 2, queries, n, dtype=dtype) for n in (width, value_width))
    k, v = (torch.randn(2, keys, key_heads, n, dtype=dtype).transpose(1, 2) for n in (width, value_width))
    seen = torch.rand(2, 1, 1, keys) < torch.tensor([0.7, pick(draw, 0.1, 0.0)]).view(2, 1, 1, 1)
    seen[0, ..., keys // 2 * (queries > keys // 2)] = True
    masks = {
        "none": None,
        "boolean": seen,
        "expanded": seen.expand(-1, -1, queries, -1),
        "additive": seen.to(dtype).log(),
        "lowest float": seen.to(dtype).log().nan_to_num() if dtype != torch.float16 else seen,
    }
    blocks = Blocks(pick(draw, width**-0.5, 0.3), pick(draw, False, True), 0.0, pick(draw, 0, keys - queries))
    masks["none"] = torch.zeros(1, 1, 1, keys, dtype=dtype) if blocks.reach < 0 else None
    return blocks, (q, k, v, masks[pick(draw, *masks)], g, *map(torch.randn_like, (q, k, v)))


@runs_kernels
@examples(40)
@given(attentions())
def test_the_kernels_equal_the_blocks(case):
    blocks, operands = case
    exact = [t.double() if t is not None and t.is_floating_point() else t for t in operands]
    found, expected = by_kernels(blocks, *operands), blocks.second(*exact)
    assert [t.shape for t in found] == [t.shape for t in expected]
    assert error(found, expected) <= BOUNDS[operands[0].dtype]
    assert all(map(torch.equal, found, by_kernels(blocks, *operands)))


def attending(width, key_heads, **options):
    def run(net, x, seen):
        q, k, v = net.qkv(x).unflatten(-1, (-1, width)).transpose(1, 2).split([2, key_heads, key_heads], 1)
        k, v = k[:, :, : seen.shape[-1]], v[:, :, : seen.shape[-1]]
        masks = {} if options.get("is_causal") else {"attn_mask": seen[:, None, None]}
        attended = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **masks, **options)
        return net.head(attended.tanh()).sum((1, 2, 3))

    torch.manual_seed(0)
    return Net(run, qkv=nn.Linear(4, (2 + 2 * key_heads) * width), head=nn.Linear(width, 1))


@runs_kernels
@examples(4)
@given(
    st.sampled_from([(65, 63), (33, 33), (17, 15)]),
    st.sampled_from([32, 80]),
    st.sampled_from([1, 2]),
    st.booleans(),
)
def test_the_public_call_equals_the_oracle(lengths, width, key_heads, is_causal):
    x, seen = torch.randn(2, lengths[0], 4), torch.rand(2, lengths[1]) < 0.8

    def gradients(**options):
        critic = attending(width, key_heads, is_causal=is_causal)
        return result(
            purepen.penalty(critic, None, x, kind="r1", args=(seen,), **options), critic.parameters()
        )[1:]

    expected = gradients(backend="jax")
    with (
        mock.patch.object(attention, "BLOCK", 2),
        mock.patch.object(fused, "launch", side_effect=fused.launch) as launch,
    ):
        for method in ("batch", "vmap"):
            launch.reset_mock()
            assert error(gradients(method=method), expected) <= BOUNDS[torch.float32]
            assert launch.called


def operands_of(dtype, queries=20, keys=20, width=32):
    q, k, v, *rest = (
        torch.randn(1, n, width, dtype=dtype) for n in (queries, keys, keys, queries, queries, keys, keys)
    )
    return q, k, v, None, *rest


@runs_kernels
@pytest.mark.parametrize(("size", "scale"), [(2.0**-6, 2.0**-3), (2.0**9, 2.0**-9)], ids=["small", "large"])
def test_float16_keeps_its_range(size, scale):
    """The matrices between the products are far outside it, and the results are not."""
    q, k, v, mask, *rest = operands_of(torch.float16, 16, 2048 if size < 1 else 4)
    blocks, operands = Blocks(scale, False, 0.0), (q, k, v, mask, *(size * t for t in rest))
    found, expected = by_kernels(blocks, *operands), blocks.second(*operands)
    assert error(found[:1], expected[:1]) <= BOUNDS[torch.float16]


@runs_kernels
def test_offsets_have_64_bits():
    from tests.torch.rules.attention.offsets import last_offset

    found, tile = torch.zeros(1, dtype=torch.int64), 64
    last_offset[(1,)](found, 200 * math.ceil(100_000 / tile) - 1, 100_000, 128, tile)
    assert found.item() == (199 * 100_000 + 99_968) * 128 > 2**31


@runs_kernels
@pytest.mark.parametrize(
    "name", ["dropout", "a whole mask", "a learnt mask", "narrow heads", "wide heads", "float64", "no TF32"]
)
def test_the_rest_keeps_the_blocks(name, monkeypatch):
    monkeypatch.setattr(fused, "allows_tf32", lambda: name != "no TF32")
    width = {"narrow heads": 16, "wide heads": 160}.get(name, 32)
    q, k, v, _, *rest = operands_of(torch.float64 if name == "float64" else torch.float32, width=width)
    mask = {"a whole mask": torch.randn(1, 20, 20), "a learnt mask": torch.randn(1, 1, 20)}.get(name)
    rest += [mask] if name == "a learnt mask" else []
    with mock.patch.object(Blocks, "second") as second:
        found = fused.second(Blocks(0.2, False, 0.1 if name == "dropout" else 0.0), q, k, v, mask, *rest)
    assert found is second.return_value


@runs_kernels
@pytest.mark.parametrize("fault", ["differs", "could not be built"])
def test_a_faulty_kernel_warns_once_and_gives_way_to_the_blocks(fault, monkeypatch):
    def faulty(*args, launch=fused.launch):
        if fault != "differs":
            raise RuntimeError("no ptxas")
        return [1.03 * part for part in launch(*args)]

    monkeypatch.setattr(fused, "launch", faulty)
    monkeypatch.setattr(fused, "_verdicts", {})
    blocks, operands = Blocks(0.2, False, 0.0), operands_of(torch.float32)
    with pytest.warns(UserWarning, match=fault) as warnings:
        found = [fused.second(blocks, *operands) for _ in range(2)]
    assert len(warnings) == 1
    assert all(map(torch.equal, found[0] + found[1], 2 * blocks.second(*operands)))
