"""Host-wide counts of transitions, for the exporter: one small file for each user."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import msgspec

from ckpttui.model import Goal
from ckpttui.model.events import Outcome
from ckpttui.records.locks import lock_briefly
from ckpttui.records.store import DAMAGED, Document, Store, new_name


class Count(msgspec.Struct):
    transitions: Annotated[int, msgspec.Meta(ge=0, le=1 << 53)] = 0
    seconds: Annotated[float, msgspec.Meta(ge=0)] = 0.0


class _Stored(Document):
    PREFIX = "ckpttui-tally-"
    OUTLIVES_BOOT = True

    counts: dict[Goal, dict[Outcome, Count]] = msgspec.field(default_factory=dict)


def read(store: Store) -> Iterator[tuple[int, Goal, Outcome, Count]]:
    """Yields each count with its file's owner, so that users can forge only their own."""
    for entry in store.read_all(_Stored):
        for goal, outcomes in entry.content.counts.items():
            yield from ((entry.author, goal, outcome, count) for outcome, count in outcomes.items())


def add(store: Store, goal: Goal, outcome: Outcome, seconds: float) -> None:
    """The file is changed in place, under a lock, since several workers may add at once."""
    path = next(iter(store.own_files(_Stored)), store.directory / new_name(_Stored))
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW), "r+b") as file:
        os.fchmod(file.fileno(), 0o644)
        lock_briefly(file.fileno())
        stored = _Stored()
        with suppress(*DAMAGED):
            stored = msgspec.json.decode(file.read(), type=_Stored)
        count = stored.counts.setdefault(goal, {}).setdefault(outcome, Count())
        count.transitions += 1
        count.seconds += seconds
        # Padded rather than truncated, so that a reader never finds it empty.
        os.pwrite(file.fileno(), store.encode(stored).ljust(file.tell()), 0)
