"""A save is a freeze, CRIU's dump and a thaw. A load is CRIU's restore and a thaw."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.control import checks
from ckpttui.control.bookkeeping import Bookkeeper
from ckpttui.control.saving import criu_steps
from ckpttui.control.saving.plan import plan_save_or_load
from ckpttui.errors import BadFile, CkpttuiError, StepFailed
from ckpttui.host import procfs
from ckpttui.host.system import Host
from ckpttui.model import AWAY, Freezer, Goal, Record, Selection, State
from ckpttui.model.events import Event, Finished, Notice, Outcome, Plan, Request, Standing
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.locks import Locks
from ckpttui.saved import directory, manifest, tree
from ckpttui.saved.manifest import Manifest
from ckpttui.support import log

Emit = Callable[[Event], None]
# A `RunPart` freezes or thaws processes whose locks the caller already holds.
RunPart = Callable[[Request, Emit, Locks], Finished]
_EXIT_DEADLINE, _EXIT_INTERVAL = 30.0, 0.01


class SaveOrLoad:
    def __init__(
        self,
        request: Request,
        host: Host,
        emit: Emit,
        cancelled: threading.Event,
        run_part: RunPart,
    ) -> None:
        assert request.saved_in, "a save or a load names its directory"
        self._request, self._name = replace(request, tree=True), request.saved_in
        self._host, self._emit, self._cancelled, self._run_part = host, emit, cancelled, run_part
        self._monitor = Monitor(host, request.route)
        self._locks = Locks(host.ledger.directory)
        self._plan = Plan((), (), ())

    def run(self) -> Finished:
        request = self._request
        with self._locks:
            plan = plan_save_or_load(request, self._monitor.snapshot(request.selection))
            if request.goal is Goal.SAVE and not (request.dry_run or plan.refusals):
                plan = self._take_locks(plan)
            self._plan = plan
            self._emit(plan)
            if plan.refusals or request.dry_run:
                present = plan.members if request.goal is Goal.SAVE else ()
                standings = (Standing(x.pid, x.state, x.state, x.problem) for x in present)
                return Finished(Outcome.REFUSED if plan.refusals else Outcome.DONE, (*standings,))
            return self._save() if request.goal is Goal.SAVE else self._load()

    def _take_locks(self, plan: Plan) -> Plan:
        for pid in sorted({*self._request.pids, *(member.pid for member in plan.members)}):
            if not self._locks.take_process(pid):
                working = f"Another ckpttui is working on {pid}"
                busy = checks.refuse(checks.BUSY, working, "Try again when that is over", pid)
                return replace(plan, checks=(busy, *plan.checks))
        return plan

    def _save(self) -> Finished:
        seen = (*self._request.seen, *(member.id for member in self._plan.members))
        # An image that spilled to disk could not be dumped.
        freeze = replace(self._request, goal=Goal.FREEZE, seen=seen, disk=None, spill=None)
        frozen = self._freeze_or_thaw(freeze)
        if frozen.outcome is not Outcome.DONE:
            return frozen
        error = None
        try:
            self._dump()
            if self._request.stop:
                self._end_tree()
                return Finished(Outcome.DONE)
        except Exception as failure:  # The processes are thawed even after a bug of ours.
            error = self._error_message(failure)
        standings = {each.pid: each for each in frozen.standings}
        if pids := tuple(x.pid for x in frozen.standings if x.before not in AWAY):
            # Another job may have taken the GPU during the dump, so the thaw waits for room.
            self._cancelled.clear()
            thawed = self._freeze_or_thaw(Request(Goal.THAW, pids, seen, wait=True, automatic=True))
            for each in thawed.standings:
                standings[each.pid] = replace(each, before=standings[each.pid].before)
            if thawed.outcome is not Outcome.DONE:
                saved = error or f"It is saved in {self._name}"
                error = f"{saved}. The thaw afterwards did not succeed: {thawed.error}"
        return Finished(Outcome.FAILED if error else Outcome.DONE, (*standings.values(),), error)

    def _dump(self) -> None:
        selection = self._request.selection
        snapshot, processes = self._monitor.snapshot(selection), tree.read(selection.pids[0])
        members = [x for x in snapshot.processes if selection.covers(x) and x.pid in self._locks]
        members = [each for each in members if each.state is State.CHECKPOINTED]
        if missing := {x.pid for x in self._plan.members} - {x.pid for x in members}:
            raise StepFailed(f"{min(missing)} is no longer seen to be frozen. Try again")
        for process in processes:
            if devices := process.devices(self._host.device_prefix):
                raise StepFailed(
                    f"{process.id.pid} holds {devices[0]} even after the freeze, which CRIU cannot "
                    "save. A forked child, OpenGL or a video codec does that: close it first"
                )
        # The ledger shows them as in a transition, so that no monitor asks them anything.
        bookkeeper = Bookkeeper(self._host.ledger, self._request, self._emit)
        for member in members:
            bookkeeper.open(member)
        try:
            self._stop_if_cancelled()
            with directory.created(self._name) as path:
                saved = criu_steps.dump(
                    self._request, path, processes, members, snapshot, self._emit
                )
                self._stop_if_cancelled()
                manifest.write(path, saved)
                manifest.read(path, self._name)  # A save that a load would refuse must not succeed.
                directory.sync(path, path / "..")
        finally:
            for member in members:
                bookkeeper.close(member, State.CHECKPOINTED)

    def _stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise StepFailed("The save was interrupted, and nothing of it is kept")

    def _end_tree(self) -> None:
        processes = [process.id for process in tree.read(self._request.pids[0])]
        bookkeeper = Bookkeeper(self._host.ledger, self._request, self._emit)
        for member in self._plan.members:
            # Record it as running, so that its exit is not reported as a death while frozen.
            bookkeeper.open(member)
            bookkeeper.close(member, State.RUNNING)
        for process in processes:
            with suppress(ProcessLookupError):
                if procfs.is_alive(process):
                    os.kill(process.pid, signal.SIGKILL)
        deadline = time.monotonic() + _EXIT_DEADLINE
        while any(map(procfs.is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(_EXIT_INTERVAL)

    def _load(self) -> Finished:
        try:
            with directory.trusted(self._name) as path:
                saved = manifest.read(path, self._name)
                criu_steps.restore(path, self._name, saved, self._emit)
            self._record_in_ledger(saved)
        except BadFile as damage:
            return Finished(Outcome.REFUSED, error=str(damage))
        except Exception as failure:
            return Finished(Outcome.FAILED, error=self._error_message(failure))
        pids = tuple(member.pid for member in saved.members)
        thaw = Request(Goal.THAW, pids, device_map=self._plan.gpu_pairs, wait=self._request.wait)
        thawed = self._freeze_or_thaw(replace(thaw, force=self._request.force))
        standings = tuple(replace(each, before=None) for each in thawed.standings)
        if thawed.outcome is Outcome.DONE:
            return Finished(Outcome.DONE, standings)
        return Finished(Outcome.FAILED, standings, f"It is loaded, but not thawed: {thawed.error}")

    def _record_in_ledger(self, saved: Manifest) -> None:
        """Writes a record for each loaded process, whose new start time matches no old record."""
        freezer = Freezer(saved.operator, saved.saved_at, saved.note)
        selection = Selection(tuple(member.pid for member in saved.members))
        for pid in selection.pids:
            self._locks.take_process(pid)  # If another ckpttui has the lock, the thaw reports it.
        snapshot = self._monitor.snapshot(selection)
        for member in saved.members:
            process = snapshot.process(member.pid)
            if not (process and process.service):
                raise StepFailed(
                    f"{member.pid} was loaded, but ended at once. Its input is empty after a load, "
                    "and its connections are closed: see its output"
                )
            record = Record(
                process.id,
                time.time(),
                saved.operator,
                Goal.LOAD,
                freezer,
                member.footprint,
                member.image,
                work=procfs.stat(member.pid, process.service.tid).work,
                guarded=member.guarded,
            )
            try:
                self._host.ledger.write(record)
            except OSError as error:
                where = self._host.ledger.directory
                self._emit(Notice(f"Going on unrecorded: {error.strerror} in {where}"))

    def _freeze_or_thaw(self, part: Request) -> Finished:
        """Runs one part without emitting its own plan, and adds its refusals to the error."""
        refusals: list[str] = []
        queued = False

        def forward(event: Event) -> None:
            nonlocal queued
            if not isinstance(event, Plan):
                queued |= isinstance(event, Notice) and event.queued
                self._emit(event)
                return
            refusals[:] = (check.text for check in event.refusals)
            if queued:  # A client learns from a plan that the wait is over.
                queued = False
                self._emit(self._plan)

        asked = self._request
        part = replace(part, guard=asked.guard, boost=asked.boost, route=asked.route)
        finished = self._run_part(part, forward, self._locks)
        return replace(finished, error=". ".join(filter(None, (*refusals, finished.error))) or None)

    def _error_message(self, failure: Exception) -> str:
        if isinstance(failure, OSError):
            log.write(f"The {self._request.goal} failed", failure)
            return f"The {self._request.goal} with {self._name} failed: {failure.strerror}"
        return str(failure) if isinstance(failure, CkpttuiError) else log.unexpected(failure)
