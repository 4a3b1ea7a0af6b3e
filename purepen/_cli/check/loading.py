"""Find the user's critic from `path/to/model.py:name` or `package.module:name`."""

import difflib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from purepen._cli.usage import CommandError, first_line
from purepen._core.arrays import Tree
from purepen._core.errors import library_of
from purepen._core.frameworks import framework_of, is_instance

_LIBRARIES = ("torch.nn", "flax.nnx", "flax.linen", "equinox")
"""The libraries that have a class `Module`."""


def load_critic(target: str) -> Tree:
    """Import the target as Python would run it. This changes `sys.path` and `sys.argv` for good."""
    source, _, name = target.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise CommandError(
            f"the target must be path/to/model.py:name or package.module:name; got {target!r}."
        )
    # A training script that parses its arguments on import gets its defaults.
    sys.argv = [source]
    sys.path.insert(0, os.getcwd())
    try:
        is_path = source.endswith(".py") or "/" in source or os.sep in source
        module = _import_file(Path(source).expanduser()) if is_path else _import_module(source)
    except CommandError:
        raise
    except (Exception, SystemExit) as error:
        raise CommandError(f"importing {source} raised {explain(error)}") from None
    return _made(_attribute(module, source, name), name)


def explain(error: BaseException) -> str:
    """An error in one line, with the innermost place in the user's code that it passed through."""
    libraries = ("torch", "jax", "flax", "equinox", "numpy", "purepen", *sys.stdlib_module_names)
    places = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if library_of(frame) not in libraries
    ]
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}{places[-1] if places else ''}."


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise CommandError(f"there is no file {path}.")
    if path.suffix != ".py":
        raise CommandError(f"the target must be a .py file that builds the critic; got {path}.")
    path = path.resolve()
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    # Siblings are found by `import sibling`, and inside a package by `from . import sibling` too.
    sys.path[:0] = [str(root), str(path.parent)]
    if root != path.parent:
        parts = path.relative_to(root).with_suffix("").parts
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = f"_checked_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(source: str) -> ModuleType:
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):
            raise CommandError(
                f"there is no module {source}. For a file, write path/to/model.py:name."
            ) from None
        raise


def _attribute(module: ModuleType, source: str, name: str) -> Any:
    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            nearest = difflib.get_close_matches(part, [n for n in dir(found) if not n.startswith("_")], n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise CommandError(f"{source} has nothing called {name!r}.{hint}")
        found = getattr(found, part)
    return found


def _made(found: Any, name: str) -> Tree:
    if callable(found) and not _is_critic(found):
        needed = _needed_arguments(found)
        seeds = {argument: seed for argument in needed if (seed := _seed_for(argument)) is not None}
        try:
            found = found(**seeds)
        except (Exception, SystemExit) as error:
            remedy = " Name a function that builds the critic without arguments." * (len(needed) > len(seeds))
            raise CommandError(f"{name}() raised {explain(error)}{remedy}") from None
        name = f"what {name}() returns"
    if not _is_critic(found):
        raise CommandError(
            "the critic must be a Module of torch, Flax or Equinox, or (critic_fn, params) in JAX, but "
            f"{name} is of type {type(found).__name__}."
        )
    return found


def _is_critic(found: object) -> bool:
    if isinstance(found, tuple):
        return len(found) == 2 and callable(found[0]) and framework_of(found[1]) == "jax"
    return callable(found) and any(is_instance(found, library, "Module") for library in _LIBRARIES)


def _needed_arguments(factory: Any) -> list[str]:
    """The metaclasses of JAX's libraries can hide a class's own signature."""
    try:
        found = inspect.signature(
            functools.partial(factory.__init__, None) if inspect.isclass(factory) else factory
        )
    except (TypeError, ValueError):
        return []
    return [
        name
        for name, argument in found.parameters.items()
        if argument.default is argument.empty
        and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    ]


def _seed_for(argument: str) -> object:
    """What a model in JAX is initialised from, by the names that its libraries use."""
    if argument == "rngs" and "flax.nnx" in sys.modules:
        return sys.modules["flax.nnx"].Rngs(0)
    return sys.modules["jax"].random.key(0) if argument in ("key", "rng") and "jax" in sys.modules else None
