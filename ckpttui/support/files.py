"""Reading and writing small files.

Others may be able to write to the directory, so a write never follows a symlink.
"""

import itertools
import os
from contextlib import suppress
from pathlib import Path


def write_new(wanted: Path, data: bytes) -> Path:
    """Write to `wanted` or, where that is taken, to the same name with a number. Returns which."""
    path, numbers = wanted, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            _create(path, data)
            return path
        path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")


def replace(path: Path, data: bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    draft = path.with_name(f".ckpttui-{os.urandom(8).hex()}")
    _create(draft, data)
    try:
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def private(path: str, flags: int) -> int:
    """An opener for a file to append to, which only its owner may read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _create(path: Path, data: bytes) -> None:
    file = path.open("xb")
    try:
        with file:
            file.write(data)
    except OSError:
        path.unlink()
        raise


def decode(data: bytes) -> str:
    """The text of a file that a person may have saved: UTF-8, or what its BOM says."""
    import json

    return data.decode(json.detect_encoding(data), errors="replace")
