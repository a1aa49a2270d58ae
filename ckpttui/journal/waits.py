"""Puts one process's events together into whole waits. Pure."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckpttui.model.journal import Event, Kind, Place, Subject


class Wait(NamedTuple):
    events: list[Event]  # the last is the one that ended it, if any has
    ended_at: float  # or the last time at which it is known to have gone on

    @property
    def began_at(self) -> float:
        return self.events[0].at

    @property
    def is_over(self) -> bool:
        return self.events[-1].place is not Place.WAITING

    @property
    def seconds(self) -> float:
        """It may have begun before its first event: during a move, or under an earlier sharer."""
        counted = self.events[-1].wait_seconds if self.is_over else None
        return max(0.0, self.ended_at - self.began_at) if counted is None else counted

    @property
    def in_the_way(self) -> list[Subject]:
        causes = (each for each in self.events if each.kind is Kind.WAIT)
        return list({other.key: other for each in causes for other in each.others}.values())


def waits_in(events: Iterable[Event], known_until: float) -> Iterator[Wait]:
    begun: list[Event] = []
    for event in events:
        if event.place is Place.WAITING:
            begun.append(event)
        elif begun:
            yield Wait([*begun, event], event.at)
            begun = []
    if begun:
        yield Wait(begun, known_until)
