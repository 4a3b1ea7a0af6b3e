"""The layout of a tensor, which the rules keep through their derivatives. Convolutions follow it."""

import torch
from torch import Tensor

from purepen._torch.compat import private

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def layout_of(x: Tensor) -> torch.memory_format:
    """Channels-last if `x` is so, and is not contiguous as well."""
    if (layout := _CHANNELS_LAST.get(x.ndim)) is None or x.is_contiguous() or private.in_transform():
        return torch.contiguous_format
    return layout if x.is_contiguous(memory_format=layout) else torch.contiguous_format
