"""Frozen data, with no I/O. `None` always means unknown."""

from ckpttui.model.gpu import Chip, Gpu, Share, total_bytes
from ckpttui.model.identity import ProcessId, ServiceThread, Target
from ckpttui.model.process import (
    Activity,
    HelperState,
    ImagePlace,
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
from ckpttui.model.snapshot import Gap, Snapshot
from ckpttui.model.states import LADDER, Alarm, Goal, Route, State, Step, driver_branch

__all__ = [
    "LADDER",
    "Activity",
    "Alarm",
    "Chip",
    "Death",
    "Freezer",
    "Gap",
    "Goal",
    "Gpu",
    "HelperState",
    "ImagePlace",
    "LedgerEntry",
    "Limit",
    "Pending",
    "Process",
    "ProcessId",
    "Record",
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
    "Traits",
    "Usage",
    "Work",
    "driver_branch",
    "parse_filter",
    "resolve",
    "total_bytes",
]
