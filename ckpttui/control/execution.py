"""Takes a plan's steps and, if one fails, brings the group back to where it was."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import NamedTuple

from msgspec.structs import replace

from ckpttui.boost.status import Option
from ckpttui.control import room
from ckpttui.control.boosting import Boosting
from ckpttui.control.journal import Journal
from ckpttui.control.plan import route
from ckpttui.errors import BoostUnavailable, CkpttuiError, DriverError
from ckpttui.events import (
    Event,
    Figures,
    Finished,
    Move,
    Notice,
    Outcome,
    Plan,
    Request,
    Standing,
    StepFinished,
    StepStarted,
    Task,
    Verdict,
)
from ckpttui.host import procfs
from ckpttui.host.deadline import Deadlines
from ckpttui.host.holdings import largest_addition, read_holdings
from ckpttui.measure.sampler import Sampler
from ckpttui.model import Goal, Process, Snapshot, Span, State, Step, Target
from ckpttui.monitor import Focus, Monitor

_ASK_DEADLINE = 5.0
_LOOK_DEADLINE = 0.5


class StepFailed(CkpttuiError):
    pass


class _Look(NamedTuple):
    figures: Figures | None = None
    memory: tuple[Span, ...] = ()


class Execution:
    """The caller holds the locks."""

    def __init__(
        self,
        request: Request,
        plan: Plan,
        snapshot: Snapshot,
        monitor: Monitor,
        emit: Callable[[Event], None],
    ) -> None:
        self._request, self._plan, self._snapshot = request, plan, snapshot
        self._monitor, self._emit = monitor, emit
        self._members = {member.pid: member for member in plan.members}
        self._journal = Journal(monitor.host.ledger, request, emit)
        self._boosts: dict[int, Boosting] = {}
        self._touched: set[int] = set()
        self._deadlines = Deadlines()
        self._looks: dict[int, _Look] = {}

    def run(self) -> Finished:
        moving = {move.pid for move in self._plan.moves}
        error = None
        with ExitStack() as cleanup:
            for pid in moving:
                self._journal.open(self._members[pid])
            try:
                self._attach(cleanup)
                self._prepare()
                for move in self._plan.moves:
                    self._take(move, self._plan.gpu_pairs, self._request.force)
            except Exception as failure:  # even after a bug of ours, nobody stays locked
                ours = isinstance(failure, CkpttuiError)
                error = str(failure) if ours else f"ckpttui failed: {failure!r}. Please report it"
                self._undo()
            self._release_spares(failed=error is not None)
            standings = tuple(self._standing(member) for member in self._plan.members)
        for standing in (each for each in standings if each.pid in moving):
            self._journal.close(self._members[standing.pid], standing.state)
        if error is None:
            return Finished(Outcome.DONE, standings)
        stepless = self._request.goal in (Goal.PREPARE, Goal.RELEASE)
        outcome = Outcome.FAILED if self._touched or stepless else Outcome.REFUSED
        return Finished(outcome, standings, error)

    def _attach(self, cleanup: ExitStack) -> None:
        request = self._request
        copying = {move.pid for move in self._plan.moves if move.step.moves_bytes}
        for pid, member in self._members.items():
            asked = (request.boost or request.trace) and pid in copying
            if request.goal is not Goal.PREPARE and not (member.boosted or asked):
                continue
            if member.traits and member.traits.boost_obstacle:
                continue  # the plan has said so
            try:
                version = self._snapshot.driver_version
                boost = Boosting(self._target(pid), request, self._monitor.driver, version)
            except BoostUnavailable as error:
                if request.goal is Goal.PREPARE:
                    raise StepFailed(f"Boost cannot attach to {pid}: {error}") from None
                self._emit(Notice(f"No boost for {pid}: {error}. Using the stock path"))
            else:
                cleanup.callback(boost.close)
                self._boosts[pid] = boost

    def _prepare(self) -> None:
        locking = {move.pid for move in self._plan.moves if move.step is Step.LOCK}
        for pid, boost in self._boosts.items():
            member = self._members[pid]
            freezing = pid in locking and Move(pid, Step.CHECKPOINT) in self._plan.moves
            wanted = self._request.goal is Goal.PREPARE or freezing
            footprint = member.gpu_bytes or 0
            if wanted and Option.PREPARE in boost.options and member.spare_bytes < footprint:
                with self._reported(member, Task.PREPARE):
                    boost.prepare(footprint)

    def _take(self, move: Move, gpu_pairs: tuple[tuple[str, str], ...], force: bool) -> None:
        pid, step = move.pid, move.step
        pairs = gpu_pairs if step is Step.RESTORE else ()
        member = self._recheck(move, dict(pairs), force) if step.moves_bytes else self._members[pid]
        self._journal.before(member, step)
        self._touched.add(pid)
        boost = self._boosts.get(pid) if step.moves_bytes else None
        with (
            self._reported(member, Task(step), dict(pairs)),
            boost.watching(step) if boost else nullcontext(),
        ):
            self._monitor.driver.perform(self._target(pid), step, self._request.lock_timeout, pairs)

    def _recheck(self, move: Move, pairs: dict[str, str], force: bool) -> Process:
        """Room is looked at again just before it is needed. Returns the member as it is now."""
        pid = move.pid
        snapshot = self._snapshot = self._monitor.snapshot(Focus((pid,)))
        member = snapshot.process(pid)
        if member is None or member.id != self._members[pid].id:
            raise StepFailed(f"{pid} exited before its {move.step}")
        if member.state is not move.step.before:
            found = member.state or f"unknown ({member.problem})"
            raise StepFailed(f"The state of {pid} changed to {found} before its {move.step}")
        if move.step is Step.RESTORE:
            member = replace(member, footprint=self._journal.footprint(pid))
            checks = room.on_gpus([member], [], snapshot, pairs)
            # Forcing it with boost asks for a restore that waits, not for one that destroys.
            patient = pid in self._boosts and Option.WAIT_FOR_ROOM in self._boosts[pid].options
            force = force and (patient or not self._request.boost)
        else:
            checks = room.in_host_memory([member], snapshot)
        for check in checks:
            if check.verdict is Verdict.REFUSE and not force:
                raise StepFailed(f"No {move.step} for {pid}: {check.text}")
        return member

    @contextmanager
    def _reported(
        self, member: Process, task: Task, pairs: dict[str, str] | None = None
    ) -> Iterator[None]:
        pid, boost = member.pid, self._boosts.get(member.pid)
        uuids = {(pairs or {}).get(gpu.uuid, gpu.uuid) for gpu in self._snapshot.gpus_of(member)}
        gpus = tuple(gpu for gpu in self._snapshot.gpus if gpu.uuid in uuids)
        before = self._looks.get(pid) or self._look(pid)
        sampled = task not in (Task.LOCK, Task.UNLOCK)
        started = StepStarted(
            pid,
            task,
            time.monotonic(),
            member.image_bytes if sampled else None,
            self._snapshot.link_of(member),
            boosted=bool(boost and boost.options & Option.ALL_SPEEDUPS),
            estimated=sampled and member.image_is_estimate,
        )
        self._emit(started)
        error = None
        with ExitStack() as sampling:
            if sampled:
                page = boost.page if boost else None
                nvml = self._monitor.host.nvml
                sampling.enter_context(Sampler(started, nvml, gpus, page, self._emit))
            try:
                yield
            except DriverError as failure:
                error = str(failure)
            ended_at = time.monotonic()
        inside = boost.inside if boost and task in (Task.CHECKPOINT, Task.RESTORE) else None
        after = self._look(pid)
        if task is Task.CHECKPOINT and not error:
            self._journal.found_image(pid, largest_addition(before.memory, after.memory))
        self._emit(StepFinished(pid, task, ended_at, error, inside, before.figures, after.figures))
        if error:
            raise StepFailed(f"The {task} of {pid} failed: {error}")

    def _look(self, pid: int) -> _Look:
        def read() -> _Look:
            held = read_holdings(pid, self._monitor.host.device_prefix)
            rss_anon = procfs.status(pid).number("RssAnon")
            figures = Figures(held.nvidia_fds, held.nvidia_vmas, rss_anon)
            return _Look(figures, held.private_memory or ())

        try:
            self._looks[pid] = self._deadlines.call(pid, _LOOK_DEADLINE, read)
        except OSError:
            self._looks[pid] = _Look()
        return self._looks[pid]

    def _undo(self) -> None:
        journeys = {}
        for standing in (self._standing(self._members[pid]) for pid in sorted(self._touched)):
            known = standing.state not in (None, State.FAILED, standing.before)
            if known and standing.state and standing.before:
                journeys[standing.pid] = (standing.state, standing.before)
        if journeys:
            self._emit(Notice(f"Putting {', '.join(map(str, journeys))} back as before"))
        stuck = set()
        for move in route(journeys):
            try:
                if move.pid not in stuck:
                    self._take(move, gpu_pairs=(), force=False)
            except Exception as failure:
                stuck.add(move.pid)
                self._emit(Notice(str(failure)))
        # One that cannot be frozen again is better off running than locked.
        for pid in sorted(stuck):
            standing = self._standing(self._members[pid])
            if standing.state is State.LOCKED and standing.before is not State.LOCKED:
                with suppress(StepFailed):
                    self._take(Move(pid, Step.UNLOCK), gpu_pairs=(), force=False)

    def _release_spares(self, failed: bool) -> None:
        for pid, boost in self._boosts.items():
            ours = failed and not self._members[pid].spare_bytes
            if ours or self._request.goal is Goal.RELEASE:
                try:
                    boost.release()
                except DriverError as error:
                    self._emit(Notice(f"The image prepared for {pid} was not released: {error}"))

    def _standing(self, member: Process) -> Standing:
        try:
            state = self._monitor.driver.state(self._target(member.pid), _ASK_DEADLINE)
        except DriverError as error:
            return Standing(member.pid, member.state, None, str(error))
        return Standing(member.pid, member.state, state)

    def _target(self, pid: int) -> Target:
        target = self._members[pid].target
        assert target, "the plan admits no member without a service thread"
        return target
