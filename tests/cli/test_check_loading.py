"""How `purepen check` finds a critic."""

import sys

import pytest

from purepen._cli.check.loading import load_critic
from purepen._cli.usage import CommandError

MODEL = """
import argparse, types
from torch import nn
from sibling import WIDTH

parser = argparse.ArgumentParser()
parser.parse_args()

class Critic(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 1)

def make_critic():
    return Critic()

def sized(width): ...
def forgetful(): ...

instance = Critic()
nets = types.SimpleNamespace(critic=instance)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    files = {
        "plain/model.py": MODEL,
        "plain/random.py": MODEL,
        "plain/sibling.py": "WIDTH = 3",
        "gans/__init__.py": "",
        "gans/model.py": MODEL.replace("from sibling", "from .sibling"),
        "gans/sibling.py": "WIDTH = 3",
        "broken.py": "\n1 / 0",
        "exiting.py": "raise SystemExit(3)",
        "needy.py": "import absent_dependency",
        "weights.pt": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", ["purepen", "check"])
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in (getattr(sys.modules[name], "__file__", None) or ""):
            del sys.modules[name]


@pytest.mark.parametrize("source", ["plain/model.py", "plain/random.py", "gans/model.py", "gans.model"])
@pytest.mark.parametrize("name", ["make_critic", "Critic", "instance", "nets.critic"])
def test_a_factory_class_or_instance_is_found(source, name):
    assert load_critic(f"{source}:{name}").in_features == 3
    assert hasattr(sys.modules["random"], "shuffle")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("plain/model.py", "must be path/to/model.py:name"),
        ("plain/model.py:", "must be path/to/model.py:name"),
        ("absent.py:critic", "there is no file absent.py."),
        ("./weights.pt:critic", "must be a .py file"),
        ("gans.absent:critic", "there is no module gans.absent."),
        ("needy:critic", "No module named 'absent_dependency' (needy.py, line 1)"),
        ("broken.py:critic", "ZeroDivisionError: division by zero (broken.py, line 2)"),
        ("exiting.py:critic", "raised SystemExit: 3"),
        ("plain/model.py:make_critc", "Did you mean 'make_critic'?"),
        ("plain/model.py:sized", "builds the critic without arguments"),
        ("plain/model.py:forgetful", "what forgetful() returns is of type NoneType"),
        ("plain/model.py:WIDTH", "WIDTH is of type int"),
    ],
)
def test_a_bad_target_gets_one_line(target, message):
    with pytest.raises(CommandError) as raised:
        load_critic(target)
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)
