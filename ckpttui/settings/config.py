"""The optional config file. See docs/config.md.

To add a setting, add a field to `Config`. To add a table, add a field whose type is a frozen
dataclass with a default for each of its own fields.
"""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from msgspec.structs import replace

from ckpttui.errors import BadSettings
from ckpttui.model import Selection
from ckpttui.model.events import DEFAULT_LOCK_TIMEOUT, LONGEST_SECONDS
from ckpttui.settings import tomlfile
from ckpttui.settings.keys import KEYS, rebound
from ckpttui.settings.tomlfile import BadKey, normal, normal_keys, suggest
from ckpttui.support import paths, text

SYSTEM_CONFIG_VARIABLE = "CKPTTUI_SYSTEM_CONFIG"
_NAMED_KEY = re.compile(r"((ctrl|shift)\+)?([a-z]|f[0-9]{1,2}|enter|space|tab|delete|insert)")
_SHORTEST_REFRESH = 0.1


def positive_seconds(value: object) -> float:
    """Refuses 0, which the driver takes to mean a lock that waits for ever."""
    seconds = text.parse_duration(str(value))
    if not 0 < seconds <= LONGEST_SECONDS:
        raise ValueError(f"{value} is out of range; use more than 0 and at most 365d")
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


def _directory(value: object) -> str | None:
    if str(value).strip().lower() in ("false", "no", "off"):
        return None
    path = os.path.expanduser(value) if isinstance(value, str) and "\0" not in value else ""
    if not os.path.isabs(path):
        raise ValueError(f'{value!r} is not an absolute path. Write "/big", "~/images" or false')
    if "\ufffd" in path:
        raise ValueError("part of this path cannot be read. Save the file as UTF-8")
    return path


def _columns(value: object) -> tuple[str, ...]:
    from ckpttui.settings.columns import COLUMNS

    if not isinstance(value, list) or not value:
        raise ValueError('it must be a list, such as ["pid", "state", "command"]')
    names = [normal(str(name)).replace(" ", "_") for name in value]
    for name in (name for name in names if name not in COLUMNS):
        raise ValueError(f"there is no column {name!r}. {suggest(name, COLUMNS)}")
    return tuple(dict.fromkeys(names))


def _keys(table: object) -> dict[str, str]:
    chosen = {action: _key(action, value) for action, value in normal_keys(table, KEYS).items()}
    keys = rebound(chosen)
    for action, key in chosen.items():
        if others := [other for other in keys if other != action and keys[other] == key]:
            raise BadKey(f"{key} is the key for {others[0]}. Rebind that too", action)
    return keys


def _key(action: str, value: object) -> str:
    key = str(value).strip()
    if len(key) == 1 and key.isascii() and key.isprintable():
        return key
    if not _NAMED_KEY.fullmatch(key.lower()):
        raise BadKey(f"{value!r} is not a key. Write it like z, Z, f5 or ctrl+z", action)
    return key.lower()


def command_words(value: object) -> tuple[str, ...]:
    """A list of words, or a line that is split at spaces outside quotes. No shell ever runs it."""
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list) or not all(isinstance(x, str) and "\0" not in x for x in words):
        raise ValueError('it must be a command, such as "drain --now" or ["drain", "--now"]')
    return tuple(words)


def _values(value: object) -> tuple[str, ...]:
    """One value of a selector, or a list of them."""
    values = value if isinstance(value, list) else [value]
    if not values or not all(type(each) in (str, int) for each in values):
        raise ValueError('it must be a value or a list of them, such as "a" or ["a", "b"]')
    return tuple(map(str, values))


Values = Annotated[tuple[str, ...], _values]
Seconds = Annotated[float, positive_seconds]
Switch = Annotated[bool, _switch]


Command = Annotated[tuple[str, ...], command_words]
_MOST_RULES = 200


def _memory(value: object) -> int:
    if (count := text.parse_size(str(value))) < text.MIB:
        raise ValueError(f'{value} is too little; write it like "20GiB" or "512MiB"')
    return count


def memory_cap(value: str) -> int | None:
    return None if value.strip().lower() == "none" else _memory(value)


def whole_number(value: object) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", str(value).strip()):
        raise ValueError(f"{value!r} is not a whole number; write it like 10 or -1")
    return int(str(value))


@dataclass(frozen=True)
class Selectors:
    match: Values = ()
    exclude: Values = ()
    user: Values = ()
    gpu: Values = ()
    container: Values = ()
    job: Values = ()
    title: Values = ()
    group: Values = ()
    pod: Values = ()
    all: Switch = False
    tree: Annotated[bool | None, _switch] = None

    def __post_init__(self) -> None:
        self.selection  # noqa: B018  (it raises `ValueError` for a bad value)

    @cached_property
    def selection(self) -> Selection:
        given = {each.name: getattr(self, each.name) for each in fields(Selectors)}
        given["tree"] = bool(self.tree)
        return Selection(**given)


@dataclass(frozen=True)
class ShareRule(Selectors):
    """With no selector, it matches every process."""

    exempt: Switch = False
    priority: Annotated[int, whole_number] = 0
    idle: Annotated[float | None, positive_seconds] = None
    turn: Annotated[float | None, positive_seconds] = None
    max_memory: Annotated[int | None, _memory] = None

    def selection_under(self, share: "ShareConfig", retitled: bool = False) -> Selection:
        """Unless the rule sets `tree`, it looks at launchers if the sharer does.

        It then also does so for a process that has overwritten its own command line.
        """
        inherits = self.tree is None and (share.tree or retitled)
        return self._with_tree if inherits else self.selection

    @cached_property
    def _with_tree(self) -> Selection:
        return replace(self.selection, tree=True)


@dataclass(frozen=True)
class AnnotationBounds:
    """What a pod's annotations may ask for. See docs/kubernetes.md."""

    max_priority: Annotated[int, whole_number] = 0
    min_idle: Seconds = 10.0
    max_idle: Seconds = 86400.0

    def __post_init__(self) -> None:
        if self.min_idle > self.max_idle:
            raise BadKey("it is longer than max_idle. Lower it, or raise that", "min_idle")


@dataclass(frozen=True)
class ShareConfig(Selectors):
    """See docs/sharing.md. The selectors are for a command line that gives none."""

    idle: Seconds = 600.0
    turn: Seconds = 30.0
    quiet: Seconds = 0.25
    before_freeze: Command = ()
    after_thaw: Command = ()
    on_wait: Command = ()
    long_wait: Seconds = 5.0  # after this, the owner is told and `on_wait` runs
    notice: Switch = True
    park: Switch = True
    room_on_demand: Switch = True
    room_wait: Seconds = 600.0
    keep_asleep: Switch = False
    annotations: AnnotationBounds = AnnotationBounds()
    rules: Annotated[tuple[ShareRule, ...], tomlfile.TableList(ShareRule, _MOST_RULES)] = ()


@dataclass(frozen=True)
class Config:
    theme: Annotated[str, _theme] = "dark"
    refresh: Annotated[float, _refresh] = 2.0
    columns: Annotated[tuple[str, ...] | None, _columns] = None  # by default, those that fit
    keys: Annotated[dict[str, str], _keys] = field(default_factory=KEYS.copy)
    boost: Switch = True
    lock_timeout: Seconds = DEFAULT_LOCK_TIMEOUT
    guard: Switch = True
    # Where the images and host copies go that do not fit in host memory.
    spill_directory: Annotated[str | None, _directory] = "/var/tmp"
    share: ShareConfig = ShareConfig()


def system_path() -> Path:
    return Path(os.environ.get(SYSTEM_CONFIG_VARIABLE) or "/etc/ckpttui.toml")


def default_paths() -> tuple[Path, Path]:
    return system_path(), _own_path()


def default_path() -> Path:
    """Of the two files that are read by default, the one whose [share] counts."""
    own = _own_path()
    if not os.path.exists(system_path()):
        return own
    with suppress(BadSettings):  # whoever loads the config reports it
        if not os.path.isfile(own) or "share" not in tomlfile.read(own, Config):
            return system_path()
    return own


def load_config(path: Path | None = None) -> Config:
    """By default, a key or a table in the user's own file takes the place of the host's."""
    settings: dict[str, Any] = {}
    for each in [path] if path else filter(os.path.exists, default_paths()):
        settings |= tomlfile.read(each, Config)
    return Config(**settings)


def _own_path() -> Path:
    return paths.config_directory() / "config.toml"
