"""What `purepen check` says of sound and unsound critics."""

import sys

import pytest
import torch
from torch import nn

from purepen._cli.check import stages
from purepen._cli.check.inputs import Input
from purepen._cli.check.results import Subject
from purepen._cli.check.stages import merging
from purepen._cli.check.trial import prepare
from purepen._cli.check.worker import critic_of, examine
from purepen._cli.usage import CommandError
from purepen._core.kinds import KINDS


class Around(nn.Module):
    """A linear critic whose gradient norm is 5, between two functions."""

    def __init__(self, before=lambda x: x, after=lambda y: y):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([3.0, 4.0]))
        self.before, self.after = before, after

    def forward(self, x):
        return self.after(self.before(x) @ self.weight)


class WrongSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.doubled = 1.999 * x + 0.001 * x.detach()
        return x**2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.doubled


def trial(critic, shape=(8, 2), kind="wgan-gp", inputs=(), score=None):
    torch.manual_seed(0)
    subject = Subject("model.py:critic", shape, kind, str(torch.get_default_device()), inputs, score)
    return prepare(critic_of(critic, subject.device), subject)


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(stages, "TIMING_SECONDS", 0)
    monkeypatch.setattr(stages, "FIXED_SECONDS", 1)  # a busy machine must not make a finding


@pytest.fixture
def without_jax(monkeypatch):
    def missing(name):
        return None if name == "jax" else sys.modules[name].__spec__

    monkeypatch.setattr("purepen._core.errors.find_spec", missing)


@pytest.mark.usefixtures("without_jax")
@pytest.mark.parametrize(
    "critic",
    [Around(), Around().double(), Around().requires_grad_(False), Around(after=lambda y: {"logits": y})],
    ids=["plain", "float64", "frozen", "dict"],
)
def test_a_linear_critic_has_known_figures(critic):
    results = dict(examine(trial(critic)))
    assert results["penalty"].figures == pytest.approx({"value": 16})
    assert results["norms"].figures == pytest.approx({"min": 5, "median": 5, "max": 5})
    assert results["interaction"].figures == {"interact": False}
    assert results["cost"].figures["textbook_error"] is None


@pytest.mark.usefixtures("without_jax")
@pytest.mark.parametrize("kind", KINDS)
def test_without_jax_only_the_oracle_is_skipped(kind):
    results = dict(examine(trial(nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.Linear(4, 1)), kind=kind)))
    oracle = results.pop("oracle")
    assert oracle.status == "skipped"
    assert oracle.summary.startswith("did not run")
    assert 'pip install "purepen[jax]"' in oracle.summary
    assert {result.status for result in results.values()} == {"ok"}


@pytest.mark.parametrize(
    ("before", "message"),
    [(torch.Tensor.detach, "stray detach()"), (lambda x: (x - 2).sqrt(), "is nan")],
    ids=["detached", "nan"],
)
def test_a_broken_penalty_is_the_only_finding(before, message):
    results = dict(examine(trial(Around(before))))
    assert [result.status for result in results.values()] == ["ok", "finding", *["skipped"] * 5]
    assert message in results["penalty"].summary


def test_zero_gradients_are_a_finding():
    assert stages.norms(trial(Around(after=lambda y: (-y).relu()))).status == "finding"


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_minibatch_statistics_are_reported_but_are_no_finding(batch):
    result = stages.interaction(trial(Around(lambda x: x - x.mean(0).detach()), (batch, 2)))
    assert (result.status, result.figures) == ("ok", {"interact": True, "batch_norm": False})


def test_batch_norm_in_training_mode_is_a_finding():
    result = stages.interaction(trial(Around(nn.BatchNorm1d(2))))
    assert (result.status, result.figures) == ("finding", {"interact": True, "batch_norm": True})


def test_a_critic_tied_to_its_batch_size_is_not_accused():
    fixed = trial(Around(lambda x: x.view(8, 2)))
    assert stages.interaction(fixed).status == "skipped"
    assert stages.oracle(fixed).figures["samples"] == 8


def test_a_failing_textbook_is_reported_but_is_no_finding():
    result = stages.cost(trial(Around(after=lambda y: nn.functional.hardsigmoid(y / 4))))
    assert result.status == "ok"
    assert "the textbook penalty fails on this critic: RuntimeError" in result.summary
    assert result.figures["seconds"].keys() == {"purepen"}


@pytest.mark.parametrize(
    ("seconds", "size", "status", "words"),
    [
        ((10, 3.1), (1, 1), "finding", "0.31 times its speed"),
        ((1, 1), (33 * 2**20, 2**20), "finding", "33.00 times its memory"),
        ((1e-3, 3.1e-4), (33_000, 1000), "ok", "fixed cost"),
        ((10, 9), (2**30, 2**30), "ok", "0.90 times its speed"),
    ],
)
def test_a_far_higher_cost_is_a_finding_unless_it_is_slight(monkeypatch, seconds, size, status, words):
    linear, names = trial(Around()), ("purepen", "textbook")
    costs = linear.critic.costs(linear)._replace(peak_bytes=dict(zip(names, size, strict=True)))
    monkeypatch.setattr(linear.critic, "costs", lambda _: costs)
    times = {name: [spent] for name, spent in zip(names, seconds, strict=True)}
    monkeypatch.setattr(stages.timing, "in_rounds", lambda *_, **__: times)
    result = stages.cost(linear)
    assert (result.status, words in result.summary) == (status, True)


def test_the_oracle_finds_a_wrong_second_derivative():
    result = stages.oracle(trial(Around(after=lambda x: WrongSquare.apply(x))))
    assert (result.status, result.figures["worst"]) == ("finding", "weight")


def test_an_op_without_translation_skips_the_oracle():
    result = stages.oracle(trial(Around(torch.special.i1e)))
    assert result.status == "skipped"
    assert "no JAX translation" in result.summary


@pytest.mark.parametrize(
    ("critic", "message"),
    [
        (nn.Linear(3, 1), r"rejects an input of shape \(8, 2\) alone: RuntimeError"),
        (nn.Bilinear(2, 2, 1), "missing 1 required positional argument.* --labels, --one-hot or --input"),
        (nn.Flatten(), "has no parameters"),
        (Around(after=lambda y: (y, y)), "returns 2 arrays.* --score 0"),
    ],
    ids=["shape", "two inputs", "no parameters", "two outputs"],
)
def test_a_critic_that_cannot_be_tried_is_bad_usage(critic, message):
    with pytest.raises(CommandError, match=message):
        trial(critic)


def _smooth(y):
    return y.tanh()


def _rolled(y):
    return y.roll(1, 0)


@pytest.mark.parametrize(
    ("after", "op", "reason"), [(_smooth, "tanh", "not piecewise linear"), (_rolled, "roll", "mixes them")]
)
def test_what_keeps_the_passes_from_merging_is_named_with_its_line(after, op, reason):
    result = merging(trial(Around(after=after)))
    line = f"test_check_stages.py:{after.__code__.co_firstlineno + 1}"
    assert (result.status, result.figures) == ("ok", {"merged": False, "op": op, "line": line})
    assert f"{op} at {line}" in result.summary
    assert reason in result.summary or torch.get_default_device().type != "cpu"


def test_a_layer_with_no_line_of_the_users_is_named_by_its_own():
    result = merging(trial(nn.Sequential(nn.Linear(2, 4), nn.SiLU(), nn.Linear(4, 1))))
    assert result.figures["line"].startswith("activation.py:")


def test_a_piecewise_linear_critic_merges_whatever_precedes_its_parameters():
    assert merging(trial(Around(before=torch.tanh, after=torch.relu))).figures == {"merged": True}


class Conditional(Around):
    """Its gradient norm is 10, if its inputs are what was asked for."""

    def forward(self, x, labels, one_hot, *, text):
        assert (labels.dtype, labels.shape, one_hot.shape[1], text.shape[1:]) == (
            torch.int64,
            (len(x),),
            3,
            (5, 7),
        )
        assert labels.max() < 10
        return {"features": x, "logits": x @ self.weight * 2 * one_hot.sum(1) + text.sum((1, 2))}


def test_every_stage_passes_the_inputs_and_picks_the_score():
    inputs = (
        Input("--labels", None, (10,)),
        Input("--input", "text", (8, 5, 7)),
        Input("--one-hot", None, (3,)),
    )
    results = dict(examine(trial(Conditional(), inputs=inputs, score="logits")))
    assert {result.status for result in results.values()} == {"ok"}
    assert results["penalty"].figures == pytest.approx({"value": 81})
    assert results["cost"].figures["textbook_error"] is None
    assert results["oracle"].figures["samples"] == 4


def test_several_scores_are_summed():
    several = trial(Around(after=lambda y: [y, torch.stack([y, y], 1)]), score="all")
    assert stages.penalty(several).figures == pytest.approx({"value": 14**2})
    assert stages.cost(several).figures["textbook_error"] is None
