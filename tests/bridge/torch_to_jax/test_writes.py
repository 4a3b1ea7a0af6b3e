"""In-place ops and writes through views are replayed with autograd's meaning."""

import pytest
import torch
from torch.nn import functional as F

from purepen._core.errors import UnsupportedCritic
from tests.bridge.torch_to_jax.compare import assert_matches_torch, normal, recorded, replayed


def through_a_slice(x):
    h = x * 2
    h[:, :2].sigmoid_()
    return h


def through_an_unsafe_chunk(x):
    h = x * 2
    first, second = h.unsafe_chunk(2, 1)
    return first.sigmoid_(), second, h


def through_the_base_to_an_earlier_view(x):
    h = x * 2
    row, wide = h[1], h[:, :1].expand(-1, 3, -1, -1)
    h.tanh_()
    return row, wide


def into_a_constant(x):
    y = torch.ones(3, 4, 2, 3, dtype=x.dtype)
    earlier = y[1:]
    for step in range(2):
        y[step] = x[step] * y[step - 1].clone()
    y[0, 1].zero_()
    return y, earlier


def into_channels_last(x):
    y = x.contiguous(memory_format=torch.channels_last)
    y[:, 1::2, 0] *= 3
    y.mT[0, 0].exp_()
    return y, F.adaptive_avg_pool2d(y, 1)


def into_a_base_with_gaps(x):
    y = torch.empty_strided((2, 4), (1, 5), dtype=x.dtype).copy_(x[..., 0, 0])
    y[1, 1:] += y[0, :-1]
    return y


def to_the_shape(x):
    h = x.sum((2, 3))
    flat = h.view(-1)
    h.unsqueeze_(0).transpose_(0, 2).squeeze_(-1).t_()
    h[0].mul_(2)
    return h, flat


def with_itself(x):
    h = x * 2
    return F.leaky_relu(h.add_(h), 0.2, inplace=True)


def behind_autograds_back(x):
    h, g = x * 2, x * 3
    with torch.no_grad():
        h.clamp_(-1, 1)
    g.data = g.data.round()
    return h, g


def through_a_detached_alias(x):
    h = x * 2
    alias = h.detach()
    alias[0] += x[1]
    h[1] *= 3
    return h, alias


def to_a_constant_already_read(x):
    scale = torch.full_like(x, 2.0)
    first = x + scale
    scale[0] += 1
    return first, x + scale


WRITES = [
    *(through_a_slice, through_the_base_to_an_earlier_view, into_a_constant, into_channels_last),
    *(into_a_base_with_gaps, to_the_shape, with_itself, behind_autograds_back, through_a_detached_alias),
    *(through_an_unsafe_chunk, to_a_constant_already_read),
]


@pytest.mark.parametrize("fn", WRITES)
def test_a_write(fn):
    torch.manual_seed(0)
    assert_matches_torch(fn, normal(2, 4, 2, 3))


def test_an_input_or_parameter_that_is_changed_gets_its_value_back():
    x, weight = normal(3) * 1, normal(3)
    before = x.detach().clone(), weight.detach().clone()

    def fn(x):
        first = x.mul_(2) + weight
        weight.data.add_(1)
        second = x + weight
        weight.data = weight.data * 3
        return first, second, x + weight, x

    recording = recorded(fn, x)
    torch.testing.assert_close((x.detach(), weight.detach()), before, rtol=0, atol=0)
    torch.testing.assert_close(recording.outputs[-1], 2 * before[0])
    torch.testing.assert_close([torch.tensor(each) for each in replayed(recording, x)], recording.outputs)


def test_a_write_through_a_view_of_another_dtype_is_refused():
    def fn(x):
        z = torch.complex(x, x)
        z.real.mul_(2)
        return z.abs()

    with pytest.raises(UnsupportedCritic, match="view of another dtype"):
        recorded(fn, normal(3))
