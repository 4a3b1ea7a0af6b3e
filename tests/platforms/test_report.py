"""`make gpu-report`."""

import os
import re
import subprocess
import sys

import pytest

from bench import report


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["report", "--out", str(tmp_path / "out"), *arguments])
        return report.main(), (tmp_path / "out" / "gpu-report.md").read_text()

    return run


def test_it_fails_without_a_gpu(run, monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="2"):
        run()
    assert "torch sees no GPU" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_part_that_fails_or_hangs_is_reported_and_the_next_still_runs(run, monkeypatch):
    parts = {
        "hangs": report.Part("Hangs", [["timeit", "import time; print('begun'); time.sleep(99)"]], 0),
        "fails": report.Part("Fails", [["this"], ["absent"]], 0.3),
        "passes": report.Part("Passes", [["this"]], 0.3),
    }
    monkeypatch.setattr(report, "parts", lambda *_: parts)
    monkeypatch.setattr(report, "DESCRIBE", "print('a chip')")
    monkeypatch.setattr(report, "GRACE", 1)
    status, page = run("--minutes", "0.2")
    verdicts = [line.split(" after")[0] for line in page.splitlines() if line.startswith("**")]
    assert (status, verdicts) == (1, ["**OUT OF TIME", "**FAILED", "**passed"])
    assert "begun" in page
    assert run("--parts", "passes")[0] == 0


SLOW = """
import time
def test_fails(): assert 1 == 2, "the cause"
def test_hangs(): time.sleep(99)
"""


def test_a_part_that_is_killed_keeps_its_tracebacks(run, monkeypatch, tmp_path):
    (tmp_path / "test_slow.py").write_text(SLOW)
    command = ["pytest", "-q", "-n", "2", "-p", "no:cacheprovider", str(tmp_path / "test_slow.py")]
    monkeypatch.setattr(report, "parts", lambda *_: {"slow": report.Part("Slow", [command], 0)})
    monkeypatch.setattr(report, "DESCRIBE", "print('a chip')")
    monkeypatch.setattr(report, "GRACE", 0)
    status, page = run("--minutes", "0.25")
    assert status == 1
    assert "OUT OF TIME" in page
    assert "AssertionError: the cause" in page


CRASHING = """
import os, time, pytest
@pytest.mark.parametrize("number", range(30))
def test_it(number):
    if number in (5, 6):
        # xdist itself fails if a worker dies just as it is sent tests, its own or another dead worker's.
        time.sleep(2 if number == 5 else 6)
        os._exit(1)
"""


@pytest.mark.parametrize("runner", ["make", "report"])
def test_a_crashed_worker_costs_one_test(runner, tmp_path, monkeypatch):
    (tmp_path / "test_crashing.py").write_text(CRASHING)
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--device')")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    if runner == "make":
        command = re.search(r"^PYTEST := -m (.*)", (report.ROOT / "Makefile").read_text(), re.M)[1].split()
    else:
        command = report.parts("cpu", tmp_path)["properties"].commands[0][:-1]
    command = [sys.executable, "-m", *command, "-p", "xdist.plugin", "-n", "2", "test_crashing.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert "2 failed, 28 passed" in done.stdout
