"""The driver's states and steps, and what an operator can ask for."""

from ckpttui.support.py310 import StrEnum


class State(StrEnum):
    """The driver's states, in the order of their codes, and then the helper's own."""

    RUNNING = "running"
    LOCKED = "locked"
    CHECKPOINTED = "checkpointed"
    FAILED = "failed"
    # Newer drivers stop in these while another program copies the process's memory itself.
    CHECKPOINTING = "checkpointing"
    RESTORING = "restoring"
    PARKED = "parked"  # the driver says running

    @property
    def of_driver(self) -> "State":
        return State.RUNNING if self is State.PARKED else self


DRIVER_STATES = tuple(each for each in State if each is not State.PARKED)
AWAY = (State.CHECKPOINTED, State.PARKED)  # it has left GPU memory, and needs room to come back

LADDER = (State.RUNNING, State.LOCKED, State.CHECKPOINTED)


class Step(StrEnum):
    """The driver's steps, in the order of their codes, and then the helper's own."""

    LOCK = "lock"
    CHECKPOINT = "checkpoint"
    RESTORE = "restore"
    UNLOCK = "unlock"
    PARK = "park"
    UNPARK = "unpark"

    @property
    def before(self) -> State:
        return _EDGES[self][0]

    @property
    def after(self) -> State:
        return _EDGES[self][1]

    @property
    def moves_bytes(self) -> bool:
        return self not in (Step.LOCK, Step.UNLOCK)

    @property
    def fills_gpu(self) -> bool:
        return self in (Step.RESTORE, Step.UNPARK)

    @property
    def pauses(self) -> bool:
        return self in (Step.LOCK, Step.CHECKPOINT, Step.PARK)


DRIVER_STEPS = (Step.LOCK, Step.CHECKPOINT, Step.RESTORE, Step.UNLOCK)
_EDGES = {
    Step.LOCK: (State.RUNNING, State.LOCKED),
    Step.CHECKPOINT: (State.LOCKED, State.CHECKPOINTED),
    Step.RESTORE: (State.CHECKPOINTED, State.LOCKED),
    Step.UNLOCK: (State.LOCKED, State.RUNNING),
    Step.PARK: (State.LOCKED, State.PARKED),
    Step.UNPARK: (State.PARKED, State.RUNNING),
}


class Goal(StrEnum):
    """What an operator can ask for."""

    FREEZE = "freeze"
    PARK = "park"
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
        return next((each for each in DRIVER_STEPS if each.name == self.name), None)

    @property
    def is_staging(self) -> bool:
        """It is about host memory for a later freeze or park, and changes no state."""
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
