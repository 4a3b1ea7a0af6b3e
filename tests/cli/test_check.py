"""`purepen check`, from the command line to the report."""

import io
import json
import subprocess
import sys

import pytest

from purepen._cli import main
from purepen._cli.check import read_journal
from purepen._cli.check.inputs import parse_shape
from purepen._cli.check.progress import ACTIVITIES, Progress
from purepen._cli.check.results import STAGES, Result, Subject, as_json, as_text
from purepen._cli.usage import CommandError

NOISY = """
import atexit, os
from torch import nn
from sibling import WIDTH

print("importing")
os.write(1, b"below Python")
atexit.register(print, "leaving")

class Critic(nn.Sequential):
    def forward(self, x, y):
        return x, super().forward(x) * y[:, None]

def make_critic():
    return Critic(nn.Flatten(), nn.Linear(6, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
"""
CRASHING = """
import os, sys, torch

class Critic(torch.nn.Linear):
    def forward(self, x):
        if x.requires_grad:
            print("out of luck", file=sys.stderr, flush=True)
            os._exit(7)
        return super().forward(x)

critic = Critic(2, 1)
"""
SUBJECT = Subject("model.py:critic", (8, 2), "r1", "cpu")
LATE = Result("skipped", "did not finish")


def journal(*stages):
    return "".join(json.dumps([stage, Result("ok", "fine")]) + "\n" for stage in stages)


def test_json_is_alone_on_stdout_whatever_the_critic_prints(tmp_path):
    (tmp_path / "model.py").write_text(NOISY)
    (tmp_path / "sibling.py").write_text("WIDTH = 4")
    arguments = [f"{tmp_path}/model.py:make_critic", "--shape", "8", "2", "3", "--json", "--seconds", "900"]
    arguments += ["--labels", "y=10", "--score", "-1"]
    done = subprocess.run(
        [sys.executable, "-m", "purepen", "check", *arguments], capture_output=True, text=True
    )
    report = json.loads(done.stdout)
    assert done.returncode == 0
    assert done.stderr.endswith(f"[7/7] {ACTIVITIES['oracle']}\n")
    assert {line.partition(" ")[2] for line in done.stderr.splitlines()} <= set(ACTIVITIES.values())
    assert (report["inputs"], report["score"]) == (["--labels y=10"], "-1")
    assert (report["ok"], report["shape"], report["critic"]["parameters"]) == (True, [8, 2, 3], 33)
    assert [report[stage]["status"] for stage in STAGES] == ["ok"] * len(STAGES)
    assert report["cost"]["seconds"].keys() == report["cost"]["peak_bytes"].keys() == {"purepen", "textbook"}


def test_the_workers_own_lines_are_not_named_as_the_users(tmp_path, capsys):
    (tmp_path / "model.py").write_text(
        "import torch\ncritic = torch.nn.Linear(2, 1)\ncritic.forward = torch.ones_like"
    )
    assert main(["check", f"{tmp_path}/model.py:critic", "--shape", "8x2", "--seconds", "900"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert "raised ValueError: critic_fn needs a differentiable path" in report
    assert "worker.py" not in report


def test_a_crash_is_a_finding(tmp_path, capsys):
    (tmp_path / "model.py").write_text(CRASHING)
    assert main(["check", f"{tmp_path}/model.py:critic", "--shape", "8x2", "--seconds", "900"]) == 1
    assert "FINDING  ended Python with status 7. out of luck" in capsys.readouterr().out


def test_bad_usage_is_json_too(tmp_path, capsys):
    assert (
        main(["check", f"{tmp_path}/absent.py:critic", "--shape", "8x2", "--json", "--seconds", "900"]) == 2
    )
    out, err = capsys.readouterr()
    message = f"there is no file {tmp_path}/absent.py."
    assert (json.loads(out), err) == ({"ok": False, "error": message}, f"purepen: {message}\n")


def test_code_that_never_returns_is_stopped(tmp_path, capsys):
    (tmp_path / "model.py").write_text("import threading; threading.Event().wait()")
    assert main(["check", f"{tmp_path}/model.py:critic", "--shape", "8x2", "--seconds", "1"]) == 2
    assert "did not finish in 1 s" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["8,3,32", "8x3x32", "(8, 3, 32)", "8 3 32", "[8,3,32,]", "8 × 3 X 32", "torch.Size([8, 3, 32])"]
)
def test_shape_spellings(text):
    assert parse_shape(text) == (8, 3, 32)


@pytest.mark.parametrize("text", ["", "8,,3", "8,0", "8,-3", "8.5", "N,3", "8x", "9" * 30])
def test_bad_shapes(text):
    with pytest.raises(CommandError, match="positive sizes"):
        parse_shape(text)


def test_stages_cut_short_are_named():
    results = read_journal(
        journal("critic", "penalty", "norms", "interaction", "merging") + '["cost", ["o', LATE
    )
    assert list(results) == list(STAGES)
    assert (results["cost"], results["oracle"].summary) == (LATE, "did not run")
    assert as_text(SUBJECT, results).endswith("No findings; 2 skipped.")


def test_an_unfinished_penalty_is_not_a_pass():
    with pytest.raises(CommandError, match="the penalty did not finish"):
        read_journal(journal("critic"), LATE)


def test_json_has_no_nan():
    report = json.loads(as_json(SUBJECT, {"penalty": Result("finding", "is nan", {"value": float("nan")})}))
    assert (report["ok"], report["penalty"]["value"]) == (False, None)


def test_a_long_finding_is_cut_to_fit_the_screen():
    results = read_journal(journal(*STAGES), LATE) | {"penalty": Result("finding", "word " * 1000)}
    lines = as_text(SUBJECT, results).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream):
    progress = Progress(stream, 55)
    for stage, seconds in [("critic", 0), ("penalty", 3), ("oracle", 4), ("oracle", 4.1), ("oracle", 5)]:
        progress.show(stage, seconds)
    progress.close()
    return stream.getvalue()


def test_a_log_gets_one_line_for_each_stage():
    assert list(ACTIVITIES) == list(STAGES)
    assert shown(io.StringIO()) == f"[2/7] {ACTIVITIES['penalty']}\n[7/7] {ACTIVITIES['oracle']}\n"


def test_a_terminal_gets_one_line_that_counts_and_is_erased():
    _, *lines, blank, rest = shown(Terminal()).split("\r")
    assert [line[:9] for line in lines] == ["[1/7] 0 s", "[2/7] 3 s", "[7/7] 4 s", "[7/7] 5 s"]
    assert (blank, rest) == (" " * len(lines[-1]), "")
