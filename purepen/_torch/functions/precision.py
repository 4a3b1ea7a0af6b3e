"""Run a function with float32's full precision in torch's products, which by default cuDNN's lack."""

import contextlib
import operator
from collections.abc import Callable
from typing import TypeVar

import torch

from purepen._torch.settings import ensuring

T = TypeVar("T")
_OPS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")


def in_full_float32(fn: Callable[[], T]) -> T:
    """`fn()`, with TF32 and oneDNN's bfloat16 turned off.

    torch has older flags, and from 2.9 an `fp32_precision` for each op. Setting an older flag sets the newer
    ones too. Reading it raises if they disagree, so it is changed wherever a kernel could have read it.
    """
    ops = operator.attrgetter(*_OPS)(torch.backends) if hasattr(torch.backends, "fp32_precision") else ()
    precisions, matmul, cudnn = [op.fp32_precision for op in ops], "highest", False
    with contextlib.suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        cudnn = torch.backends.cudnn.allow_tf32
    if matmul == "highest" and not cudnn and not any(map(_rounds, precisions)):
        return fn()

    def set_older_flags(*, rounding: bool) -> None:
        if matmul != "highest":
            torch.set_float32_matmul_precision(matmul if rounding else "highest")
        if cudnn:
            torch.backends.cudnn.allow_tf32 = rounding

    def run() -> T:
        set_older_flags(rounding=False)
        for op in ops:
            if _rounds(op.fp32_precision):
                op.fp32_precision = "ieee"
        return fn()

    def restore() -> None:
        set_older_flags(rounding=True)
        for op, precision in zip(ops, precisions, strict=True):
            for choice in ("none", precision):  # "none" follows the backend's setting, as the op may have
                if op.fp32_precision != precision:
                    op.fp32_precision = choice

    return ensuring(run, restore)


def _rounds(precision: str) -> bool:
    return precision not in ("ieee", "none")
