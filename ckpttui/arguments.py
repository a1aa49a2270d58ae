"""Checks what a program passes to the API. Each error is `Refused`, and names the argument."""

import os
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, TypedDict

from ckpttui.errors import Refused
from ckpttui.model import Selection

_LONGEST_SECONDS = 1e6


class Selectors(TypedDict, total=False):
    match: str | None
    user: str | None
    gpu: int | str | None
    container: str | None
    job: int | str | None
    idle: float | None
    all: bool


def pids(values: tuple[object, ...]) -> tuple[int, ...]:
    return tuple(map(_pid, values))


def selection(selectors: Mapping[str, object]) -> Selection:
    checked: dict[str, Any] = {}
    for name, value in selectors.items():
        if name not in Selectors.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if name == "all":
            checked[name] = flag(name, value)
        elif value is not None:
            checked[name] = seconds(name, value) if name == "idle" else _word(name, value)
    try:
        return Selection(**checked)
    except ValueError as error:
        raise Refused(f"A selector is wrong: {error}") from None


def flag(name: str, value: object) -> bool:
    # Not by truthiness: force="no" would force.
    if not isinstance(value, bool):
        raise _wrong(name, "True or False", value)
    return value


def seconds(name: str, value: object) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            if 0 < float(value) < _LONGEST_SECONDS:
                return float(value)
    raise _wrong(name, f"a positive number of seconds below {_LONGEST_SECONDS:,.0f}", value)


def note(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise _wrong("note", "a string or None", value)
    return value.encode(errors="replace").decode()  # JSON cannot carry a lone surrogate


def directory(name: str, value: object) -> str:
    """As an absolute path, since the process that uses it has another working directory."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    # A request travels as JSON, which cannot carry a name that is not valid text.
    if not (isinstance(path, str) and path and os.path.abspath(path).isprintable()):
        raise _wrong(name, "the path of a directory, in printable characters", value)
    return os.path.abspath(path)


def check_callback(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise _wrong(name, "a function or None", value)


def _word(name: str, value: object) -> str:
    may_be_number = name in ("gpu", "job") and not isinstance(value, bool)
    if isinstance(value, str) or (may_be_number and isinstance(value, Integral)):
        return str(value)
    raise _wrong(name, "a string" + " or an integer" * may_be_number, value)


def _pid(value: object) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and 0 < int(value) < 1 << 31:
        return int(value)
    raise _wrong("pids", "positive integers, each an argument of its own", value)


def _wrong(name: str, wanted: str, value: object) -> Refused:
    return Refused(f"`{name}` must be {wanted}, not {reprlib.repr(value)}")
