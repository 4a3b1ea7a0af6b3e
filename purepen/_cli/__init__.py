"""The `purepen` command. No framework is imported until a subcommand needs one."""

import sys
from collections.abc import Sequence

from purepen._cli import check, demo
from purepen._cli.usage import CommandError, Parser
from purepen._core.errors import MissingExtra


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    parser = Parser(prog="purepen", description="Gradient penalties as one pure call, for PyTorch and JAX.")
    commands = parser.add_subparsers(title="commands", metavar="{demo,check}", required=True)
    demo.add_arguments(commands.add_parser("demo", help=demo.__doc__, description=demo.__doc__))
    check.add_arguments(commands.add_parser("check", help=check.__doc__, description=check.__doc__))
    try:
        options = parser.parse_args(argv)
        return options.run(options)
    except (CommandError, MissingExtra) as error:
        print(f"purepen: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("purepen: interrupted; nothing was written.", file=sys.stderr)
        return 130
