"""Frozen data, with no I/O. `None` always means unknown."""

from ckpttui.model.gpu import Chip, Gpu, Share, total_bytes
from ckpttui.model.identity import ProcessId, ServiceThread, Target
from ckpttui.model.process import (
    Activity,
    HelperState,
    ImagePlace,
    Launcher,
    LedgerEntry,
    Limit,
    Process,
    Traits,
    Usage,
)
from ckpttui.model.records import Death, Freezer, Pending, Record, Span, Work
from ckpttui.model.resolution import Resolution, resolve
from ckpttui.model.selection import Selection, parse_filter
from ckpttui.model.sharing import Sharing, Stay
from ckpttui.model.snapshot import ReadFailure, Snapshot
from ckpttui.model.states import (
    AWAY,
    DRIVER_STATES,
    DRIVER_STEPS,
    LADDER,
    Alarm,
    Goal,
    Route,
    State,
    Step,
    driver_branch,
)
from ckpttui.model.terms import Override, Terms
from ckpttui.model.wake import Reservation, WakeRule

__all__ = [
    "AWAY",
    "DRIVER_STATES",
    "DRIVER_STEPS",
    "LADDER",
    "Activity",
    "Alarm",
    "Chip",
    "Death",
    "Freezer",
    "Goal",
    "Gpu",
    "HelperState",
    "ImagePlace",
    "Launcher",
    "LedgerEntry",
    "Limit",
    "Override",
    "Pending",
    "Process",
    "ProcessId",
    "ReadFailure",
    "Record",
    "Reservation",
    "Resolution",
    "Route",
    "Selection",
    "ServiceThread",
    "Share",
    "Sharing",
    "Snapshot",
    "Span",
    "State",
    "Stay",
    "Step",
    "Target",
    "Terms",
    "Traits",
    "Usage",
    "WakeRule",
    "Work",
    "driver_branch",
    "parse_filter",
    "resolve",
    "total_bytes",
]
