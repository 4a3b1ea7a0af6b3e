"""The Triton kernels equal the blocks and the oracle: on a GPU, or else under Triton's interpreter."""

import contextlib
import gc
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
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import purepen
from purepen._torch.compat import private
from purepen._torch.rules.attention import fused, launch, long
from purepen._torch.rules.attention.blocks import Blocks
from tests.properties.checks import examples
from tests.properties.layers import pick
from tests.torch.autograd import cuda_nodes
from tests.torch.autograd import test_cuda_nodes as on_cuda
from tests.torch.critics.harness import Net, result

triton = pytest.importorskip("triton")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Each product's operand and each result is rounded once. The interpreter has no bfloat16, and keeps all
# of a float32's digits where a GPU cuts it to TF32.
BOUNDS = {torch.float16: 2e-3} | (
    {torch.float32: 1e-5} if IS_INTERPRETED else {torch.float32: 1.6e-2, torch.bfloat16: 1.6e-2}
)
LENGTHS = (1, 15, 17, 32, 33, 63, 64, 65, 128, 130, 200)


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
    options = "--device", "cpu", "--hypothesis-profile", profile, "-k", "not the_real_nodes"
    command = [sys.executable, "-m", "pytest", "-q", __file__, *options]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert " passed, 1 skipped" in done.stdout


def error(found, expected):
    ours, theirs = (torch.cat([part.flatten().double() for part in side]) for side in (found, expected))
    return (ours - theirs).norm() / theirs.norm()


@contextlib.contextmanager
def launching():
    """The kernels must give every second derivative."""
    with (
        mock.patch.object(long, "launch", side_effect=long.launch) as launches,
        mock.patch.object(
            long.Attention, "_second", autospec=True, side_effect=long.Attention._second
        ) as seconds,
    ):
        yield
    assert launches.call_count == seconds.call_count > 0
    launches.reset_mock()  # which holds its tensors
    seconds.reset_mock()


def second(blocks, *operands):
    return long.Attention(blocks, None, learns_mask=len(operands) > 8).derivative(2, *operands)


def by_kernels(blocks, *operands):
    with launching():
        return second(blocks, *operands)


def in_float64(operands):
    return [t.double() if t is not None and t.is_floating_point() else t for t in operands]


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
    blocks = Blocks(pick(draw, width**-0.5, 0.3), pick(draw, False, True), 0.0, pick(draw, 0, keys - queries))
    masks = {"none": None, "boolean": seen, "expanded": seen.expand(-1, -1, queries, -1)}
    if not blocks.is_causal:
        masks["additive"] = seen.to(dtype).log() + torch.randn(2, 2, 1, keys, dtype=dtype)
        masks["lowest float"] = seen.float().log().nan_to_num()
    return blocks, (q, k, v, masks[pick(draw, *masks)], g, *map(torch.randn_like, (q, k, v)))


@runs_kernels
@examples(30)
@given(attentions(), st.booleans())
def test_the_kernels_equal_the_blocks(case, has_small_tiles):
    blocks, operands = case
    with mock.patch.dict(launch.ON_SM90, launch.ELSEWHERE if has_small_tiles else {}):
        found, again = (by_kernels(blocks, *operands) for _ in range(2))
    expected = blocks.second(*in_float64(operands))
    assert [t.shape for t in found] == [t.shape for t in expected]
    assert error(found, expected) <= BOUNDS[operands[0].dtype]
    assert all(map(torch.equal, found, again))


def attending(width, key_heads, attend):
    def run(net, x, seen):
        q, k, v = net.qkv(x).unflatten(-1, (-1, width)).transpose(1, 2).split([2, key_heads, key_heads], 1)
        k, v = k[:, :, : seen.shape[-1]], v[:, :, : seen.shape[-1]]
        return net.head(attend(q, k, v, seen[:, None, None]).tanh()).sum((1, 2, 3))

    torch.manual_seed(0)
    return Net(run, qkv=nn.Linear(4, (2 + 2 * key_heads) * width), head=nn.Linear(width, 1))


def r1(critic, x, seen, **options):
    return result(purepen.penalty(critic, None, x, kind="r1", args=(seen,), **options), critic.parameters())[
        1:
    ]


OPTIONS = {
    "plain": lambda seen: {},
    "causal": lambda seen: {"is_causal": True},
    "padding": lambda seen: {"attn_mask": seen},
}


def by_torch(form):
    return lambda q, k, v, seen: F.scaled_dot_product_attention(
        q, k, v, enable_gqa=True, **OPTIONS[form](seen)
    )


@runs_kernels
@examples(4)
@given(
    st.sampled_from([(130, 63), (33, 33), (17, 15)]),
    st.sampled_from([32, 36, 80]),
    st.sampled_from([1, 2]),
    st.sampled_from(list(OPTIONS)),
)
def test_the_public_call_equals_the_oracle(lengths, width, key_heads, form):
    """The second sample is all padding."""
    x, seen = torch.randn(2, lengths[0], 4), torch.rand(2, lengths[1]) < torch.tensor([[0.8], [0.0]])
    expected = r1(attending(width, key_heads, by_torch(form)), x, seen, backend="jax")
    # Grouped heads in float32 have a fused kernel only on a recent CPU build. Without, torch spells them out.
    q, k = torch.ones(1, 2, 8, width), torch.ones(1, key_heads, 8, width)
    for method in ("batch", "vmap") if private.has_fused_attention(q, k, k, enable_gqa=True) else ("vmap",):
        with launching():
            found = r1(attending(width, key_heads, by_torch(form)), x, seen, method=method)
        assert error(found, expected) <= BOUNDS[torch.float32]


@runs_kernels
@pytest.mark.parametrize("form", OPTIONS)
def test_a_compiled_call_takes_the_kernels(form, graphs):
    x, seen = torch.randn(2, 20, 4), torch.rand(2, 17) < 0.8
    with sdpa_kernel(SDPBackend.MATH):
        expected = r1(attending(32, 2, by_torch(form)), x, seen)
    critic = attending(32, 2, by_torch(form))
    r1(critic, x, seen, compile=True)  # which is checked against an uncompiled call
    critic.zero_grad()
    with launching():
        assert error(r1(critic, x, seen, compile=True), expected) <= BOUNDS[torch.float32]
    assert graphs


@runs_kernels
@pytest.mark.parametrize(("queries", "keys"), [(37, 70), (70, 37)])
@pytest.mark.parametrize(("kernel", "form"), [case for case in on_cuda.FORMS if "mask" not in case[1]])
def test_each_of_cudas_nodes_hands_over_its_output_and_sums(kernel, form, queries, keys):
    """On the CPU's stand-ins for them. The second sample is all padding, by a finite bias in cuDNN."""
    if not IS_INTERPRETED:
        pytest.skip("the next test has the real nodes")
    is_causal, is_finite = form == "causal", kernel is on_cuda.cudnn and form == "padding"
    reach = (keys - queries) * (kernel in (on_cuda.flash, on_cuda.lower_right)) if is_causal else None
    bias = on_cuda.padding(keys, -65504.0 if is_finite else -math.inf).float() if form == "padding" else None
    x = torch.randn(2, 2, 70, 32, requires_grad=True)

    def derivative(attend, grad):
        k = x[:, : 1 if form == "grouped heads" else 2, :keys].flip(-1)
        (gradient,) = grad(attend(x[:, :, :queries].sin(), k, k.tanh()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.sin().sum(), x)[0]

    expected = derivative(lambda *qkv: cuda_nodes.attend(*qkv, bias, reach), torch.autograd.grad)
    with cuda_nodes.on_the_cpu(), launching(), mock.patch.object(long.Attention, "_forward") as again:
        found = derivative(lambda *qkv: kernel(*qkv, bias, is_causal, None), purepen.autograd.grad)
    assert not again.called
    assert error(found[0], expected[0]) <= BOUNDS[torch.float32]
    # Beside that bias, float32 holds a logit to 2**-8.
    assert (found - expected)[1].norm() <= (2**-7 if is_finite else BOUNDS[torch.float32]) * expected[
        1
    ].norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("backend", "form"),
    [
        *((backend, form) for backend in ("CUDNN", "FLASH", "EFFICIENT") for form in ("plain", "causal")),
        *((backend, "padding") for backend in ("CUDNN", "EFFICIENT")),
        *((backend, "lower right") for backend in ("FLASH", "EFFICIENT")),
    ],
)
def test_the_real_nodes_hand_over_their_output_and_sums(backend, form, dtype, device):
    """Flash attention takes a causal mask on unequal lengths only if it is aligned to the lower right."""
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    keys = 200 if form == "causal" else 136
    x, seen = torch.randn(2, 200, 4), torch.rand(2, keys) < 0.8

    def lower_right(q, k, v, seen):
        q, mask = q[:, :, :70], causal_lower_right(70, keys)
        whole = torch.ones(70, keys, dtype=torch.bool).tril(keys - 70)
        return F.scaled_dot_product_attention(q, k, v, mask if q.dtype == dtype else whole)

    attend = lower_right if form == "lower right" else by_torch(form)
    with sdpa_kernel(SDPBackend.MATH):
        expected = r1(attending(64, 2, attend), x, seen)
    with torch.autocast("cuda", dtype), sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")), launching():
        found = r1(attending(64, 2, attend), x, seen)
    assert error(found, expected) <= 8 * torch.finfo(dtype).eps


@runs_kernels
def test_a_graph_that_is_kept_gives_the_same_twice_and_one_that_is_not_is_freed():
    x = torch.randn(1, 2, 20, 32, requires_grad=True)
    output = F.scaled_dot_product_attention(x.sin(), x.cos(), x.tanh())
    storage = StorageWeakRef(output.untyped_storage())
    value = purepen.autograd.grad((2 * output).sin().sum(), x, create_graph=True)[0].square().sum()
    del output
    with launching():
        found = [torch.autograd.grad(value, x, retain_graph=keeps)[0] for keeps in (True, False)]
    assert torch.equal(*found)
    gc.collect()  # Triton's interpreter leaves its arguments in a cycle
    assert storage.expired()


def operands_of(dtype, queries=20, keys=20, width=32):
    q, k, v, *rest = (
        torch.randn(1, n, width, dtype=dtype) for n in (queries, keys, keys, queries, queries, keys, keys)
    )
    return q, k, v, None, *rest


RANGES = {  # the keys, the scale, and the factors of q, k, v, g, tq, tk and tv
    "small weights and cotangents": (4096, 2**-3, (1, 1, 1, *[2**-8] * 4)),
    "large cotangents": (4, 2**-9, (1, 1, 1, *[2**9] * 4)),
    "one large and one small": (300, 2**-3, (1, 1, 1, 2**12, *[2**-10] * 3)),
    "large values": (300, 2**-3, (1, 1, 2**12, 1, 1, 1, 2**12)),
    "small operands": (300, 2**-3, (*[2**-8] * 3, 1, 1, 1, 1)),
    "peaked weights": (300, 1, (1, 1, 1, *[2**6] * 4)),
    "only the values have a tangent": (300, 2**-3, (1, 1, 1, 1, 0, 0, 1)),
    "zero keys and values": (300, 2**-3, (1, 0, 0, 1, 1, 1, 1)),
    "zero cotangents": (300, 2**-3, (1, 1, 1, 0, 0, 0, 0)),
}


@runs_kernels
@pytest.mark.parametrize("name", RANGES)
def test_float16_keeps_its_range(name):
    """Without scaling, the matrices between the products would be far outside it. So each result counts."""
    keys, scale, factors = RANGES[name]
    q, k, v, _, *rest = operands_of(torch.float16, 16, keys)
    q, k, v, *rest = (t * factor for t, factor in zip((q, k, v, *rest), factors, strict=True))
    blocks, operands = Blocks(scale, False, 0.0), (q, k, v, None, *rest)
    for ours, theirs in zip(by_kernels(blocks, *operands), blocks.second(*in_float64(operands)), strict=True):
        assert (ours - theirs).norm() <= BOUNDS[torch.float16] * theirs.norm()


@runs_kernels
def test_an_overflow_in_float16_reaches_the_results():
    operands = operands_of(torch.float16)
    operands[5][0, 3, 3] = math.inf
    assert not any(part.isfinite().all() for part in by_kernels(Blocks(0.2, False, 0.0), *operands))


def test_rounding_to_tf32_has_no_bias():
    x = torch.randn(100_000)
    ratios = (rounded := launch._as_tf32(x)).double() / x - 1
    assert not (rounded.view(torch.int32) % 2**13).any()
    assert ratios.abs().max() <= 2**-11
    assert ratios.mean().abs() < 2**-17


@runs_kernels
def test_offsets_have_64_bits():
    from tests.torch.rules.attention.offsets import last_offset

    found, tile = torch.zeros(1, dtype=torch.int64), 64
    last_offset[(1,)](found, 200 * math.ceil(100_000 / tile) - 1, 100_000, 128, tile)
    assert found.item() == (199 * 100_000 + 99_968) * 128 > 2**31


UNCOVERED = [
    "dropout",
    "a whole mask",
    "a learnt mask",
    "a causal bias",
    "narrow",
    "wide",
    "float64",
    "no TF32",
]


@runs_kernels
@pytest.mark.parametrize("name", UNCOVERED)
def test_the_rest_keeps_the_blocks(name, monkeypatch):
    monkeypatch.setattr(fused, "allows_tf32", lambda: name != "no TF32")
    width = {"narrow": 16, "wide": 160}.get(name, 32)
    q, k, v, _, *rest = operands_of(torch.float64 if name == "float64" else torch.float32, width=width)
    rows = {"a whole mask": 20, "a learnt mask": 1, "a causal bias": 1}.get(name)
    mask = rows and torch.randn(1, rows, 20)
    rest += [mask] if name == "a learnt mask" else []
    blocks = Blocks(0.2, name == "a causal bias", 0.1 if name == "dropout" else 0.0)
    with mock.patch.object(Blocks, "second") as by_blocks:
        assert second(blocks, q, k, v, mask, *rest) is by_blocks.return_value


@pytest.mark.parametrize(("capability", "is_able"), [((7, 5), False), ((8, 0), True), ((12, 0), True)])
def test_cards_before_sm_80_keep_the_blocks(capability, is_able):
    with mock.patch.object(torch.cuda, "get_device_capability", return_value=capability):
        assert fused._has_triton(torch.device("cuda", 0)) == is_able


@runs_kernels
@pytest.mark.parametrize("fault", ["differs", "could not be built"])
def test_a_faulty_kernel_warns_once_and_gives_way_to_the_blocks(fault, monkeypatch):
    def faulty(*args):
        if fault != "differs":
            raise RuntimeError("no ptxas")
        return [1.03 * part for part in launch.launch(*args)]

    monkeypatch.setattr(fused, "launch", faulty)
    monkeypatch.setattr(fused, "_verdicts", {})
    blocks, operands = Blocks(0.2, False, 0.0), operands_of(torch.float32)
    with pytest.warns(UserWarning, match=fault) as warnings:
        found = [second(blocks, *operands) for _ in range(2)]
    assert len(warnings) == 1
    assert all(map(torch.equal, found[0] + found[1], 2 * blocks.second(*operands)))
