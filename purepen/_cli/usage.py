"""Reading the command line, and refusing it in one line."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from purepen._core.kinds import KINDS, check_name

if TYPE_CHECKING:
    import jax
    import torch


class CommandError(Exception):
    """The command cannot do what was asked. Its message is all that the user sees."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see `{self.prog} --help`)")


def add_kind(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kind", type=_kind, default="wgan-gp", help=f"one of {', '.join(KINDS)} (default: %(default)s)"
    )


def _kind(text: str) -> str:
    try:
        return check_name("the kind", text, KINDS)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"needs a whole number from {least} to {most:,}; got {text!r}")
        return int(text)

    return parse


def torch_device(name: str) -> "torch.device":
    """The device called `name`, once it has held a number."""
    import torch

    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise _missing_device("torch", name, error) from None
    return torch.device(name)


def jax_device(name: str) -> "jax.Device":
    import jax

    platform, _, index = name.partition(":")
    try:
        return jax.devices(platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError) as error:
        raise _missing_device("JAX", name, error) from None


def _missing_device(framework: str, name: str, error: Exception) -> CommandError:
    reason = first_line(error).split(". ")[0].rstrip(".")
    return CommandError(f"{framework} cannot use the device {name!r} here ({reason}). Try --device cpu.")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), "")
