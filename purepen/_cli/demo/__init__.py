"""Train a small convolutional GAN on handwritten digits, and draw the result."""

import argparse
import contextlib
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

from purepen._cli.demo.output import check_writable
from purepen._cli.usage import add_kind, whole_number
from purepen._core.errors import require_extra

DEFAULT_STEPS = {"torch": 3500, "jax": 10_000}
"""About two minutes' worth on two cores."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backend", choices=("torch", "jax"), default="torch", help="the framework (default: %(default)s)")
    add(
        "--steps",
        type=whole_number(1, 10**8),
        help="generator updates (default: {torch} with torch, {jax} with JAX)".format(**DEFAULT_STEPS),
    )
    add("--seed", type=whole_number(0, 2**31 - 1), default=0, help="for every draw (default: %(default)s)")
    add_kind(parser)
    add("--device", default="cpu", help="such as cpu, cuda or cuda:1 (default: %(default)s)")
    add("--out", type=Path, default="out", metavar="DIR", help="where demo.png goes (default: %(default)s)")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    needs = ["matplotlib", "sklearn", "tqdm", "psutil"]
    if options.backend == "jax":
        require_extra("all", "the JAX demo", "jax", "optax", *needs)
    else:
        require_extra("demo", "the demo", "torch", *needs)
    path = options.out.expanduser() / "demo.png"
    check_writable(path)

    with _deferred_interrupt() as stop_if_interrupted:
        from purepen._cli.demo.settings import Settings
        from purepen._cli.demo.training import run

        steps = options.steps or DEFAULT_STEPS[options.backend]
        settings = Settings(options.backend, options.kind, steps, options.seed, options.device)
        run(settings, path, stop_if_interrupted)
    return 0


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], None]]:
    """Hold a first Ctrl-C until the yielded function is called; a second one acts at once.

    Raised inside an extension's import or one of JAX's callbacks, it would be lost or become another error.
    """
    interrupted = False

    def stop_if_interrupted() -> None:
        if interrupted:
            raise KeyboardInterrupt

    def note(*_: object) -> None:
        nonlocal interrupted
        stop_if_interrupted()
        interrupted = True

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield stop_if_interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
