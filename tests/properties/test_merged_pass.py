"""`critic_loss` merges the loss's backward pass into the penalty's where that is right, and nowhere else."""

from unittest import mock

import pytest
from hypothesis import event, given
from hypothesis import strategies as st

from purepen._torch.engines import merge
from tests.properties import textbook
from tests.properties.checks import assert_agree, examples
from tests.properties.interacting import INTERACTING
from tests.properties.layers import names_of
from tests.properties.problems import LOSSES, paired_squares, problems
from tests.properties.running import solve

MERGEABLE = (
    *("convolution", "linear", "transposed_convolution", "average_pool", "max_pool"),
    *("LeakyReLU", "ReLU", "ReLU in place", "LeakyReLU in place"),
)
SHARING = {"kinds": ("r1", "r2", "r1+r2"), "losses": LOSSES, "method": "batch", "detach": True}
ONE_SCORE = {"heads": ("column", "vector"), "generated_kinds": False, "extras": (), "tree": False}


def solve_noting_merges(problem, device):
    """As if it paid, whatever the tensors' sizes."""
    with (
        mock.patch.object(merge, "pays", return_value=True),
        mock.patch.object(merge, "Merge", wraps=merge.Merge) as merges,
    ):
        result = solve(problem, device)
    event(f"merged: {merges.called}")
    return result, merges.called


@examples(60)
@given(problems(palette=MERGEABLE + names_of("pooling", "piecewise", "in place"), **SHARING))
def test_piecewise_linear_critics_equal_the_textbook(device, problem):
    assert_agree(solve_noting_merges(problem, device)[0], textbook.solve(problem, device))


@examples(60)
@given(problems(palette=MERGEABLE, **SHARING, **ONE_SCORE))
def test_critics_with_one_score_a_sample_equal_the_textbook(device, problem):
    assert_agree(solve_noting_merges(problem, device)[0], textbook.solve(problem, device))


@pytest.mark.parametrize("loss", ["logistic", "relativistic", paired_squares])
@examples(1)
@given(data=st.data())
def test_the_merged_pass_is_taken_and_equals_the_oracle(device, loss, data):
    options = {**SHARING, **ONE_SCORE, "losses": [loss], "reduction": "mean", "chunk_size": None}
    problem = data.draw(problems(each=("convolution", "linear", "LeakyReLU"), **options))
    result, merged = solve_noting_merges(problem, device)
    assert merged
    assert_agree(result, solve(problem, device, backend="jax"))


@pytest.mark.parametrize("layer", INTERACTING)
@examples(3)
@given(data=st.data())
def test_interacting_samples_equal_the_textbook(device, layer, data):
    problem = data.draw(problems(each=(layer, "ReLU"), chunk_size=None, **SHARING, **ONE_SCORE))
    assert_agree(solve_noting_merges(problem, device)[0], textbook.solve(problem, device))
