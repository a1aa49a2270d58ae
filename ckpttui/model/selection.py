"""Which processes."""

import re

from msgspec import Struct

from ckpttui.model.process import Process
from ckpttui.support.text import parse_duration

SELECTORS = ("match", "user", "gpu", "container", "job", "idle")


class Selection(Struct, frozen=True):
    """Which processes a request is about. A process must meet everything that is given.

    A monitor and a transition go by `pids` and `tree` alone; `resolve` turns the rest into pids.
    """

    pids: tuple[int, ...] = ()
    tree: bool = False  # their descendants too
    match: str | None = None  # a regular expression, searched for in the command line
    user: str | None = None
    gpu: str | None = None  # an index, or the start of a UUID
    container: str | None = None  # a name, or the start of an id
    job: str | None = None  # Slurm's id
    idle: float | None = None  # for at least this many seconds
    all: bool = False

    def __post_init__(self) -> None:
        """Raises `ValueError`. An unset shell variable, for one, must not select everything."""
        for name in SELECTORS:
            if getattr(self, name) == "":
                raise ValueError(f"{name} is empty; give it a value, or leave it out")
        if self.idle is not None and not self.idle > 0:
            raise ValueError("idle must be longer than 0; write it like 10m")
        if self.gpu and not re.fullmatch(r"[0-9]{1,4}|GPU-.+", self.gpu):
            raise ValueError(f"{self.gpu!r} is not a GPU; write it like 0 or GPU-a1b2")
        try:
            re.compile(self.match or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{self.match!r} is not a regular expression: {error}") from None

    @property
    def has_selectors(self) -> bool:
        return self.all or any(getattr(self, name) is not None for name in SELECTORS)

    def covers(self, process: Process) -> bool:
        """Whether `pids` and `tree` name it."""
        return process.pid in self.pids or (
            self.tree and not set(self.pids).isdisjoint(process.ancestors)
        )


def parse_filter(text: str) -> tuple[Selection, tuple[str, ...]]:
    """The selection in words such as `user:ml idle:10m`, and the words that have no colon.

    With no such word it selects all. Raises `ValueError` for one that it does not know.
    """
    given: dict[str, str] = {}
    plain = []
    for word in text.split():
        name, colon, value = word.partition(":")
        if not colon:
            plain.append(word)
        elif name not in SELECTORS:
            known = " ".join(f"{each}:" for each in SELECTORS)
            raise ValueError(f"{name + colon!r} is not a filter; use one of {known}")
        elif name in given:
            raise ValueError(f"{name}: is given twice; keep one")
        else:
            given[name] = value
    selection = Selection(
        match=given.get("match"),
        user=given.get("user"),
        gpu=given.get("gpu"),
        container=given.get("container"),
        job=given.get("job"),
        idle=parse_duration(given["idle"]) if "idle" in given else None,
        all=not given,
    )
    return selection, tuple(plain)
