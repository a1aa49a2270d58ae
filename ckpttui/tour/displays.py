"""What a stop of the tour has to show. The screen and the plain form each draw these their way."""

from typing import NamedTuple

from ckpttui.measure.timeline import Timeline
from ckpttui.model import Process


class Command(NamedTuple):
    """What one would type to do the same."""

    line: str


class Result(NamedTuple):
    line: str


class Highlight(NamedTuple):
    """The one number to see from the back of a room. A `Result` has always said it too."""

    number: str
    caption: str


class Reading(NamedTuple):
    """The counter's process as it is now."""

    process: Process


class Transfers(NamedTuple):
    """As far as they have come."""

    timelines: list[Timeline]
    names: list[str]
    span: float | None = None  # the seconds of the plot's axis, where they are known beforehand


class Pause(NamedTuple):
    """A moment that would pass too quickly. The stop goes on at the next key."""


Sight = Command | Result | Highlight | Reading | Transfers | Pause
