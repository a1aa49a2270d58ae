"""Reads a TOML file as people save it, and points at the line of whatever is wrong in it."""

import codecs
import difflib
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ckpttui.errors import BadSettings
from ckpttui.support.text import KIB

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
_MAX_BYTES = 256 * KIB
_BOOLEAN = re.compile(r"(?im)^([^#\n=]+=[ \t]*)(true|false)(?=[ \t]*(#|$))")


def normal(name: str) -> str:
    return name.strip().lower().replace("-", "_")


class TomlFile:
    """Keys come back in lower case, with `_` for `-`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = _BOOLEAN.sub(lambda found: found[1] + found[2].lower(), _read_text(path))
        try:
            self.values = self._normalised(tomllib.loads(self._text))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            hint = 'Text needs straight quotes, as in: theme = "dark"'
            raise BadSettings(f"{path} is not valid TOML: {error}. {hint}") from None
        version = self.values.pop("version", VERSION)
        if str(version).strip() != str(VERSION):
            raise self.error("version", f"this ckpttui reads version {VERSION}, not {version!r}")

    def error(self, key: str, problem: str) -> BadSettings:
        name = re.escape(key).replace("_", "[-_]")
        pattern = rf"""(?i)^[^#\n]*?(?<![\w-])["']?{name}["']?\s*[=\].]"""
        lines = self._text.split("\n")
        number = next((n for n, line in enumerate(lines, 1) if re.search(pattern, line)), None)
        return BadSettings(f"{self.path}{f', line {number}' if number else ''}: {key}: {problem}")

    def require_known(self, table: dict[str, Any], known: Collection[str]) -> None:
        for key in (key for key in table if key not in known):
            raise self.error(key, f"no such key. {suggest(key, known)}")

    def _normalised(self, table: dict[str, Any]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in table.items():
            if normal(key) in result:
                raise self.error(normal(key), "it is set twice. Keep one")
            result[normal(key)] = self._normalised(value) if isinstance(value, dict) else value
        return result


def suggest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}"


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise BadSettings(f"Cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise BadSettings(f"{path} is too large to be a settings file")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Every key and value is ASCII, so another encoding can only spoil a comment.
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").rstrip("\x1a")
