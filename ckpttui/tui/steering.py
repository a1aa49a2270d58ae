"""What the main screen's keys for sharing do. It is imported at the first of them."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ckpttui.model import Process, Selection, Snapshot, parse_filter, resolve
from ckpttui.model.selection import REPEATABLE
from ckpttui.model.sharers import SharerInfo
from ckpttui.records.host import Host
from ckpttui.settings.config import ShareConfig
from ckpttui.share import launching, overriding
from ckpttui.share.launching import Launcher, Start
from ckpttui.support import text
from ckpttui.tui.base import in_background
from ckpttui.tui.memory import Tone
from ckpttui.tui.screens.steering import Change, SharingDialog, TermsDialog

if TYPE_CHECKING:
    from ckpttui.tui.screens.main_screen import MainScreen


def to_share(
    marked: Sequence[Process], query: str, shown: Sequence[Process], snapshot: Snapshot
) -> tuple[Selection, str] | None:
    """What a new sharer would take, and that in words. Pure.

    A filter of selectors goes to it as it is, so that it also takes processes that start later.
    """
    if not (marked or query.split()):
        everything = Selection(all=True), "every process, and those that start later"
        return None if snapshot.sharers else everything
    if not marked and (selection := _as_selection(query)):
        found = resolve(selection, snapshot, os.getpid()).selected
        if not any(each.sharing for each in found):
            return selection, "what the filter shows, and what it will match later"
    if pids := tuple(each.pid for each in marked or shown if not each.sharing):
        count = text.counted(len(pids), "process")
        return Selection(pids), f"{count} that {'you marked' if marked else 'the filter shows'}"
    return None


def _as_selection(query: str) -> Selection | None:
    words = [word.partition(":") for word in query.split()]
    if not all(name.lower() in REPEATABLE and value for name, _, value in words):
        return None
    try:
        return parse_filter(f"{name.lower()}:{value}" for name, _, value in words)
    except ValueError:
        return None


def open_sharing(
    screen: "MainScreen", marked: Sequence[Process], config: ShareConfig, launcher: Launcher
) -> None:
    overview = screen.overview
    if not (snapshot := overview.snapshot):
        return None
    cuda = set(map(id, snapshot.processes))
    shown = [each for each in overview.view.found.processes if id(each) in cuda]
    chosen = to_share(marked, overview.view.query, shown, snapshot)
    if not (chosen or snapshot.sharers):
        return screen.add_message("The filter shows no process to share. Esc clears it.")

    def stop(sharer: SharerInfo) -> list[str]:
        launching.stop(sharer)
        return [f"Sharer {sharer.id.pid} has stopped"]

    def answered(answer: Start | SharerInfo | None) -> None:
        if isinstance(answer, Start):
            overview.table.marked -= {each.id for each in marked}
            _carry_out(screen, "Starting a sharer", partial(launcher.start, answer))
        elif answer:
            _carry_out(screen, f"Stopping sharer {answer.id.pid}", partial(stop, answer))

    dialog = SharingDialog(chosen, snapshot, config, launcher, overview.selected)
    screen.app.push_screen(dialog, answered)
    return None


def open_terms(screen: "MainScreen", chosen: Sequence[Process], host: Host) -> None:
    if not (snapshot := screen.overview.snapshot):
        return

    def answered(change: Change | None) -> None:
        if change:
            store = host.ledger.store
            screen.overview.table.marked -= {each.id for each in chosen}
            _carry_out(screen, "", partial(overriding.set_terms, chosen, *change, snapshot, store))

    screen.app.push_screen(TermsDialog(chosen, snapshot), answered)


def _carry_out(screen: "MainScreen", meanwhile: str, work: Callable[[], list[str]]) -> None:
    def tell(lines: list[str], tone: Tone = Tone.NEWS) -> None:
        for line in filter(None, lines):
            screen.add_message(line, tone)
        screen.overview.table.refresh()
        screen.post_message(screen.RefreshAsked())

    tell([meanwhile], Tone.QUIET)
    in_background(screen, work, tell, lambda error: tell([error], Tone.FAILURE))
