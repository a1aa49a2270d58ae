"""Which processes are this sharer's: claiming them, guarding them, and telling the host."""

import fcntl
import os
from collections.abc import Callable
from contextlib import closing, suppress

from msgspec.structs import replace

from ckpttui.control import queueing
from ckpttui.control.helper_session import HelperSession
from ckpttui.control.locks import Locks
from ckpttui.driver import Driver
from ckpttui.errors import CkpttuiError, HelperHindered, HelperUnavailable, Refused
from ckpttui.host import procfs, rosters
from ckpttui.host.ledger import Ledger
from ckpttui.model import Process, ProcessId, Route, Selection, Sharing, Snapshot, State, resolve
from ckpttui.monitor.snapshots import Monitor
from ckpttui.share.seats import Seat, is_asleep


class Membership:
    def __init__(
        self,
        selection: Selection,
        monitor: Monitor,
        ledger: Ledger,
        route: Route,
        say: Callable[[str], None],
    ) -> None:
        self.seats: dict[ProcessId, Seat] = {}
        self._selection, self._monitor, self._say = selection, monitor, say
        self._ledger, self._driver = ledger, Driver(route)
        self._own_id, self._file_name = procfs.identify(os.getpid()), rosters.new_name()
        self._claims: dict[ProcessId, int] = {}
        self._inherited: dict[ProcessId, Sharing] = {}
        self._published: rosters.Roster | None = None
        self._said: set[str] = set()
        self._cancelled: set[ProcessId] = set()
        self._named: set[ProcessId] = set()

    def open(self, snapshot: Snapshot) -> None:
        """Raises `Refused` if another sharer has the same selectors, or any of the processes."""
        believed = [x for x in rosters.read(self._ledger) if x[1] in (0, os.geteuid())]
        advice = "Stop that one first, or select other processes"
        for _, _, roster in believed:
            if roster.is_live and roster.selection == self._selection:
                raise Refused(f"Process {roster.sharer.pid} is sharing these already. {advice}")
        selected = resolve(self._selection, snapshot, os.getpid()).selected
        for process in selected:
            with suppress(*procfs.GONE, PermissionError):
                if not self._claim(process):
                    raise Refused(f"Another `ckpttui share` has {process.label}. {advice}")
        for name, _, roster in believed:
            if not roster.is_live:
                self._inherited.update(roster.members)
                with suppress(OSError):
                    (self._ledger.directory / name).unlink()

    def update(self, snapshot: Snapshot, now: float) -> list[Process]:
        """Returns those that have woken since the last look."""
        found = resolve(self._selection, snapshot, os.getpid())
        for doubt in found.doubts:
            self.say_once(doubt)
        for process in found.selected:
            if process.id not in self.seats and self._is_still_the_one_named(process):
                self._admit(process, now)
        present, woken = {each.id: each for each in snapshot.processes}, []
        for identity, seat in list(self.seats.items()):
            if identity in present:
                if seat.observe(self._without_cancelled(present[identity]), now):
                    woken.append(seat.process)
                # One that is asleep is kept even if it no longer matches, or nobody would wake it.
                if identity.pid in found.pids or seat.process.state is not State.RUNNING:
                    continue
            elif procfs.is_alive(identity):
                seat.process = replace(seat.process, state=None, problem="it cannot be seen")
                continue
            self._say(f"No longer sharing {self.seats.pop(identity).process.label}")
            os.close(self._claims.pop(identity))
        return woken

    def guard_newcomers(self, now: float) -> bool:
        """Returns whether any has the guard now that did not before."""
        unguarded = [
            seat
            for seat in self.seats.values()
            if seat.process.state is State.RUNNING and seat.process.gpu_bytes
            if not (seat.process.helper.guarded or seat.unguardable) and now >= seat.resting_until
        ]
        return sum(self._guard(seat, now) for seat in unguarded) > 0

    def publish(self) -> None:
        for seat in self.seats.values():
            if seat.obstacle and seat.obstacle != seat.sharing.left_alone:
                self._say(f"Leaving {seat.process.label} alone: {seat.obstacle}")
            seat.sharing = replace(seat.sharing, left_alone=seat.obstacle)
        members = [(identity, seat.sharing) for identity, seat in self.seats.items()]
        roster = rosters.Roster(
            rosters.VERSION, self._ledger.boot, self._own_id, self._selection, members
        )
        if roster != self._published:
            rosters.write(self._ledger, self._file_name, roster)
            self._published = roster

    def close(self) -> None:
        with suppress(OSError):
            (self._ledger.directory / self._file_name).unlink()
        while self._claims:
            os.close(self._claims.popitem()[1])

    def say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            self._say(line)

    def _without_cancelled(self, process: Process) -> Process:
        """The snapshot may be older than the cancellation."""
        if process.ledger.pending and process.ledger.pending.runner in self._cancelled:
            return replace(process, ledger=replace(process.ledger, pending=None))
        return process

    def _is_still_the_one_named(self, process: Process) -> bool:
        """A pid on the command line means the process that had it first."""
        if process.pid in self._selection.pids:
            if any(each.pid == process.pid and each != process.id for each in self._named):
                return False
            self._named.add(process.id)
        return True

    def _admit(self, process: Process, now: float) -> None:
        try:
            if not self._claim(process):
                return self.say_once(f"Leaving {process.label} alone: another sharer has it")
        except PermissionError:
            return self.say_once(f"Leaving {process.label} alone: no permission. Run with sudo")
        except procfs.GONE:
            return None
        if is_asleep(process) and process.ledger.pending:
            # An earlier sharer queued this thaw as it stopped. It would take the room that we make.
            with suppress(CkpttuiError):
                queueing.cancel(self._monitor, Selection((process.pid,)))
            self._cancelled.add(process.ledger.pending.runner)
        earlier = self._inherited.pop(process.id, Sharing(self._own_id))
        sharing = replace(earlier, sharer=self._own_id, left_alone=None)
        self.seats[process.id] = Seat(process, sharing, turn_began=now)
        return self._say(f"Sharing {process.label}" + ", which is asleep" * is_asleep(process))

    def _claim(self, process: Process) -> bool:
        """The kernel drops the lock if we are killed. Only root and the owner can take it."""
        if process.id not in self._claims:
            fd = os.open(f"/proc/{process.pid}/map_files", os.O_RDONLY)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(fd)
                return False
            self._claims[process.id] = fd
        return True

    def _guard(self, seat: Seat, now: float) -> bool:
        process = seat.process
        try:
            with Locks(self._ledger.directory) as locks:
                if not (process.target and locks.take_process(process.pid)):
                    return False
                with closing(HelperSession(process.target, self._driver)) as helper:
                    seat.unguardable = helper.switch_guard(on=True)
        except (CkpttuiError, OSError) as error:
            if isinstance(error, HelperUnavailable) and not isinstance(error, HelperHindered):
                seat.unguardable = str(error)
            else:
                seat.rest(f"it cannot be guarded just now: {error}", now)
            return False
        seat.trouble = None
        return not seat.unguardable
