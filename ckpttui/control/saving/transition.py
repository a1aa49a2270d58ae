"""What a save and a load have in common: a plan, and the freezes and thaws within them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from msgspec.structs import replace

from ckpttui.control import checks
from ckpttui.control.saving.plan import plan_save_or_load
from ckpttui.errors import CkpttuiError
from ckpttui.model import Goal
from ckpttui.model.events import Emit, Event, Finished, Notice, Outcome, Plan, Request, Standing
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.records.locks import Locks
from ckpttui.support import log

# A `RunPart` freezes or thaws processes whose locks the caller already holds.
RunPart = Callable[[Request, Emit, Locks], Finished]


class SaveOrLoad(ABC):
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
            return self._carry_out()

    @abstractmethod
    def _carry_out(self) -> Finished:
        """The plan has no refusal."""

    def _take_locks(self, plan: Plan) -> Plan:
        for pid in sorted({*self._request.pids, *(member.pid for member in plan.members)}):
            if not self._locks.take_process(pid):
                working = f"Another ckpttui is working on {pid}"
                busy = checks.refuse(checks.BUSY, working, "Try again when that is over", pid)
                return replace(plan, checks=(busy, *plan.checks))
        return plan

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
