"""The terms on which a sharer holds a process, and the overrides that change them.

Times are seconds since boot, like `Snapshot.uptime`.
"""

import math
from typing import Annotated, Literal, get_args

from msgspec import UNSET, Meta, Struct, UnsetType

from ckpttui.support import text

Key = Literal["exempt", "priority", "idle", "max_memory"]
KEYS: tuple[Key, ...] = get_args(Key)
Value = bool | int | float | None
# Any user can write these into a file, so they are bounded as they are read.
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
Priority = Annotated[int, Meta(gt=-(10**9), lt=10**9)]
Bytes = Annotated[int, Meta(ge=0, lt=1 << 62)]


class Override(Struct, frozen=True):
    """Values that take the place of the rules' for one process."""

    source: str  # in words, such as "set by ana"
    exempt: bool | UnsetType = UNSET
    priority: Priority | UnsetType = UNSET
    idle: Seconds | UnsetType = UNSET
    max_memory: Bytes | UnsetType | None = UNSET  # `None` lifts a cap
    at: Seconds = 0.0
    until: Seconds | None = None
    author: int = 0  # the uid that it speaks for

    @property
    def values(self) -> dict[Key, Value]:
        return {key: value for key in KEYS if (value := getattr(self, key)) is not UNSET}

    def holds_at(self, now: float) -> bool:
        return self.until is None or now < self.until


class Origin(Struct, frozen=True):
    """Where one value came from."""

    key: Key
    source: str
    at: Seconds = 0.0
    until: Seconds | None = None


class Terms(Struct, frozen=True, omit_defaults=True):
    """What the config and the overrides say of one process."""

    idle: Seconds
    turn: Seconds
    quiet: Seconds
    priority: Priority = 0
    max_memory: Bytes | None = None
    exemption: str | None = None  # why it is never moved
    rule: int | None = None  # the number of the rule that it falls under
    origins: tuple[Origin, ...] = ()  # a value that has none is the sharer's general one
    without_owner: "Terms | None" = None  # what they were before its owner gave way

    def value(self, key: Key) -> Value:
        return self.exemption is not None if key == "exempt" else getattr(self, key)

    def origin(self, key: Key) -> Origin | None:
        return next((each for each in self.origins if each.key == key), None)

    def takes_more(self, key: Key, value: Value) -> bool:
        """Whether the value would give the process more of the GPU than its owner may choose."""
        most = (self.without_owner or self).value(key)
        return most is not None and (math.inf if value is None else value) > most


def value_words(key: Key, value: Value) -> str:
    if key == "exempt":
        return "exempt" if value else "not exempt"
    if value is None:
        return "no memory cap"
    if key == "max_memory":
        return f"memory cap {text.size(value)}"
    return f"idle time {text.written_duration(value)}" if key == "idle" else f"priority {value}"


def values_words(values: dict[Key, Value]) -> str:
    return ", ".join(value_words(*each) for each in values.items())


def time_left(until: float | None, now: float) -> str:
    """Empty for what has no end. It is rounded, so that 8 h does not at once become 7."""
    if until is None:
        return ""
    left = max(0, until - now)
    unit = next((each for each in (86400, 3600, 60) if left >= 2 * each), 1)
    return f", {text.age(round(left / unit) * unit)} left"


def describe_terms(terms: Terms, now: float) -> list[str]:
    """A phrase for each source, with the values that it gave. The general ones come last."""
    groups: dict[str, dict[Key, Value]] = {}
    for origin in sorted(terms.origins, key=lambda each: (KEYS.index(each.key), each.at)):
        source = origin.source + time_left(origin.until, now)
        groups.setdefault(source, {})[origin.key] = terms.value(origin.key)
    if not (terms.origin("idle") or terms.exemption):
        groups["the sharer's"] = {"idle": terms.idle}
    return [f"{values_words(values)} ({source})" for source, values in groups.items()]


def describe_overrides(overrides: tuple[Override, ...], now: float) -> list[str]:
    """For a process that no sharer has."""
    return [f"{values_words(x.values)} ({x.source}{time_left(x.until, now)})" for x in overrides]
