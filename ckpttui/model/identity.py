"""What it takes to tell a process from any other, and to talk to it."""

from msgspec import Struct


class ProcessId(Struct, frozen=True):
    """A pid is reused; a pid with its start time, in clock ticks since boot, is not."""

    pid: int
    started: int


class ServiceThread(Struct, frozen=True):
    tid: int
    name: str
    busy: bool = False
    stopped: bool = False
    wait_channel: str | None = None


class Target(Struct, frozen=True):
    """All that it takes to talk to one process."""

    id: ProcessId
    service: ServiceThread
