"""The driver's states and steps, and what an operator can ask for."""

from ckpttui.support.py310 import StrEnum


class State(StrEnum):
    """The driver's states, in the order of their codes."""

    RUNNING = "running"
    LOCKED = "locked"
    CHECKPOINTED = "checkpointed"
    FAILED = "failed"
    # Newer drivers stop in these while another program copies the process's memory itself.
    CHECKPOINTING = "checkpointing"
    RESTORING = "restoring"


LADDER = (State.RUNNING, State.LOCKED, State.CHECKPOINTED)


class Step(StrEnum):
    """The driver's steps, in the order of their codes, which is also the order a group takes."""

    LOCK = "lock"
    CHECKPOINT = "checkpoint"
    RESTORE = "restore"
    UNLOCK = "unlock"

    @property
    def before(self) -> State:
        return _EDGES[self][0]

    @property
    def after(self) -> State:
        return _EDGES[self][1]

    @property
    def moves_bytes(self) -> bool:
        return self in (Step.CHECKPOINT, Step.RESTORE)

    @property
    def pauses(self) -> bool:
        return self in (Step.LOCK, Step.CHECKPOINT)


_EDGES = {
    Step.LOCK: (State.RUNNING, State.LOCKED),
    Step.CHECKPOINT: (State.LOCKED, State.CHECKPOINTED),
    Step.RESTORE: (State.CHECKPOINTED, State.LOCKED),
    Step.UNLOCK: (State.LOCKED, State.RUNNING),
}


class Goal(StrEnum):
    """What an operator can ask for."""

    FREEZE = "freeze"
    THAW = "thaw"
    SWAP = "swap"
    LOCK = "lock"
    CHECKPOINT = "checkpoint"
    RESTORE = "restore"
    UNLOCK = "unlock"
    PREPARE = "prepare"
    RELEASE = "release"
    SAVE = "save"
    LOAD = "load"

    @property
    def step(self) -> Step | None:
        return Step.__members__.get(self.name)

    @property
    def is_staging(self) -> bool:
        """It is about host memory for a later freeze, and takes no step of the driver's."""
        return self in (Goal.PREPARE, Goal.RELEASE)


class Route(StrEnum):
    """The way to the driver."""

    AUTO = "auto"
    PIPES = "pipes"
    API = "api"


class Alarm(StrEnum):
    LEFT_LOCKED = "left locked"
    STRANDED = "stranded"


def driver_branch(version: str | None) -> int | None:
    """580 for `580.178.04`."""
    branch = (version or "").partition(".")[0]
    return int(branch) if branch.isdecimal() else None
