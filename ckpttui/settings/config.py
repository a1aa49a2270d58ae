"""The optional config file. See docs/config.md."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttui.model.events import DEFAULT_LOCK_TIMEOUT
from ckpttui.settings.keys import KEYS
from ckpttui.settings.tomlfile import TomlFile, normal, suggest
from ckpttui.support import paths, text

_NAMED_KEY = re.compile(r"((ctrl|shift)\+)?([a-z]|f[0-9]{1,2}|enter|space|tab|delete|insert)")
_SHORTEST_REFRESH = 0.1
_LONGEST = 86400


@dataclass(frozen=True)
class Config:
    theme: str = "dark"
    refresh: float = 2.0
    columns: tuple[str, ...] | None = None  # by default, those that fit
    keys: dict[str, str] = field(default_factory=lambda: dict(KEYS))
    boost: bool = True
    lock_timeout: float = DEFAULT_LOCK_TIMEOUT
    guard: bool = True
    spill_directory: str | None = None  # absolute; for images that do not fit in host memory


def load_config(path: Path | None = None) -> Config:
    if path is None:
        path = paths.config_directory() / "config.toml"
        if not os.path.exists(path):
            return Config()
    file = TomlFile(path)
    file.require_known(file.values, [*_READERS, "keys"])
    settings: dict[str, Any] = {"keys": _keys(file, file.values.pop("keys", {}))}
    for key, value in file.values.items():
        try:
            settings[key] = _READERS[key](value)
        except ValueError as error:
            raise file.error(key, str(error)) from None
    return Config(**settings)


def positive_seconds(value: object) -> float:
    """A lock always carries a timeout, so 0, the driver's "for ever", is no duration."""
    seconds = text.parse_duration(str(value))
    if not 0 < seconds <= _LONGEST:
        raise ValueError(f"{value} is out of range; use more than 0 and at most 24h")
    return seconds


def _refresh(value: object) -> float:
    if (seconds := positive_seconds(value)) < _SHORTEST_REFRESH:
        raise ValueError(f"{value} is too short; use at least {_SHORTEST_REFRESH}s")
    return seconds


def _theme(value: object) -> str:
    from ckpttui.settings.themes import theme_files

    name = str(value).strip().lower()
    if name not in theme_files():
        raise ValueError(f"there is no theme {name!r}. {suggest(name, theme_files())}")
    return name


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError(f"{value!r} is neither true nor false")
    return word in ("true", "yes", "on")


def _directory(value: object) -> str:
    path = os.path.expanduser(value) if isinstance(value, str) and "\0" not in value else ""
    if not os.path.isabs(path):
        raise ValueError(
            f'{value!r} is not an absolute path. Write it like "/scratch" or "~/images"'
        )
    return path


def _columns(value: object) -> tuple[str, ...]:
    from ckpttui.settings.columns import COLUMNS

    if not isinstance(value, list) or not value:
        raise ValueError('it must be a list, such as ["pid", "state", "command"]')
    names = [normal(str(name)).replace(" ", "_") for name in value]
    for name in (name for name in names if name not in COLUMNS):
        raise ValueError(f"there is no column {name!r}. {suggest(name, COLUMNS)}")
    return tuple(dict.fromkeys(names))


def _keys(file: TomlFile, table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise file.error("keys", 'it must be a table: [keys], then freeze = "z"')
    file.require_known(table, KEYS)
    keys = dict(KEYS)
    for action, value in table.items():
        key = str(value).strip()
        single = len(key) == 1 and key.isascii() and key.isprintable()
        if not single and not _NAMED_KEY.fullmatch(key.lower()):
            raise file.error(action, f"{value!r} is not a key. Write it like z, Z, f5 or ctrl+z")
        keys[action] = key if single else key.lower()
    for action in table:
        if others := [other for other in keys if other != action and keys[other] == keys[action]]:
            raise file.error(action, f"{keys[action]} is the key for {others[0]}. Rebind that too")
    return keys


_READERS: dict[str, Callable[[object], object]] = {
    "theme": _theme,
    "refresh": _refresh,
    "columns": _columns,
    "boost": _switch,
    "guard": _switch,
    "lock_timeout": positive_seconds,
    "spill_directory": _directory,
}
