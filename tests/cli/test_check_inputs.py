"""What `purepen check` passes to a critic, and picks from its output."""

import collections
import dataclasses

import numpy as np
import pytest

from purepen._cli import main
from purepen._cli.check.inputs import Input
from purepen._cli.check.scores import checked_path, pick
from purepen._cli.usage import CommandError

SCORES, FEATURES, PATCHES = np.zeros((8, 1)), np.zeros((8, 16)), np.zeros((8, 1, 4, 4))
Pair = collections.namedtuple("Pair", "features out")
Record = dataclasses.make_dataclass("Record", ["out", "hidden"])


@pytest.mark.parametrize("classes", [0, 1, 5])
def test_one_hot_labels_have_one_class_each(classes):
    labels = Input("--one-hot", None, (classes,)).draw(np.random.default_rng(0), 8)
    assert (labels.shape, labels.dtype) == ((8, classes), np.float32)
    assert labels.sum(1).tolist() == [min(classes, 1)] * 8


def test_class_indices_cover_the_classes():
    assert set(Input("--labels", None, (3,)).draw(np.random.default_rng(0), 64)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--labels 0", "--labels: needs a whole number from 1"),
        ("--one-hot ten", "--one-hot: needs a whole number from 0"),
        ("--labels 2y=10", "needs the name of an argument before ="),
        ("--input 8,wide", "--input needs positive sizes"),
        ("--input text=512", "as in --input text=8,512."),
        ("--labels y=2 --one-hot y=2", "argument y is given twice"),
    ],
)
def test_a_bad_input_gets_one_line(flags, message, capsys):
    assert main(["check", "model.py:critic", "--shape", "8,2", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("output", "path", "picked"),
    [
        ((FEATURES, SCORES), "1", [SCORES]),
        ({"loss": np.zeros(()), "pred": SCORES, "label": np.zeros(8, int)}, "pred", [SCORES]),
        ({"projection": SCORES, "logits": PATCHES}, "logits", [PATCHES]),
        ({"heads": [FEATURES, SCORES], "name": "D"}, "heads.1", [SCORES]),
        (Pair(FEATURES, SCORES), "out", [SCORES]),
        (Record(SCORES, (FEATURES,)), "out", [SCORES]),
        ([PATCHES, PATCHES], "all", [PATCHES, PATCHES]),
    ],
    ids=["tuple", "dict", "by name", "nested", "named tuple", "dataclass", "scales"],
)
def test_the_suggested_score_is_the_right_one(output, path, picked):
    for wrong in (None, "absent", "7", "-7"):
        with pytest.raises(CommandError, match=f"probably with --score {path}.$"):
            checked_path(wrong, output, 8)
    assert list(map(id, pick(checked_path(path, output, 8), output))) == list(map(id, picked))


def test_a_path_may_count_from_the_end_of_every_part():
    scales = [[FEATURES, PATCHES], [FEATURES, FEATURES, SCORES]]
    assert list(map(id, pick("all.-1", scales))) == [id(PATCHES), id(SCORES)]


def test_a_lone_array_needs_no_path():
    assert (checked_path(None, SCORES, 8), checked_path(None, Record(SCORES, None), 8)) == (None, "out")
    with pytest.raises(CommandError, match="one array, so leave out --score 0"):
        checked_path("0", SCORES, 8)
    with pytest.raises(CommandError, match="must return an array of scores, but it returns None"):
        checked_path(None, None, 8)
