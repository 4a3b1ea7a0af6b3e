"""The kernels compile ahead of time, which needs no GPU."""

import itertools
import re
import subprocess

import pytest
import torch

from purepen._torch.rules.attention import launch

triton = pytest.importorskip("triton")

CARDS = {80: (launch.ELSEWHERE, 99), 90: (launch.ON_SM90, 227)}
"""The tiles, and the KiB of shared memory. sm_86 and sm_89 run sm_80's code, and have this little."""
SPILLS = {32: 32, 64: 32, 128: 256}
"""How many numbers of each thread may spill from the registers, by the heads' width."""
TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}


def compiled(kernel, variant, tiles, architecture):
    """With the types that `launch` passes."""
    from triton.backends.compiler import GPUTarget

    (tile, step, warps, stages), is_lifted = tiles, variant.dtype == torch.float16
    constants = {"W": variant.width, "CAUSAL": variant.is_causal, "TILE": tile, "STEP": step}
    constants |= {"LIFT": launch.LIFT * is_lifted} if "LIFT" in kernel.arg_names else {}
    constants |= {} if variant.has_bias else {"BIAS": None, "GAINS": None}
    wide = ["BIAS", "GAINS", "SUMS", "LSE", *["BY_Q", "BY_K", "BY_V", "BY_G"] * is_lifted]
    types = dict.fromkeys(wide, "*fp32") | {"scale": "fp32"} | dict.fromkeys(constants, "constexpr")
    types = {
        name: types.get(name, TYPES[variant.dtype] if name.isupper() else "i32") for name in kernel.arg_names
    }
    aligned = [n for n, (name, kind) in enumerate(types.items()) if kind[0] == "*" or name == "padded"]
    hints = {(n,): [["tt.divisibility", 16]] for n in aligned}
    source = triton.compiler.ASTSource(kernel, types, constants, hints)
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_variant_uses_tensor_cores_and_fits(dtype, width, architecture, tmp_path, pytestconfig):
    """With both masks, which takes the most memory. The thorough profile also has each alone, and neither."""
    from purepen._torch.rules.attention import triton_kernels as kernels

    is_thorough = pytestconfig.getoption("--hypothesis-profile") == "thorough"
    table, shared_kib = CARDS[architecture]
    three = zip(
        (kernels.tangent, kernels.by_keys, kernels.by_queries), table[dtype.itemsize, width], strict=True
    )
    for (kernel, tiles), *masks in itertools.product(three, *[[True, False] if is_thorough else [True]] * 2):
        made = compiled(kernel, launch.Variant(dtype, width, *masks), tiles, architecture)
        assert re.search(r"mma\.sync|wgmma\.mma", made.asm["ptx"])
        assert not re.search(r"\b(atom|red)\.global", made.asm["ptx"])
        assert made.metadata.shared <= shared_kib * 1024

        (binary := tmp_path / "kernel.cubin").write_bytes(made.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        assert int(re.search(r"STACK:(\d+)", usage)[1]) <= SPILLS[width] * dtype.itemsize


@pytest.mark.parametrize("table", [launch.ON_SM90, launch.ELSEWHERE], ids=["sm_90", "elsewhere"])
def test_the_first_kernel_writes_every_sum_that_the_others_read(table):
    for (written, *_), (_, by_keys, *_), (by_queries, *_) in table.values():
        assert 128 % written == written % by_keys == written % by_queries == 0
