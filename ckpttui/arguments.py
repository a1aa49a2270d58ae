"""Checks what a program passes to the API. Each error is `Refused`, and names the argument."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta

from ckpttui.errors import Refused
from ckpttui.model import Goal, Selection
from ckpttui.model.events import LONGEST_SECONDS, Request
from ckpttui.model.selection import REPEATABLE


class Selectors(TypedDict, total=False):
    match: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    user: int | str | Sequence[int | str] | None
    gpu: int | str | Sequence[int | str] | None
    container: str | Sequence[str] | None
    job: int | str | Sequence[int | str] | None
    title: str | Sequence[str] | None
    group: int | str | Sequence[int | str] | None
    pod: str | Sequence[str] | None
    idle: float | None
    all: bool


_Seconds = Annotated[float, Meta(gt=0, le=LONGEST_SECONDS)]
_SECONDS = f"a positive number of seconds, at most {LONGEST_SECONDS:,}"
_FLAG = (bool, "True or False")
_TEXTS = (str | tuple[str, ...] | None, "a string, or a list of them")
_NAMES = (int | str | tuple[int | str, ...] | None, "a string or an integer, or a list of them")
_DIRECTORY = "the path of a directory, in printable characters"
# Each argument's type, and that type in words. Any other argument is a flag.
_TYPES: dict[str, tuple[Any, str]] = {
    "pids": (
        tuple[Annotated[int, Meta(gt=0, lt=1 << 31)], ...],
        "positive integers, each an argument of its own",
    ),
    "timeout": (_Seconds, _SECONDS),
    **dict.fromkeys(("wait_timeout", "thaw_after", "idle"), (_Seconds | None, _SECONDS)),
    **dict.fromkeys(("match", "exclude", "container", "title", "pod"), _TEXTS),
    **dict.fromkeys(("user", "gpu", "job", "group"), _NAMES),
    "note": (str | None, "a string or None"),
    "disk": (Annotated[str, Meta(min_length=1)] | None, _DIRECTORY),
    "directory": (Annotated[str, Meta(min_length=1)], _DIRECTORY),
}
_REQUEST_FIELDS = {"timeout": "lock_timeout", "directory": "saved_in"}


def request(goal: Goal, **given: object) -> Request:
    """The request that these arguments of an API function make."""
    fields = {name: _checked(name, value) for name, value in given.items()}
    if fields.get("note"):
        # A request travels as JSON, which cannot carry a lone surrogate.
        fields["note"] = fields["note"].encode(errors="replace").decode()
    for name in filter(fields.get, ("disk", "directory")):
        fields[name] = directory(name, fields[name])
    return Request(goal, **{_REQUEST_FIELDS.get(name, name): x for name, x in fields.items()})


def directory(name: str, value: object) -> str:
    """As an absolute path, since the worker has another working directory."""
    if value == "":
        raise _wrong(name, _DIRECTORY, value)
    path: str = os.path.abspath(_checked("directory", value))
    if not path.isprintable():
        raise _wrong(name, _DIRECTORY, value)
    return path


def selection(selectors: Mapping[str, object]) -> Selection:
    for name in selectors.keys() - Selectors.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    fields = {name: _checked(name, value) for name, value in selectors.items()}
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields.keys() & REPEATABLE:
        values = fields[name] if isinstance(fields[name], tuple) else (fields[name],)
        fields[name] = tuple(map(str, values)) or ("",)  # an empty list must not select everything
    try:
        return Selection(**fields)
    except ValueError as error:
        raise Refused(f"A selector is wrong: {error}") from None


def check_callback(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise _wrong(name, "a function or None", value)


def _checked(name: str, value: object) -> Any:
    kind, wanted = _TYPES.get(name, _FLAG)
    try:
        return msgspec.convert(_builtin(value), kind)
    except (msgspec.ValidationError, OverflowError):
        raise _wrong(name, wanted, value) from None


def _builtin(value: object) -> object:
    """msgspec takes neither NumPy's numbers nor paths for the built-in types that they mean."""
    if isinstance(value, list | tuple):
        return tuple(map(_builtin, value))
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _wrong(name: str, wanted: str, value: object) -> Refused:
    return Refused(f"`{name}` must be {wanted}, not {reprlib.repr(value)}")
