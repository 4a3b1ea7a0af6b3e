"""The public names, their types, and the direction of imports behind them."""

import ast
import graphlib
import importlib.metadata
import math
import subprocess
import sys
import typing
from pathlib import Path

import jax.numpy as jnp
import pytest
import torch

import purepen
from purepen._core.kinds import KINDS, KindName
from purepen._core.losses import LOSSES, LossName

PACKAGE = Path(purepen.__file__).parent
LAYERS = {"_core": 0, "_torch": 1, "_jax": 1, "_bridge": 2, "_api": 3}


def imports():
    """From each module to those of ours that it imports, at the top or in a function."""
    paths = {".".join(p.relative_to(PACKAGE.parent).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    found = {}
    for name, path in paths.items():
        statements = [
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
        ]
        pairs = [(node.module, f"{node.module}.{alias.name}") for node in statements for alias in node.names]
        found[name] = {inner if inner in paths else outer for outer, inner in pairs} & paths.keys()
    return found


def test_no_import_runs_in_a_circle_or_upwards():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()
    for name, imported in graph.items():
        layer = name.partition(".")[2].partition(".")[0]
        others = {other.split(".")[1] for other in imported if other != "purepen"} - {layer}
        assert layer not in LAYERS or all(LAYERS[other] < LAYERS[layer] for other in others), name


def test_an_editor_is_offered_every_kind_and_loss():
    assert (typing.get_args(KindName), typing.get_args(LossName)) == (tuple(KINDS), tuple(LOSSES))


def test_the_result_types_are_exported():
    x = torch.ones(2, 3)
    assert isinstance(purepen.critic_loss(torch.nn.Linear(3, 1), None, x, x)[1], purepen.Stats)
    assert issubclass(purepen.UnsupportedCritic, ValueError)


def test_the_version_is_the_installed_one():
    if not (installed := list(importlib.metadata.distributions(name="purepen"))):
        pytest.skip("purepen is not installed")
    assert purepen.__version__ == installed[0].version


TYPED = """
from typing import assert_type
import jax, purepen, torch

def use(critic: torch.nn.Module, x: torch.Tensor, y: jax.Array) -> None:
    assert_type(purepen.penalty(critic, None, x, x), torch.Tensor)
    assert_type(purepen.critic_loss(critic, None, x, x)[1].penalty, torch.Tensor)
    assert_type(purepen.input_gradients(critic, None, [x]), list[torch.Tensor])
    assert_type(purepen.value_and_grad(lambda w, x: x @ w, y, y)[0], jax.Array)
    assert_type(purepen.crosscheck(critic, None, x, x), purepen.Report)
    purepen.penalty(critic, None, {"image": x}, kind="r1").backward()
"""


def test_results_have_the_type_of_the_data(tmp_path):
    """With the project's settings, so that it finds the cache of `make test`'s own run of mypy."""
    pytest.importorskip("mypy")
    (program := tmp_path / "typed.py").write_text(TYPED)
    done = subprocess.run([sys.executable, "-m", "mypy", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_path_length_takes_score_and_kwargs():
    def generator(_, latents, *, gain):
        return gain * latents, latents

    options = {"noise": torch.tensor([[3.0, 4.0]]), "decay": 0.5, "score": lambda out: out[0]}
    assert purepen.path_length(generator, None, torch.ones(1, 2), 0.0, kwargs={"gain": 2}, **options) == (
        25,
        5,
    )


@pytest.mark.parametrize("array", [torch.ones, jnp.ones], ids=["torch", "jax"])
@pytest.mark.parametrize(
    ("shape", "axis", "pixels"),
    [
        ((3, 5, 6), None, 30),
        ((5, 6, 3), None, 30),
        ((7,), None, 1),
        ((5, 6, 7), -1, 30),
        ((5, 6, 7), 2, 35),
        ((5, 6, 7), None, 42),
        ((2, 6, 3), None, 18),
    ],
)
def test_path_length_finds_the_channel_axis(shape, axis, pixels, array):
    def length():
        noise = array((1, *shape))
        options = {"noise": noise, "decay": 1.0, "channel_axis": axis}
        return purepen.path_length(lambda _, z: z.sum() * noise, None, array((1, 1)), 0.0, **options)[1]

    if array is jnp.ones and pixels in (42, 18):
        with pytest.raises(ValueError, match="channel_axis must"):
            length()
    else:
        assert float(length()) == pytest.approx(math.prod(shape) / pixels**0.5)
