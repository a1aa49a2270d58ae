"""Works out the facts about a sharer that `status` shows."""

import os
from pathlib import Path

from ckpttui.model import Snapshot
from ckpttui.model.sharers import RuleSummary, SharerInfo, SharerSettings
from ckpttui.room import budget, spill
from ckpttui.share.report import Budget, members
from ckpttui.share.settings import Settings
from ckpttui.share.terms import override_of
from ckpttui.support import text


def published(settings: Settings, path: Path | None, journal_problem: str | None) -> SharerSettings:
    """Every user can read this. So it leaves out the commands, which may hold a token."""
    share = settings.config.share
    hooks = ("before_freeze", "after_thaw", "on_wait")
    rules = (
        RuleSummary(rule.selection, override_of(rule, number), rule.turn)
        for number, rule in enumerate(share.rules, start=1)
    )
    return SharerSettings(
        idle=share.idle,
        turn=share.turn,
        quiet=share.quiet,
        park=share.park,
        room_on_demand=share.room_on_demand,
        keep_asleep=share.keep_asleep,
        hooks=tuple(name for name in hooks if getattr(share, name)),
        spill_directory=settings.config.spill_directory,
        rules=tuple(rules),
        config_path=text.printable(os.path.abspath(path)) if path else None,
        rejection=settings.rejection and text.printable(settings.rejection),
        warnings=tuple(map(text.printable, settings.warnings)),
        journal_problem=journal_problem,
        is_service=os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid()),
    )


def budget_of(sharer: SharerInfo, snapshot: Snapshot) -> Budget:
    """The disk's room is unknown to a user who may not write there."""
    own = members(sharer, snapshot)
    directory = sharer.settings.spill_directory if sharer.settings else None
    available = snapshot.memory_available_bytes
    is_hidden = directory and os.geteuid() != sharer.uid and not os.access(directory, os.W_OK)
    return Budget(
        sum(each.ram_bytes or 0 for each in own),
        None if available is None else max(0, available - budget.HOST_RESERVE),
        sum(each.disk_bytes or 0 for each in own),
        None if is_hidden or not sharer.settings else spill.disk_room(directory),
    )
