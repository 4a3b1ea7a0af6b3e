"""`critic_loss` merges the loss's backward pass into the penalty's where that is right, and nowhere else."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from hypothesis import event, given
from hypothesis import strategies as st

import purepen
from purepen._torch.backward import merge
from tests.properties import moves, textbook
from tests.properties.checks import assert_agree, examples
from tests.properties.interacting import INTERACTING
from tests.properties.layers import names_of
from tests.properties.problems import LOSSES, paired_squares, problems
from tests.properties.running import solve

MERGEABLE = (
    *("convolution", "linear", "transposed_convolution", "average_pool", "max_pool"),
    *("LeakyReLU", "ReLU", "ReLU in place", "LeakyReLU in place", "prelu", "frozen_batch_norm"),
)
SHARING = {"kinds": ("r1", "r2", "r1+r2"), "losses": LOSSES, "method": "batch", "detach": True}
ONE_SCORE = {"heads": ("column", "vector"), "generated_kinds": False, "extras": (), "tree": False}


@contextlib.contextmanager
def noting_merges():
    """As if they paid, whatever the tensors' sizes. The list gains those that reach the backward pass."""
    merges, roots = [], merge.roots
    with (
        mock.patch.object(merge, "pays", return_value=True),
        mock.patch.object(merge, "roots", lambda found, *rest: merges.extend(found) or roots(found, *rest)),
    ):
        yield merges
    event(f"merged: {bool(merges)}")


def solve_noting_merges(problem, device):
    with noting_merges() as merges:
        return solve(problem, device), bool(merges)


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


@examples(400)
@given(moves.MOVED, st.integers(0, 2**16))
def test_numbers_moved_along_any_axis_do_not_fool_it(device, moved, seed):
    generator, critic = torch.Generator().manual_seed(seed), moves.critic_of(moved)
    real, fake, *weights = (
        torch.randn([moves.SIZE] * rank, generator=generator, dtype=torch.float64).to(device).requires_grad_()
        for rank in (moves.RANK, moves.RANK, *[2] * (len(moved) + 1))
    )
    scores = critic(weights, real), critic(weights, fake)
    gradients = torch.autograd.grad([s.sum() for s in scores], (real, fake), create_graph=True)
    by_hand = torch.nn.functional.softplus(scores[1] - scores[0]).mean()
    by_hand = by_hand + sum(g.square().sum() / moves.SIZE for g in gradients)
    with noting_merges():
        total, _ = purepen.critic_loss(critic, weights, real, fake, loss="relativistic", kind="r1+r2")
    # After an in-place op on a view, torch runs one node twice. On a GPU it would free that in between.
    grad = functools.partial(torch.autograd.grad, inputs=weights, materialize_grads=True)
    found = {"value": total.detach(), "grads": grad(total)}
    expected = {"value": by_hand.detach(), "grads": grad(by_hand, retain_graph=True)}
    assert_agree(found, expected)
