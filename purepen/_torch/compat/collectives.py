"""Count this process's collectives, by the sequence numbers that torch's process groups keep."""

import contextlib

import torch.distributed as dist


def count_collectives() -> int:
    """How many collectives this process has begun with others. Gloo and NCCL count theirs."""
    count = 0
    if dist.is_available() and dist.is_initialized():
        for group in dist.distributed_c10d._world.pg_map:
            for device in group._device_types if group.size() > 1 else ():
                with contextlib.suppress(RuntimeError):
                    count += group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count
