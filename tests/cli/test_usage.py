"""What the command does before any subcommand's work."""

import subprocess
import sys

import pytest

from purepen._cli import main


@pytest.mark.parametrize("command", [[], ["demo"], ["check"]])
def test_help_imports_no_framework(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "purepen", *command, "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert done.stdout.startswith("usage: purepen")
    assert "purepen._cli" in imported
    assert not imported & {"torch", "jax", "matplotlib", "sklearn"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: {demo,check}"),
        ("train", "invalid choice: 'train'"),
        ("demo --fast", "unrecognized arguments: --fast"),
        ("demo --backend tf", "invalid choice: 'tf'"),
        ("demo --steps 0", "--steps: needs a whole number from 1"),
        ("demo --steps 1.5", "got '1.5'"),
        ("demo --seed -1", "--seed: needs a whole number from 0"),
        ("demo --kind wgangp", "Did you mean 'wgan-gp'?"),
        ("check model.py:critic", "required: --shape"),
        ("check model.py:critic --shape 8,three", "--shape needs positive sizes"),
    ],
)
def test_bad_usage_gets_one_line(line, message, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert (out, err.count("\n")) == ("", 1)
