"""Write the picture without ever leaving half of one."""

import os
import tempfile
from pathlib import Path

from purepen._cli.usage import CommandError


def check_writable(path: Path) -> None:
    """Make `path`'s folder and try it, so that no training is spent on a picture that cannot be saved."""
    try:
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
        if path.parent.is_file():
            raise NotADirectoryError(f"{path.parent} is a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise _unwritable(path, error) from None


def replace(path: Path, content: bytes) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(content)
            os.replace(draft, path)
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> CommandError:
    return CommandError(f"cannot write {path}: {error.strerror or error}. Choose another folder with --out.")
