"""Which processes."""

import re
from collections.abc import Iterable

from msgspec import Struct

from ckpttui.model.process import Process
from ckpttui.support.text import parse_duration

# The selectors that may be given several times.
REPEATABLE = ("match", "exclude", "user", "gpu", "container", "job", "title", "group", "pod")
SELECTORS = (*REPEATABLE, "idle")


class Selection(Struct, frozen=True):
    """Which processes a request is about.

    A process must meet every selector that is given, and any one of that selector's values.
    A monitor and a transition go by `pids` and `tree` alone; `resolve` turns the rest into pids.
    """

    pids: tuple[int, ...] = ()
    tree: bool = False  # their descendants too
    match: tuple[str, ...] = ()  # regular expressions, searched for in the command line
    exclude: tuple[str, ...] = ()  # the same, for the processes to leave out
    user: tuple[str, ...] = ()  # names or uids
    gpu: tuple[str, ...] = ()  # indexes, or the starts of UUIDs
    container: tuple[str, ...] = ()  # names, or the starts of ids
    job: tuple[str, ...] = ()  # Slurm's ids, or "*" for any job
    idle: float | None = None  # for at least this many seconds
    all: bool = False
    title: tuple[str, ...] = ()  # regular expressions, searched for in the title
    group: tuple[str, ...] = ()  # Unix groups, by name or gid
    pod: tuple[str, ...] = ()  # NAMESPACE/NAME, with * for any part, of pods that have opted in

    def __post_init__(self) -> None:
        """Raises `ValueError`. An unset shell variable, for one, must not select everything."""
        for name in REPEATABLE:
            if "" in getattr(self, name):
                raise ValueError(f"{name} is empty; give it a value, or leave it out")
        if self.idle is not None and not self.idle > 0:
            raise ValueError("idle must be longer than 0; write it like 10m")
        for gpu in self.gpu:
            if not re.fullmatch(r"[0-9]{1,4}|GPU-.+", gpu):
                raise ValueError(f"{gpu!r} is not a GPU; write it like 0 or GPU-a1b2")
        _check_patterns((*self.match, *self.exclude, *self.title))

    @property
    def has_selectors(self) -> bool:
        return self.all or any(getattr(self, name) for name in SELECTORS)

    def covers(self, process: Process) -> bool:
        """Whether `pids` and `tree` name it."""
        return process.pid in self.pids or (
            self.tree and not set(self.pids).isdisjoint(process.ancestors)
        )


def _check_patterns(patterns: Iterable[str]) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


def parse_filter(words: Iterable[str]) -> Selection:
    """The selection that words such as `user:ml` and `idle:10m` mean. With none, it is all.

    Each word starts with the name of a selector. Raises `ValueError` for a bad value.
    """
    given: dict[str, tuple[str, ...]] = dict.fromkeys(SELECTORS, ())
    for word in words:
        name, _, value = word.partition(":")
        given[name] += (value,)
    return Selection(
        match=given["match"],
        exclude=given["exclude"],
        user=given["user"],
        gpu=given["gpu"],
        container=given["container"],
        job=given["job"],
        title=given["title"],
        group=given["group"],
        pod=given["pod"],
        idle=min(map(parse_duration, given["idle"]), default=None),
        all=not any(given.values()),
    )
