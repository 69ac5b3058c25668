"""Atomic file replacement: a failed write leaves the existing file intact."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block finishes without an exception.

    An existing file keeps its mode, a symbolic link is followed, and no other file is changed.
    """
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():  # Such as a pipe.
        yield path
        return
    path = path.resolve()
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its directory does not exist")
    # Not from `tempfile`: on Windows, a file inherits the private permissions of such a directory.
    temporary_directory = path.with_name(f".fastmc-{secrets.token_hex(8)}")
    temporary_directory.mkdir()
    try:
        yield (temporary_path := temporary_directory / path.name)
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        shutil.rmtree(temporary_directory)
