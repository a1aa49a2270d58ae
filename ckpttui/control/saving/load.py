"""A load is CRIU's restore, and then a thaw or a wake rule."""

import signal
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from ckpttui.control.bookkeeping import Bookkeeper, rule_of
from ckpttui.control.saving import nvml, restoring
from ckpttui.control.saving.transition import SaveOrLoad
from ckpttui.control.signals import send_signal
from ckpttui.errors import BadFile, CkpttuiError, HelperUnavailable, StepFailed
from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.model import Freezer, Goal, ProcessId, Record, Selection, State
from ckpttui.model.events import Finished, Outcome, Request, Standing
from ckpttui.saved import directory, manifest
from ckpttui.saved.manifest import Manifest, SavedProcess


class Load(SaveOrLoad):
    def _carry_out(self) -> Finished:
        with ExitStack() as cleanup:
            try:
                with directory.trusted(self._name) as path:
                    saved = manifest.read(path, self._name)
                    pids = restoring.restore(path, self._name, saved, self._emit)
                pages = self._take_on(saved, pids, cleanup)
            except BadFile as damage:
                return Finished(Outcome.REFUSED, error=str(damage))
            except Exception as failure:
                return Finished(Outcome.FAILED, error=self._error_message(failure))
            if self._request.wake:
                asleep = (Standing(x.pid, None, State.CHECKPOINTED) for x in self._plan.members)
                return Finished(Outcome.DONE, tuple(asleep))
            loaded = _identities(pids.values())
            thawed = self._thaw()
            if any(page.read().save.is_damaged for page in pages):
                for process in loaded:
                    with suppress(CkpttuiError):
                        send_signal(process, signal.SIGKILL)
                changed = manifest.damaged(self._name, "its GPU data does not match its checksums")
                return Finished(Outcome.REFUSED, error=str(changed))
            return thawed

    def _thaw(self) -> Finished:
        request, pids = self._request, tuple(member.pid for member in self._plan.members)
        thaw = Request(Goal.THAW, pids, device_map=self._plan.gpu_pairs, wait=request.wait)
        thawed = self._freeze_or_thaw(replace(thaw, force=request.force))
        standings = tuple(replace(each, before=None) for each in thawed.standings)
        if thawed.outcome is Outcome.DONE:
            return Finished(Outcome.DONE, standings)
        return Finished(Outcome.FAILED, standings, f"It is loaded, but not thawed: {thawed.error}")

    def _take_on(
        self, saved: Manifest, pids: dict[int, int], cleanup: ExitStack
    ) -> list[StatusPage]:
        """Records the loaded processes, and puts them in the plan. Returns their status pages."""
        selection = Selection(tuple(pids[each.pid] for each in saved.members if each.pid in pids))
        for pid in selection.pids:
            self._locks.take_process(pid)  # If another ckpttui has the lock, the thaw reports it.
        snapshot, members, pages = self._monitor.snapshot(selection), [], []
        bookkeeper = Bookkeeper(self._host.ledger, self._request, self._emit)
        for member in saved.members:
            process = snapshot.process(pids.get(member.pid, 0))
            if not (process and process.service):
                raise StepFailed(
                    f"{member.pid} was loaded, but ended at once. Its input is empty after a load, "
                    "and its connections are closed: see its output"
                )
            with suppress(HelperUnavailable):
                if page := StatusPage.find(process.pid):
                    pages.append(cleanup.enter_context(page))
                    page.write(was_loaded=1, timeout=0)  # The sharer that it had is not this one.
            record = self._record(process.id, process.service.tid, member, saved)
            bookkeeper.write(record)
            members.append(replace(process, ledger=replace(process.ledger, record=record)))
        self._plan = replace(self._plan, members=tuple(members))
        self._emit(self._plan)
        openings = {pids[pid]: count for pid, count in saved.nvml_openings.items() if pid in pids}
        nvml.open_again(openings, self._emit)
        return pages

    def _record(
        self, process: ProcessId, tid: int, member: SavedProcess, saved: Manifest
    ) -> Record:
        """A loaded process has a new start time, which matches no old record."""
        return Record(
            process,
            time.time(),
            saved.operator,
            Goal.LOAD,
            Freezer(saved.operator, saved.saved_at, saved.note),
            member.footprint,
            member.image,
            held_nothing=member.image_bytes == 0,
            work=procfs.stat(process.pid, tid).work,
            wake=rule_of(self._request),
            guarded=member.guarded,
        )


def _identities(pids: Iterable[int]) -> list[ProcessId]:
    found = []
    for pid in pids:
        with suppress(*procfs.GONE):
            found.append(procfs.identify(pid))
    return found
