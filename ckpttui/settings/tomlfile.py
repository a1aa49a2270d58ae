"""Reads a TOML file into a dataclass, and points at the line of whatever is wrong in it.

A field is a key, and a field whose type is a dataclass is a table. msgspec checks each value
against its field's type. Where people may write a value in several ways, the type is
`Annotated[float, parse]`: `parse` runs first, and raises `ValueError` with advice.
"""

import dataclasses
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ckpttui.errors import BadSettings
from ckpttui.support import files
from ckpttui.support.text import KIB

VERSION = 1
MAX_BYTES = 256 * KIB
_MAX_VALUE_LENGTH = 4096
_MAX_PROBLEM_LENGTH = 500
# Closing quotes are optional, so that an unclosed string is scanned only once.
_STRING_OR_COMMENT = (
    r'"""(?:\\.?|[^\\])*?(?:"{3,5}|\Z)|"(?:\\[^\n]|[^"\\\n])*"?'
    r"|'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*"
)
_WORD_AND_DELIMITER = r"([^\n=,\[\]{}]*)(.?)"


class BadKey(ValueError):
    """Reports a problem with one key. `keys` is its path, from the outermost table inwards."""

    def __init__(self, problem: str, *keys: str | int) -> None:
        """A number is a place in a list of tables."""
        super().__init__(problem)
        self.keys = keys


class TableList(NamedTuple):
    """Marks a field that is written as `[[name]]`, once for each of its dataclasses."""

    kind: type
    most: int


def read(path: Path, kind: type, pipes: bool = True) -> dict[str, Any]:
    """Returns those fields of the dataclass `kind` that the file sets."""
    # The parser is imported here, so that a user with no config file starts up without it.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        source = _standard_toml(files.read_text(path, MAX_BYTES, pipes))
    except OSError as error:
        raise BadSettings(f"Cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise BadSettings(f"Cannot use {path}: {error}. Check that it is the right file") from None
    _check_limits(path, source)
    try:
        document = tomllib.loads(source)
    except ValueError as error:
        hint = 'Write each setting like theme = "dark", with straight quotes around text'
        hint = "Save it as UTF-8" if "\0" in source else hint
        raise BadSettings(f"{path} is not valid TOML: {_shortened(error)}. {hint}") from None
    try:
        version = normal_keys(document).get("version", VERSION)
        if (version.strip() if isinstance(version, str) else version) not in (
            VERSION,
            f"{VERSION}",
        ):
            raise BadKey(
                f"this ckpttui reads version {VERSION} only. Write that, or upgrade", "version"
            )
        return _fields({k: v for k, v in document.items() if normal(k) != "version"}, kind)
    except BadKey as error:
        line = _line_of(error.keys, source)
        where = f"{path}, line {line}" if line else path
        name = [key for key in error.keys if isinstance(key, str)][-1]
        raise BadSettings(f"{where}: {name}: {_shortened(error)}") from None


def normal(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def normal_keys(table: object, known: Collection[str] | None = None) -> dict[str, Any]:
    """Returns the table with its keys in lower case, and with `_` in place of `-`."""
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
    for parse in getattr(kind, "__metadata__", ()):
        if isinstance(parse, TableList):
            return tuple(_tables(value, parse))
        value = parse(value) if callable(parse) else value
    return msgspec.convert(value, kind)


def _tables(value: object, expected: TableList) -> Iterator[object]:
    if not isinstance(value, list):
        raise ValueError("write each as a table of its own, with its name in [[double brackets]]")
    if len(value) > expected.most:
        raise ValueError(f"there are more than the limit of {expected.most}. Merge some")
    for index, table in enumerate(value):
        try:
            yield _convert(table, expected.kind)
        except ValueError as error:
            raise BadKey(str(error), index, *getattr(error, "keys", ())) from None


def _line_of(keys: tuple[str | int, ...], source: str) -> int | None:
    """Searches for each key from the line of its table onwards, as tomllib keeps no positions."""
    lines, number = [" ".join(line.split()) for line in source.split("\n")], 0
    found: list[int] = []
    for key in keys:
        if isinstance(key, str):
            name = re.escape(key).replace("_", "[-_]")
            pattern = re.compile(rf"""(?i)[^#]*?(?<![\w-])["']?{name}["']?\s*[=\].]""")
            found = [n for n in range(number, len(lines)) if pattern.match(lines[n])]
        if not found:
            return None
        number = found[min(key, len(found) - 1) if isinstance(key, int) else 0]
    return number + 1


def _check_limits(path: Path, source: str) -> None:
    """Runs before the parser, whose time and memory grow with the square of a key's parts."""

    def mask(found: re.Match[str]) -> str:
        return (" " if found[0].startswith("#") else "x") * len(found[0])

    masked = re.sub(_STRING_OR_COMMENT, mask, source, flags=re.DOTALL)
    depth, in_value = 0, False
    for found in re.finditer(_WORD_AND_DELIMITER, masked, re.DOTALL):
        word, delimiter = found[1].strip(), found[2]
        problem = None
        if (delimiter == "=" or not in_value) and len(word) > files.MAX_KEY_LENGTH:
            problem = files.KEY_TOO_LONG
        elif len(word) > _MAX_VALUE_LENGTH:
            problem = f"a value is longer than the limit of {_MAX_VALUE_LENGTH} characters"
        elif max(depth, word.count(".") + 1) > files.MAX_DEPTH:
            problem = files.TOO_DEEP
        if problem:
            line = source.count("\n", 0, found.start()) + 1
            raise BadSettings(f"{path}, line {line}: {problem}. Correct or remove that line")
        depth += (delimiter in ("[", "{")) - (delimiter in ("]", "}"))
        in_value = delimiter == "=" or (in_value and (depth > 0 or delimiter != "\n"))


def _shortened(error: Exception) -> str:
    """Leaves out the middle of a message that quotes a long value. The advice is at its end."""
    message, half = str(error), _MAX_PROBLEM_LENGTH // 2
    return message if len(message) <= 2 * half else f"{message[:half]}…{message[-half:]}"


def _standard_toml(source: str) -> str:
    """Rewrites what we accept and TOML does not: `True`, a lone CR, a no-break space, Ctrl-Z."""
    source = re.sub(r"\r\n?", "\n", source).replace("\xa0", " ").rstrip("\x1a")
    pattern = rf"(?is){_STRING_OR_COMMENT}|\b(true|false)\b"
    return re.sub(pattern, lambda found: (found[1] or "").lower() or found[0], source)
