import triton
import triton.language as tl

from purepen._torch.rules.attention.triton_kernels import place


@triton.jit
def last_offset(found, program, length, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """As the kernels compute the start of a program's tile."""
    head, first = place(program, length, TILE)
    tl.store(found, head * length * WIDTH + first * WIDTH)
