"""What a running `ckpttui share` tells of itself."""

from msgspec import Struct

from ckpttui.model.identity import ProcessId
from ckpttui.model.selection import Selection
from ckpttui.model.terms import Override, Seconds


class RuleSummary(Struct, frozen=True):
    selection: Selection
    values: Override
    turn: Seconds | None = None


class SharerSettings(Struct, frozen=True):
    idle: Seconds
    turn: Seconds
    quiet: Seconds
    park: bool = True
    room_on_demand: bool = True
    keep_asleep: bool = False
    hooks: tuple[str, ...] = ()  # the names of those that are set
    spill_directory: str | None = None
    rules: tuple[RuleSummary, ...] = ()
    config_path: str | None = None  # if it has read one
    rejection: str | None = None  # why it does not follow the config as that is now
    warnings: tuple[str, ...] = ()
    journal_problem: str | None = None  # why its events are not being recorded
    is_service: bool = False  # systemd runs it

    @property
    def all_warnings(self) -> tuple[str, ...]:
        return (*self.warnings, *filter(None, [self.journal_problem]))


class SharerInfo(Struct, frozen=True):
    id: ProcessId
    uid: int
    user: str
    selection: Selection
    settings: SharerSettings | None = None  # an earlier release's sharer does not tell
    is_stopped: bool = False
