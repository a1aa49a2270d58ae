"""Reading and writing small files.

Others may be able to write to the directory, so a write never follows a symlink.
"""

import itertools
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from ckpttui.support.text import size

# These limits hold for every TOML or JSON file that a user hands in.
MAX_DEPTH, MAX_KEY_LENGTH = 16, 128
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
KEY_TOO_LONG = f"a key is longer than the limit of {MAX_KEY_LENGTH} characters"
_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def write_new(wanted: Path, data: bytes) -> Path:
    """Writes to `wanted`, or to that name with a number if it is taken. Returns the path used."""
    path, numbers = wanted, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            _create(path, data)
            return path
        path = wanted.with_stem(f"{wanted.stem}-{next(numbers)}")


def replace(path: Path, data: bytes) -> None:
    """Replaces the file atomically, so that a reader sees either the old content or the new."""
    draft = path.with_name(f".ckpttui-{os.urandom(8).hex()}")
    _create(draft, data)
    try:
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def publish(path: Path, data: bytes) -> bool:
    """Like `replace`, for a file that every user can read. Returns whether its content changed.

    It makes any missing folders. The umask must not change meanwhile, so this is not for threads.
    """
    with suppress(FileNotFoundError):
        if path.read_bytes() == data:
            return False
    umask = os.umask(0o022)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(path, data)
    finally:
        os.umask(umask)
    return True


def private(path: str, flags: int) -> int:
    """Serves as the `opener` of a file that only its owner may read."""
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _create(path: Path, data: bytes) -> None:
    file = path.open("xb")
    try:
        with file:
            file.write(data)
    except OSError:
        path.unlink()
        raise


def read_text(path: Path, max_bytes: int, pipes: bool = False) -> str:
    """Returns the text of a file that a person may have saved: UTF-8, or what its BOM says.

    Raises `ValueError` if the file is too large. Reading a pipe or a device can wait for ever, so
    these raise it too, unless `pipes` is set.
    """
    import webencodings

    if not (pipes or stat.S_ISREG(path.stat().st_mode)):
        raise ValueError("it is not a regular file")
    with open(path, "rb", opener=None if pipes else _without_waiting) as file:
        data = file.read(max_bytes + 1) or b""
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than the limit of {size(max_bytes)}")
    text: str = webencodings.decode(data, "utf-8", errors="replace")[0]
    return text


def read_json(path: Path, max_bytes: int) -> str:
    """Returns the text of a JSON file for parsing. Raises `ValueError` if it exceeds a limit."""
    text = read_text(path, max_bytes)
    unescaped = text.replace("\\\\", "_").replace('\\"', "_")
    if re.search(rf'"[^"]{{{MAX_KEY_LENGTH + 1},}}"\s*:', unescaped):
        raise ValueError(KEY_TOO_LONG)
    brackets = re.sub(r'"[^"]*"', "", unescaped).encode().translate(_SQUARE, _NOT_BRACKETS)
    for _ in range(MAX_DEPTH):  # Each pass removes the innermost level.
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets or b"[" * (MAX_DEPTH + 1) in brackets:
        raise ValueError(TOO_DEEP)
    return text


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)
