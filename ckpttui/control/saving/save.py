"""A save is a freeze, a dump and a thaw."""

import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from ckpttui.control.bookkeeping import Bookkeeper
from ckpttui.control.saving import dumping, nvml
from ckpttui.control.saving.transition import SaveOrLoad
from ckpttui.control.signals import send_signal
from ckpttui.errors import ProcessGone, StepFailed
from ckpttui.host import procfs
from ckpttui.model import AWAY, Goal, State
from ckpttui.model.events import Finished, Outcome, Request
from ckpttui.saved import directory, manifest, tree

_EXIT_DEADLINE, _EXIT_INTERVAL = 30.0, 0.01


class Save(SaveOrLoad):
    def _carry_out(self) -> Finished:
        seen = (*self._request.seen, *(member.id for member in self._plan.members))
        freeze = replace(self._request, goal=Goal.FREEZE, seen=seen, disk=None)
        frozen = self._freeze_or_thaw(freeze)
        if frozen.outcome is not Outcome.DONE:
            return frozen
        error, closings = None, Counter[int]()
        try:
            self._close_nvml(closings)
            self._dump(closings)
            if self._request.stop:
                self._end_tree()
                return Finished(Outcome.DONE)
        except Exception as failure:  # The processes are thawed even after a bug of ours.
            error = self._error_message(failure)
        nvml.open_again(closings, self._emit)
        standings = {each.pid: each for each in frozen.standings}
        if pids := tuple(x.pid for x in frozen.standings if x.before not in AWAY):
            # Another job may have taken the GPU during the dump, so the thaw waits for room.
            self._cancelled.clear()
            thaw = Request(Goal.THAW, pids, seen, wait=True, automatic=True)
            thawed = self._freeze_or_thaw(replace(thaw, note="its save was over"))
            for each in thawed.standings:
                standings[each.pid] = replace(each, before=standings[each.pid].before)
            if thawed.outcome is not Outcome.DONE:
                saved = error or f"It is saved in {self._name}"
                error = f"{saved}. The thaw afterwards did not succeed: {thawed.error}"
        return Finished(Outcome.FAILED if error else Outcome.DONE, (*standings.values(),), error)

    def _close_nvml(self, closings: Counter[int]) -> None:
        frozen, devices = {each.pid for each in self._plan.members}, self._host.device_prefix
        for process in tree.read(self._request.pids[0]):
            pid = process.id.pid
            if pid not in frozen and process.has_nvml and process.devices(devices):
                nvml.close(pid, devices, partial(closings.update, [pid]))

    def _dump(self, closings: Counter[int]) -> None:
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
                saved = dumping.dump(self._request, path, processes, members, snapshot, self._emit)
                openings = {procfs.own_pid(pid): count for pid, count in closings.items()}
                saved = replace(saved, nvml_openings=openings)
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
            with suppress(ProcessGone):
                send_signal(process, signal.SIGKILL)
        deadline = time.monotonic() + _EXIT_DEADLINE
        while any(map(procfs.is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(_EXIT_INTERVAL)
