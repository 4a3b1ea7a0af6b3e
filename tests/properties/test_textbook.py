"""The torch backend equals the textbook. Nothing is compiled here, so these properties get many examples."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.properties import textbook
from tests.properties.checks import assert_agree, examples
from tests.properties.critics import PLAIN
from tests.properties.interacting import INTERACTING
from tests.properties.problems import LOSSES, NAMES, problems
from tests.properties.running import solve


@examples(120)
@given(problems())
def test_penalty_equals_the_textbook(device, problem):
    assert_agree(solve(problem, device), textbook.solve(problem, device))


@examples(200)
@given(problems(each=["Tanh"], tree=False, method="batch", chunk_size=None))
def test_every_kind_equals_the_textbook(device, problem):
    assert_agree(solve(problem, device), textbook.solve(problem, device))


@examples(60)
@given(problems(losses=LOSSES, kinds=(*NAMES, None)))
def test_critic_loss_equals_the_textbook(device, problem):
    assert_agree(solve(problem, device), textbook.solve(problem, device))


@examples(30)
@given(problems(palette=INTERACTING + PLAIN, losses=(None, *LOSSES), method="batch", chunk_size=None))
def test_interacting_samples_get_the_gradient_of_the_summed_scores(device, problem):
    assert_agree(solve(problem, device), textbook.solve(problem, device))


@pytest.mark.parametrize("layer", PLAIN)
@examples(2)
@given(data=st.data())
def test_each_layer_equals_the_textbook(device, layer, data):
    problem = data.draw(problems(each=(layer, "linear")))
    assert_agree(solve(problem, device), textbook.solve(problem, device))
