"""Bad input raises an error that names the argument, what came and the remedy."""

import functools
import re
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import purepen
from purepen import Kind


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


class Setup:
    """A valid call in one framework, with a critic that counts its runs."""

    def __init__(self, name):
        self.name, self.runs = name, 0
        self.backend = "jax" if name == "oracle" else "auto"
        self.detach = jax.lax.stop_gradient if name == "jax" else torch.detach

    def critic(self, w, x, *args, **kwargs):
        self.runs += 1
        return x @ w

    def call(self, function=purepen.penalty, **changes):
        def convert(value):
            if not isinstance(value, np.ndarray):
                return value
            return jnp.asarray(value) if self.name == "jax" else torch.tensor(value)

        given = {"critic_fn": self.critic, "params": ones(3), "real": ones(5, 3), "fake": ones(5, 3)}
        given = {**given, "key": 0, "backend": self.backend, **changes}
        return function(**jax.tree.map(convert, given))


@pytest.fixture(params=["torch", "jax", "oracle"])
def setup(request):
    return Setup(request.param)


def assert_says(error, *phrases):
    assert [phrase for phrase in phrases if phrase not in str(error.value)] == [], str(error.value)


BEFORE_THE_CRITIC_RUNS = {
    "3 fakes": ({"fake": ones(3, 3)}, ValueError, "real and fake", "(5, 3) and (3, 3)", "as many"),
    "1 fake": ({"fake": ones(1, 3)}, ValueError, "real and fake", "(5, 3) and (1, 3)", "as many"),
    "narrow fake": ({"fake": ones(5, 1)}, ValueError, "real and fake", "(5, 1)", "must be equal"),
    "no fake": ({"fake": None}, ValueError, "fake is needed", "None", '"r1"'),
    "no fake for r2": ({"fake": None, "kind": "r2"}, ValueError, "fake is needed", "Pass it"),
    "other tree": ({"fake": {"x": ones(5, 3)}}, ValueError, "fake", "structure of real", "Nest"),
    "empty": ({"real": ones(0, 3), "fake": ones(0, 3)}, ValueError, "real", "(0, 3)", "Skip"),
    "empty fake": ({"fake": ones(0, 3), "kind": "r1+r2"}, ValueError, "fake", "(0, 3)", "Skip"),
    "no batch axis": ({"real": ones()}, ValueError, "real", "batch axis", "()"),
    "integers": ({"real": ones(5, 3, dtype="uint8")}, TypeError, "real", "uint8", "Cast"),
    "booleans": ({"fake": ones(5, 3, dtype="bool")}, TypeError, "fake", "bool", "Cast"),
    "complex": ({"real": ones(5, 3, dtype="complex64")}, TypeError, "real", "complex64", "imaginary"),
    "two dtypes": ({"fake": ones(5, 3, dtype="float16")}, TypeError, "real and fake", "float16", "Cast"),
    "a list": ({"real": [[1.0, 2.0, 3.0]] * 5}, TypeError, "real must be an array", "list"),
    "a loader's batch": ({"real": [ones(5, 3), ones(5, dtype="int32")]}, TypeError, "real", "labels in args"),
    "swapped": ({"params": ones(5, 3), "real": None}, TypeError, "real", "(critic_fn, params, real, fake)"),
    "swapped with a tree": (
        {"params": ones(5, 3), "real": {"w": ones(3), "b": ones(1)}},
        ValueError,
        "params and real swapped",
    ),
    "critic not callable": ({"critic_fn": ones(3)}, TypeError, "critic_fn", "The order is"),
    "short alpha": ({"alpha": ones(3)}, ValueError, "alpha", "(5,)", "(3,)", "Leave it out"),
    "one alpha": ({"alpha": ones(1)}, ValueError, "alpha", "(5,)", "(1,)"),
    "alpha a float": ({"alpha": 0.5}, (TypeError, ValueError), "alpha", "0.5"),
    "mask": ({"mask": ones(5, 2)}, ValueError, "mask", "(5, 3)", "(5, 2)", "Add axes"),
    "mask of higher rank": ({"mask": ones(5, 1, 3)}, ValueError, "mask", "(5, 1, 3)"),
    "misspelt kind": ({"kind": "wgan-pg"}, ValueError, "kind", "'wgan-pg'", "Did you mean 'wgan-gp'"),
    "misspelt dragan": ({"kind": "dragon"}, ValueError, "kind", "Did you mean 'dragan'"),
    "kind None": ({"kind": None}, TypeError, "kind", "None", '"wgan-gp"'),
    "misspelt backend": ({"backend": "pytorch"}, ValueError, "backend", "Did you mean 'torch'"),
    "method": ({"method": "loop"}, ValueError, "method", "'loop'", "'vmap'"),
    "reduction": ({"reduction": "sum"}, ValueError, "reduction", "'sum'", "'none'"),
    "max for each": ({"kind": "max-gp", "reduction": "none"}, ValueError, "reduction", '"zero-gp"'),
    "chunk_size 0": ({"chunk_size": 0}, ValueError, "chunk_size", "positive", "0"),
    "chunk_size 2.5": ({"chunk_size": 2.5}, TypeError, "chunk_size", "int", "2.5"),
    "weights": ({"weight": ones(5)}, ValueError, "weight", "(5,)", 'reduction="none"'),
    "key": ({"key": 0.5}, TypeError, "key", "0.5", "int"),
    "bare args": ({"args": ones(5)}, TypeError, "args", "args=(labels,)"),
    "score an index": ({"score": 0}, TypeError, "score", "lambda out: out[0]"),
    "spare rows": ({"kind": Kind(pack=2)}, ValueError, "real", "pack=2", "got 5", "Drop"),
    "axes": ({"kind": Kind(axes=2)}, ValueError, "axes", "(5, 3)", "axes=None"),
    "misspelt loss": ({"function": purepen.critic_loss, "loss": "hing"}, ValueError, "loss", "mean 'hinge'"),
    "unpaired relativistic": (
        {"function": purepen.critic_loss, "loss": "relativistic", "kind": "r1", "fake": ones(1, 3)},
        ValueError,
        "real and fake",
        "as many",
    ),
    "nothing": ({"function": purepen.critic_loss, "loss": None, "kind": None}, ValueError, "loss and kind"),
    "a leak across samples": ({"function": purepen.per_sample_grads, "kind": "dragan"}, ValueError, "dragan"),
}

BAD_SCORES = {
    "a mean": (lambda w, x: (x @ w).mean(), ValueError, "critic_fn", "batch axis", "()", "not their mean"),
    "batch last": (lambda w, x: (x * w).T, ValueError, "critic_fn", "batch axis first"),
    "flattened": (lambda w, x: (x * w).reshape(-1), ValueError, "critic_fn", "(15,)", "flattened"),
    "two arrays": (lambda w, x: (x @ w, x), ValueError, "score must", "2 arrays", "lambda out: out[0]"),
    "None": (lambda w, x: None, TypeError, "critic_fn", "None", "score="),
    "decisions": (lambda w, x: x @ w > 0, TypeError, "critic_fn", "bool", "logits"),
    "input ignored": (lambda w, x: w[0] + 0 * (x[:, 0] > 0), ValueError, "critic_fn", "path", "detach"),
}


@pytest.mark.parametrize("name", BEFORE_THE_CRITIC_RUNS)
def test_refused_before_the_critic_runs(setup, name):
    changes, kind, *phrases = BEFORE_THE_CRITIC_RUNS[name]
    with pytest.raises(kind) as error:
        setup.call(**changes)
    assert_says(error, *phrases)
    assert setup.runs == 0


@pytest.mark.parametrize("method", ["batch", "vmap"])
@pytest.mark.parametrize("name", BAD_SCORES)
def test_bad_scores(setup, name, method):
    critic, kind, *phrases = BAD_SCORES[name]
    with pytest.raises(kind) as error:
        setup.call(critic_fn=critic, method=method)
    assert_says(error, *phrases)


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}], ids=str)
@pytest.mark.parametrize("where", ["input", "score"])
def test_a_stray_detach(setup, where, options):
    critics = {"input": lambda w, x: setup.detach(x) @ w, "score": lambda w, x: setup.detach(x @ w)}
    with pytest.raises(ValueError, match=r"critic_fn needs a differentiable path.*detach"):
        setup.call(critic_fn=critics[where], **options)


@pytest.mark.parametrize(
    "options", [{"chunk_size": 2}, {"function": purepen.per_sample_grads}], ids=["chunks", "per sample"]
)
def test_interacting_samples(setup, options):
    with pytest.raises(ValueError, match=r"(chunk_size|per_sample_grads) needs.*interact.*instance norm"):
        setup.call(critic_fn=lambda w, x: (x - setup.detach(x.mean(0))) @ w, **options)


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 2}], ids=str)
@pytest.mark.parametrize("kind", [KeyError, RuntimeError])
def test_the_critic_s_own_exception_keeps_its_type_and_traceback(setup, kind, options):
    raised = kind("mine")

    def broken_critic(w, x):
        raise raised

    with pytest.raises(kind) as error:
        setup.call(critic_fn=broken_critic, **options)
    assert error.value is raised
    assert traceback.extract_tb(error.tb)[-1].name == "broken_critic"


@pytest.mark.parametrize(("spelling", "name"), [("WGAN_GP", "wgan-gp"), ("R1+r2", "r1+r2")])
def test_a_kind_s_case_and_underscores_are_forgiven(setup, spelling, name):
    assert setup.call(kind=spelling) == setup.call(kind=name)


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"points": "reals"}, ValueError, "points.*Did you mean 'real'"),
        ({"term": "onesided"}, ValueError, "term.*Did you mean 'one-sided'"),
        ({"power": 0.5}, ValueError, "power.*at least 1.*0.5"),
        ({"eps": -1e-8}, ValueError, "eps.*at least 0"),
        ({"target": float("nan")}, ValueError, "target must be finite"),
        ({"target": "1"}, TypeError, "target.*number"),
        ({"pack": 0}, ValueError, "pack.*positive"),
        ({"axes": (0, 1)}, ValueError, "axes.*batch axis.*use pack"),
        ({"term": "difference", "noise": 0}, ValueError, "noise > 0"),
    ],
)
def test_a_bad_kind(fields, kind, message):
    with pytest.raises(kind, match=message):
        Kind(**fields)


X, ELSEWHERE = torch.ones(5, 3), torch.ones(5, 3, device="meta")


@pytest.mark.parametrize(
    ("inputs", "options", "kind", "message"),
    [
        ((X, X), {}, TypeError, r"params.*swapped with real.*penalty\(critic, None, real, fake\)"),
        ((X, None, X), {}, TypeError, "params.*swapped with real"),
        (({"wieght": X}, X, X), {}, ValueError, "params.*'wieght'.*named_parameters"),
        ((None, X, ELSEWHERE), {}, ValueError, f"fake.*device, {X.device}; got meta.*Move"),
        ((None, ELSEWHERE, ELSEWHERE), {}, ValueError, f"real.*device.*{X.device}; got meta.*Move"),
        ((None, X, X), {"alpha": ELSEWHERE}, ValueError, "alpha.*device.*Move"),
        ((None, X, X), {"mask": ELSEWHERE}, ValueError, "mask.*device.*Move"),
        ((None, X.double(), X.double()), {}, TypeError, "real.*float32; got torch.float64.*Cast"),
    ],
)
def test_a_module_is_not_run_on_bad_input(inputs, options, kind, message):
    critic, runs = nn.Linear(3, 1), []
    critic.register_forward_pre_hook(lambda *_: runs.append(1))
    with pytest.raises(kind, match=message):
        purepen.penalty(critic, *inputs, **options)
    assert not runs


def test_half_data_for_a_float32_module():
    with pytest.raises(TypeError, match=r"float32; got torch\.bfloat16.*autocast"):
        purepen.penalty(nn.Linear(3, 1), None, X.bfloat16(), kind="r1")


def test_a_module_where_real_belongs():
    with pytest.raises(TypeError, match=r"real must be data.*Linear.*swapped with params"):
        purepen.penalty(lambda module, x: module(x), X, nn.Linear(3, 1), kind="r1")


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ValueError, match=r'backend="jax".*pip install "purepen\[jax\]"'):
        purepen.penalty(nn.Linear(3, 1), None, X, X, backend="jax")
    with pytest.raises(ValueError, match=r'pip install "purepen\[jax\]"'):
        purepen.crosscheck(nn.Linear(3, 1), None, X, X)


def test_without_torch_a_jax_critic_is_told_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "torch._dynamo", raising=False)  # an earlier test may have loaded it
    with pytest.raises(ValueError, match="pip install torch"):
        purepen.crosscheck(lambda w, x: x @ w, jnp.ones(2), jnp.ones((3, 2)), kind="r1")


def test_what_a_jax_critic_cannot_do():
    setup = Setup("jax")
    with pytest.raises(ValueError, match=r"key"):
        jax.jit(lambda: setup.call(key=None))()
    with pytest.raises((TypeError, ValueError), match=r"real.*float64.*x64"):
        purepen.penalty(setup.critic, jnp.ones(3), np.ones((5, 3)), kind="r1")
    assert setup.runs == 0


def test_dragan_refuses_data_that_has_no_standard_deviation():
    with pytest.raises(ValueError, match="real must hold at least two numbers"):
        purepen.penalty(torch.nn.Linear(1, 1), None, torch.ones(1, 1), kind="dragan")


def _cyclic():
    tree = []
    tree += [tree, tree]
    return tree


def _deep():
    return functools.reduce(lambda tree, _: {"a": tree}, range(400), 1.0)


@pytest.mark.parametrize("make", [_cyclic, _deep])
@pytest.mark.parametrize("ones", [torch.ones, jnp.ones], ids=["torch", "jax"])
def test_a_cyclic_or_absurdly_nested_pytree_is_named(ones, make):
    x, tree = ones((4, 2)), make()
    sound = {"critic_fn": lambda _, x, *args, **kwargs: x * x, "params": None, "real": x, "fake": x}
    for name, change in {
        **{name: {name: tree} for name in ("params", "real", "fake", "mask", "alpha", "noise")},
        "args[1]": {"args": (x, tree)},
        "fake_kwargs['t']": {"fake_kwargs": {"t": tree}},
        "critic_fn's output": {"critic_fn": lambda _, x: (x * x, tree)},
        "extra's aux": {"extra": lambda real, fake: (real.sum(), tree)},
    }.items():
        with pytest.raises(ValueError, match=re.escape(f"{name} must be a pytree of at most 100 levels")):
            purepen.critic_loss(**sound | change)
    with pytest.raises(ValueError, match="output must be a pytree of at most"):
        purepen.gradient_loss(lambda _, x: (x * x, tree), None, x, score=lambda out: out[0], loss=max)


@pytest.mark.parametrize("ones", [torch.ones, jnp.ones], ids=["torch", "jax"])
def test_an_error_about_an_argument_names_its_key(ones):
    with pytest.raises(TypeError, match=r"kwargs\['text'\] must hold numbers"):
        purepen.penalty(
            lambda x, text: x, None, ones((2, 2)), kind="r1", kwargs={"text": [np.array(["a", "b"])]}
        )
