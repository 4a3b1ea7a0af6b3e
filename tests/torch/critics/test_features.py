"""Every cell of the table in docs/critics.md, and every way of passing each critic."""

import pytest
import torch
from torch.nn import functional as F

import purepen
from tests.docs.test_docs import table
from tests.torch.critics import harness
from tests.torch.critics.cases import FEATURES, cases_where
from tests.torch.critics.checks import PASSINGS, assert_same, check, unchanged
from tests.torch.critics.harness import by_hand, reference

pytestmark = pytest.mark.usefixtures("exact_kernels")


def outcome_by_hand(formula, case, method):
    expected = reference(case, method)
    try:
        actual = by_hand(formula, case, plain=False)
    except RuntimeError:
        return "raises"
    return "yes" if all(map(torch.allclose, actual, expected)) else "wrong"


CHANGING = {
    "grouped heads": lambda x: F.scaled_dot_product_attention(x, x[:, :1], x[:, :1], enable_gqa=True),
    "`cdist`, `pdist`": lambda x: torch.cdist(x, x + 1),
    "`grid_sample`": lambda x: torch.grid_sampler(x, x, 0, 0, True),
}


def on_this_torch(case, outcome):
    """The table is torch 2.13's, on a CPU. Its ops gain and lose second derivatives over the versions."""
    if torch.get_default_device().type != "cpu":
        pytest.skip("these two columns describe torch's CPU kernels")
    (name,) = (feature.name for feature in FEATURES if any(case is known for known in feature.cases))
    if (op := CHANGING.get(case.name) or CHANGING.get(name)) is None:
        return outcome
    x = torch.rand(1, 2, 2, 2, requires_grad=True)
    try:
        torch.autograd.grad(op(x).sin().sum(), x, create_graph=True)[0].sum().backward()
    except RuntimeError:
        return "raises"
    return "yes"


@pytest.mark.parametrize(("case", "outcome"), cases_where("textbook"))
def test_textbook(case, outcome):
    assert outcome_by_hand(harness.textbook, case, "batch") == on_this_torch(case, outcome)


@pytest.mark.parametrize(("case", "outcome"), cases_where("torch.func"))
def test_plain_torch_func(case, outcome):
    assert outcome_by_hand(harness.plain_func, case, "vmap") in on_this_torch(case, outcome).split("/")


@pytest.mark.parametrize("passing", PASSINGS)
@pytest.mark.parametrize(("case", "outcome"), cases_where("batch"))
def test_batch(case, outcome, passing):
    check(case, outcome, passing)


@pytest.mark.parametrize("passing", PASSINGS)
@pytest.mark.parametrize(("case", "outcome"), cases_where("vmap"))
def test_vmap(case, outcome, passing):
    check(case, outcome, passing, method="vmap")


@pytest.mark.parametrize(("case", "outcome"), cases_where("jax"))
def test_jax_backend(case, outcome):
    check(case, outcome, backend="jax")


@pytest.mark.parametrize(("case", "outcome"), cases_where("batch", "yes"))
def test_value_without_a_graph(case, outcome):
    expected = reference(case, "batch")[0]
    for mode in (torch.no_grad, torch.inference_mode):
        critic, (real, fake, alpha) = case.critic(), case.data()
        with unchanged(critic, only_state=True), case.expected_warnings(), mode():
            value = purepen.penalty(critic, None, real, fake, alpha=alpha, args=case.args, score=case.score)
        assert_same(value, expected)


def test_the_documented_table_is_the_tested_one():
    assert table("critics.md", "critic")[1:] == [[f.name, *f.cells.split()[:3]] for f in FEATURES]
