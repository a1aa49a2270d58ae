"""Between the journal's rows and its types. A row with a damaged value is skipped."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from ckpttui.journal.database import Figure, storable
from ckpttui.model.journal import Place, Spent, Subject

SUBJECT = "key, pid, user, uid, title, command, gpus"
MARK = "at, place, awake, waiting, away"
_LONGEST_TEXT = 500

T = TypeVar("T")


class Mark(Struct, frozen=True, array_like=True):
    """Where a process is from `at` on, and how it has spent its time until then."""

    at: Figure
    place: Place = Place.UNWATCHED
    awake: Figure = 0.0
    waiting: Figure = 0.0
    away: Figure = 0.0

    def spent_by(self, at: float) -> Spent:
        more = max(0.0, at - self.at)
        return Spent(
            self.awake + more * (self.place is Place.AWAKE),
            self.waiting + more * (self.place is Place.WAITING),
            self.away + more * (self.place is Place.AWAY),
        )

    def moved(self, at: float, place: Place) -> "Mark":
        spent = self.spent_by(at)
        return Mark(at, place, spent.awake, spent.waiting, spent.away)


class ProcessRow(Struct, array_like=True):
    """The columns of `SUBJECT`."""

    key: int
    pid: int
    user: str
    uid: int | None
    title: str | None
    command: str | None
    gpus: str

    @property
    def subject(self) -> Subject:
        names = self.title, self.command, _indexes(self.gpus)
        return Subject(self.key, self.pid, self.user, self.uid, *names)


@functools.lru_cache(maxsize=256)
def _indexes(stored: str) -> tuple[int, ...]:
    return tuple(int(each) for each in stored.split(",") if each.isdecimal())


def checked(row: Any, kind: type[T]) -> T | None:
    try:
        return msgspec.convert(row, kind)
    except msgspec.ValidationError:
        return None


def sound(rows: Iterable[Any], kind: type[T]) -> Iterator[T]:
    return (each for row in rows if (each := checked(row, kind)) is not None)


def text(words: str | None) -> str | None:
    """Similar commands differ at their ends, so a long one loses its middle."""
    if words and len(words) > _LONGEST_TEXT:
        words = f"{words[: _LONGEST_TEXT // 2]}…{words[1 - _LONGEST_TEXT // 2 :]}"
    return words and storable(words)


def of_subject(subject: Subject) -> tuple[object, ...]:
    names = text(subject.title), text(subject.command), ",".join(map(str, subject.gpus))
    return subject.key, subject.pid, storable(subject.user), subject.uid, *names


def of_others(others: Iterable[Subject]) -> str | None:
    """With no title or command, since the owner of the event may read this."""
    named = [(each.key, each.pid, storable(each.user)) for each in others]
    return msgspec.json.encode(named).decode() if named else None


def to_others(stored: str | None) -> list[Subject]:
    with suppress(msgspec.DecodeError):
        named = msgspec.json.decode(stored or "[]", type=list[tuple[int, int, str]])
        return [Subject(*each) for each in named]
    return []
