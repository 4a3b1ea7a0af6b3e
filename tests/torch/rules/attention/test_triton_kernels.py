"""Each variant of the kernels compiles ahead of time, which needs no GPU."""

import re
import subprocess

import pytest
import torch

from purepen._torch.rules.attention import fused

triton = pytest.importorskip("triton")

SHARED_KIB = {80: 99, 90: 227}
"""sm_86 and sm_89 run sm_80's code, and have this little."""
SPILLS = {(torch.bfloat16, 128, 80): 384}
"""Bytes that may spill, where that is over a quarter of the registers. Its tile was timed on sm_90."""
TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}


def compiled(kernel, variant, architecture):
    from triton.backends.compiler import GPUTarget

    constants = {name: value for name, value in variant.constants.items() if name.isupper()}
    options = {name: value for name, value in variant.constants.items() if name.islower()}
    types = {"bias": "*fp32", "sums": "*fp32", "scale": "fp32"} | dict.fromkeys(constants, "constexpr")
    types = {
        name: types.get(name, TYPES[variant.dtype] if name.isupper() else "i32") for name in kernel.arg_names
    }
    aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types.values()) if kind[0] == "*"}
    source = triton.compiler.ASTSource(kernel, types, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), options)


@pytest.mark.parametrize("architecture", SHARED_KIB)
@pytest.mark.parametrize("variant", fused.VARIANTS, ids=lambda variant: "-".join(map(str, variant)))
def test_a_variant_uses_tensor_cores_and_fits(variant, architecture, tmp_path):
    from purepen._torch.rules.attention import triton_kernels as kernels

    for kernel in (kernels.row_sums, kernels.by_rows, kernels.by_keys):
        made = compiled(kernel, variant, architecture)
        assert re.search(r"mma\.sync|wgmma\.mma", made.asm["ptx"])
        assert not re.search(r"\b(atom|red)\.global", made.asm["ptx"])
        assert made.metadata.shared <= SHARED_KIB[architecture] * 1024

        (binary := tmp_path / "kernel.cubin").write_bytes(made.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        assert int(re.search(r"STACK:(\d+)", usage)[1]) <= SPILLS.get((*variant, architecture), 256)
