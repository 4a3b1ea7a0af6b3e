"""What a conditional critic takes after the data: `--labels`, `--one-hot` and `--input`."""

import argparse
import functools
import re
from typing import NamedTuple

import numpy as np

from purepen._cli.usage import CommandError, whole_number

FLAGS = {
    "--labels": ("CLASSES", "also pass class indices below CLASSES, one for each sample"),
    "--one-hot": ("CLASSES", "also pass one-hot labels, as StyleGAN takes; 0 if it has no classes"),
    "--input": ("SHAPE", "also pass floats of this shape, batch first, such as a text embedding"),
}


class Input(NamedTuple):
    """A flag that describes one of the critic's inputs. `sizes` holds the number of classes, or the shape."""

    flag: str
    keyword: str | None
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.flag} {f'{self.keyword}=' if self.keyword else ''}{','.join(map(str, self.sizes))}"

    def draw(self, generator: np.random.Generator, batch: int) -> np.ndarray:
        if self.flag == "--input":
            return generator.random(self.sizes, np.float32)
        labels = generator.integers(max(self.sizes[0], 1), size=batch)
        if self.flag == "--labels":
            return labels
        return (labels[:, None] == np.arange(self.sizes[0])).astype(np.float32)


def add_inputs(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "conditional critics",
        "Each flag may be repeated. The arrays follow the data in the order given; write NAME= before the "
        "value to pass one by keyword, as in --labels y=10.",
    )
    for flag, (metavar, meaning) in FLAGS.items():
        group.add_argument(
            flag,
            dest="inputs",
            action="append",
            default=[],
            type=functools.partial(_read, flag),
            metavar=metavar,
            help=meaning,
        )


def _read(flag: str, text: str) -> Input:
    keyword, _, value = text.rpartition("=")
    if "=" in text and not keyword.isidentifier():
        raise argparse.ArgumentTypeError(f"needs the name of an argument before =; got {text!r}")
    if flag == "--input":
        return Input(flag, keyword or None, parse_shape(value, flag))
    classes = whole_number(1 if flag == "--labels" else 0, 10**7)(value)
    return Input(flag, keyword or None, (classes,))


def check_inputs(inputs: tuple[Input, ...], batch: int) -> None:
    keywords = [given.keyword for given in inputs if given.keyword]
    for given in inputs:
        if given.flag == "--input" and given.sizes[0] != batch:
            mended = given._replace(sizes=(batch, *given.sizes))
            raise CommandError(f"{given} must start with the batch size of --shape, as in {mended}.")
        if keywords.count(given.keyword or "") > 1:
            raise CommandError(f"the critic's argument {given.keyword} is given twice. Leave one out.")


def parse_shape(text: str, flag: str = "--shape") -> tuple[int, ...]:
    """Read a shape however it is commonly typed.

    >>> parse_shape("8x3x32x32") == parse_shape("(8, 3, 32, 32)") == parse_shape("8 3 32 32")
    True
    """
    sizes = re.split(r"\s*[,xX×]\s*|\s+", text.removeprefix("torch.Size").strip("()[], \t"))
    if not all(size.isdecimal() and 0 < int(size) < 2**31 for size in sizes):
        raise CommandError(f"{flag} needs positive sizes, batch first, as in 8,3,32,32; got {text!r}.")
    return tuple(map(int, sizes))
