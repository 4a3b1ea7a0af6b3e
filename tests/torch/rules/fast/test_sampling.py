import pytest
import torch
from torch.nn import functional as F

from purepen._torch.rules.rewrites.sampling import PADDINGS, by_indexing
from tests.torch.rules.fast.compare import derivatives, randn, under_rules


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("rank", "mode"), [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear")])
def test_sampling_on_a_fixed_grid_equals_indexing(rank, mode, padding, corners):
    """Indexing is itself compared with torch's kernel and with finite differences, in `../rewrites`."""
    x, weight, grid = randn(2, 3, *(4, 5, 2)[:rank]), randn(1), randn(2, *(3, 2, 2)[:rank], rank)

    def found(sample):
        return derivatives(
            lambda x, weight: sample((x * weight).sin(), grid, mode, padding, corners),
            *(x, weight),
            context=under_rules,
        )

    ours = found(F.grid_sample)
    assert ours[0].grad_fn.name() == "PurepenSampleBackward"
    torch.testing.assert_close(ours, found(by_indexing), rtol=1e-10, atol=1e-11)
