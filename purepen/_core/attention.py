"""When attention is computed a block of queries at a time, so that its memory is linear in the length."""

BLOCK = 128
"""The queries in a block, for each head and sample. In JAX, that is the least."""
BYTES_ON_CPU, BYTES = 2**21, 2**27
"""The size of a block in JAX. Large ones miss a CPU's cache, and small ones leave an accelerator idle."""


def is_long(queries: int, keys: int) -> bool:
    """Whether the whole matrix is larger than a block's rows and columns together."""
    return queries * keys > BLOCK * (queries + keys)
