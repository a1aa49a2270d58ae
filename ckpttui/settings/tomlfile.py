"""Reads a TOML file into a dataclass, and points at the line of whatever is wrong in it.

A field is a key, and a field whose type is a dataclass is a table. msgspec checks each value
against its field's type. Where people may write a value in several ways, the type is
`Annotated[float, parse]`: `parse` runs first, and raises `ValueError` with advice.
"""

import dataclasses
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from ckpttui.errors import BadSettings
from ckpttui.support import files
from ckpttui.support.text import KIB

VERSION = 1
_MAX_BYTES = 256 * KIB
# Quoted text is matched only so that a `True` inside it is passed over.
_QUOTED_OR_BOOLEAN = r"""(?i)"(?:\\.|[^"\\\n])*"|'[^'\n]*'|\b(true|false)\b"""


class BadKey(ValueError):
    """A problem with one key. `keys` leads to it, from the outermost table inwards."""

    def __init__(self, problem: str, *keys: str) -> None:
        super().__init__(problem)
        self.keys = keys


def read(path: Path, kind: type) -> dict[str, Any]:
    """The fields of the dataclass `kind` that the file sets."""
    # Imported here, so that a user with no config file does not pay for it at start-up.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    source = _standard_toml(_read_text(path))
    try:
        document = tomllib.loads(source)
    except (ValueError, RecursionError) as error:
        hint = 'Text needs straight quotes, as in: theme = "dark"'
        raise BadSettings(f"{path} is not valid TOML: {error}. {hint}") from None
    try:
        version = normal_keys(document).get("version", VERSION)
        if str(version).strip() != str(VERSION):
            raise BadKey(f"this ckpttui reads version {VERSION}, not {version!r}", "version")
        return _fields({k: v for k, v in document.items() if normal(k) != "version"}, kind)
    except BadKey as error:
        line = _line_of(error.keys, source)
        where = f"{path}, line {line}" if line else path
        raise BadSettings(f"{where}: {error.keys[-1]}: {error}") from None


def normal(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def normal_keys(table: object, known: Collection[str] | None = None) -> dict[str, Any]:
    """The table with its keys in lower case, and `_` for `-`."""
    if not isinstance(table, dict):
        raise ValueError("it must be a table: its name in [brackets], then one key a line")
    result = {}
    for written, value in table.items():
        if (key := normal(written)) in result:
            raise BadKey("it is set twice. Keep one", key)
        if known is not None and key not in known:
            raise BadKey(f"no such key. {suggest(key, known)}", key)
        result[key] = value
    return result


def suggest(name: str, known: Collection[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}"


def _fields(table: object, kind: type) -> dict[str, Any]:
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    fields = {}
    for key, value in normal_keys(table, types).items():
        try:
            fields[key] = _convert(value, types[key])
        except BadKey as error:
            raise BadKey(str(error), key, *error.keys) from None
        except (ValueError, msgspec.ValidationError) as error:
            raise BadKey(str(error), key) from None
    return fields


def _convert(value: object, kind: Any) -> object:
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**_fields(value, kind))
    for parse in filter(callable, getattr(kind, "__metadata__", ())):
        value = parse(value)
    return msgspec.convert(value, kind)


def _line_of(keys: tuple[str, ...], source: str) -> int | None:
    """tomllib keeps no positions, so look for each key from the line of its table onwards."""
    lines, number = source.split("\n"), 0
    for key in keys:
        name = re.escape(key).replace("_", "[-_]")
        pattern = re.compile(rf"""(?i)[^#]*?(?<![\w-])["']?{name}["']?\s*[=\].]""")
        found = next((n for n in range(number, len(lines)) if pattern.match(lines[n])), None)
        if found is None:
            return None
        number = found
    return number + 1


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise BadSettings(f"Cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise BadSettings(f"{path} is too large to be a settings file")
    return files.decode(data)


def _standard_toml(source: str) -> str:
    """TOML forbids `True`, a lone CR, a no-break space and a final Ctrl-Z. Version 1 does not."""
    source = re.sub(r"\r\n?", "\n", source).replace("\xa0", " ").rstrip("\x1a")
    return re.sub(_QUOTED_OR_BOOLEAN, lambda found: (found[1] or "").lower() or found[0], source)
