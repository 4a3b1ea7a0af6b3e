"""Where the random kinds put their points. The textbook and the oracle both take these draws on trust."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from purepen import Kind
from tests.properties.checks import assert_agree, examples
from tests.properties.critics import sample_shapes
from tests.properties.problems import SEEDS
from tests.properties.textbook import points_seen

SAMPLES = 2000


def assert_distributed(draws, cdf):
    """By the Dvoretzky-Kiefer-Wolfowitz inequality, a right sampler fails once in 10**12 runs."""
    ordered = draws.flatten().cpu().sort().values
    distance = (cdf(ordered) - torch.linspace(0, 1, len(ordered))).abs().max()
    assert distance <= math.sqrt(math.log(2e12) / (2 * len(ordered)))


def uniform_cdf(x):
    return x


@pytest.fixture(scope="module")
def zeros(device):
    return lambda *shape: torch.zeros(shape, dtype=torch.float64, device=device)


@examples(10)
@given(sample_shapes((4, 2, 3, 5)), st.sampled_from([1, 2, 3]), SEEDS | st.none())
def test_alpha_is_one_uniform_number_a_sample(zeros, shape, pack, key):
    fake = zeros(SAMPLES * pack, *shape)
    (points,) = points_seen(fake + 1, fake, kind=Kind(pack=pack), key=key)
    alpha = points.reshape(SAMPLES, -1)
    assert (alpha == alpha[:, :1]).all()
    assert_distributed(alpha[:, 0], uniform_cdf)


@examples(10)
@given(SEEDS, st.sampled_from([3.0, 0.1]))
def test_dragan_moves_each_element_by_its_own_share_of_half_a_deviation(zeros, key, spread):
    real = zeros(SAMPLES, 2) + spread * torch.linspace(-1, 2, SAMPLES).to(zeros())[:, None]
    (points,) = points_seen(real, None, kind="dragan", key=key, alpha=zeros(SAMPLES) + 0.25)
    shares = (points - real) / (0.25 * 0.5 * real.std())
    assert_distributed(shares, uniform_cdf)
    assert_distributed(shares.amax(1), torch.square)


@examples(10)
@given(SEEDS)
def test_approx_r1_steps_by_independent_normal_noise(zeros, key):
    noise = sum(points_seen(zeros(SAMPLES, 2), None, kind="approx-r1", key=key)) / 0.01
    assert_distributed(noise, torch.special.ndtr)
    assert_distributed(noise.sum(1) / math.sqrt(2), torch.special.ndtr)


@examples(10)
@given(st.sampled_from(["wgan-gp", "dragan", "approx-r1"]), SEEDS, st.sampled_from([1, 2**32]))
def test_the_key_decides_the_points(zeros, kind, key, change):
    real = zeros(8, 3) + torch.arange(3).to(zeros())
    first, again, other = (sum(points_seen(real, -real, kind=kind, key=k)) for k in (key, key, key + change))
    assert_agree({"points": again}, {"points": first}, 0)
    assert not torch.equal(first, other)
