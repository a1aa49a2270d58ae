"""Takes a plan's steps and, if one fails, brings the group back to where it was."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from itertools import groupby

from msgspec.structs import replace

from ckpttui.control import gaps, placement, room, turns
from ckpttui.control.attaching import attach_members
from ckpttui.control.bookkeeping import Bookkeeper
from ckpttui.control.descriptors import reserved_for_rollback
from ckpttui.control.guarding import wants_helper
from ckpttui.control.helper_session import HelperSession, give_files
from ckpttui.control.locks import Locks
from ckpttui.control.plan import route
from ckpttui.control.rechecks import Obstructed, despite_force, refuse_on, still_ready
from ckpttui.control.reporting import Reporter
from ckpttui.control.staging import release, stage
from ckpttui.control.together import MOST_AT_ONCE, all_at_once
from ckpttui.driver import Driver
from ckpttui.errors import (
    CkpttuiError,
    DriverError,
    NoAnswer,
    ProcessGone,
    StepFailed,
)
from ckpttui.helper.status import Option
from ckpttui.host.system import Host
from ckpttui.model import LADDER, Process, Selection, Snapshot, State, Step, Target
from ckpttui.model.events import (
    Check,
    Event,
    Finished,
    Move,
    Notice,
    Outcome,
    Plan,
    Request,
    Standing,
    Task,
    Verdict,
)
from ckpttui.monitor.snapshots import Monitor
from ckpttui.support import log

_ASK_DEADLINE = 5.0
_ASK_ATTEMPTS = 5
_RETRY_INTERVAL = 0.2


class Execution:
    """The caller holds the locks of the members, and of the GPUs that the plan fills."""

    def __init__(
        self,
        request: Request,
        plan: Plan,
        snapshot: Snapshot,
        host: Host,
        monitor: Monitor,
        emit: Callable[[Event], None],
        locks: Locks,
        turn: turns.Turn,
    ) -> None:
        self._request, self._plan, self._snapshot = request, plan, snapshot
        self._monitor, self._emit, self._locks, self._turn = monitor, emit, locks, turn
        self._driver = Driver(request.route)
        self._members = {member.pid: member for member in plan.members}
        self._books = Bookkeeper(host.ledger, request, emit)
        self._reporter = Reporter(host, emit, self._books.found_image)
        self._helpers: dict[int, HelperSession] = {}
        self._placements = placement.place(request, plan.members, plan.moves, snapshot)
        self._touched: set[int] = set()
        self._said = set(plan.checks)
        # Set if it ended because the room that the plan had found was gone, or could not be seen.
        self.obstacle: Check | None = None

    def run(self, once_recorded: Callable[[], None]) -> Finished:
        """`once_recorded` is called when every monitor shows the transition, before any step."""
        # Attaching and spilling make the service thread work, which would outdate its record.
        moving = {move.pid for move in self._plan.moves} | {
            pid
            for pid, member in self._members.items()
            if pid in self._placements
            or (wants_helper(member, self._request, ()) and member.helper.guarded is False)
        }
        error = None
        with ExitStack() as cleanup:
            for pid in moving:
                self._books.open(self._members[pid])
            once_recorded()
            try:
                with reserved_for_rollback():
                    self._attach(cleanup)
                    give_files(self._helpers, self._placements)
                    self._prepare()
                    for moves in self._in_batches():
                        self._take(moves, self._plan.gpu_pairs, self._request.force)
                    self._spill()
            except Exception as failure:  # even after a bug of ours, nobody stays locked
                self.obstacle = failure.check if isinstance(failure, Obstructed) else None
                error = _words_for(failure)
                self._undo()
                self._release_spares()
            standings = tuple(self._standing(member) for member in self._plan.members)
        for standing in (each for each in standings if each.pid in moving):
            self._books.close(self._members[standing.pid], standing.state)
        frozen = {move.pid for move in self._plan.moves if move.step is Step.CHECKPOINT}
        for lost in (each for each in standings if each.pid in frozen and not each.state):
            error = error or f"{lost.pid} was frozen, but then {lost.problem}"
        if error is None:
            return Finished(Outcome.DONE, standings)
        outcome = Outcome.FAILED if self._touched else Outcome.REFUSED
        return Finished(outcome, standings, error)

    def _attach(self, cleanup: ExitStack) -> None:
        self._helpers = attach_members(
            self._request, self._plan, self._driver, self._snapshot, cleanup, self._emit
        )

    def _spill(self) -> None:
        for pid, where in self._placements.items():
            member, helper = self._members[pid], self._helpers[pid]
            if member.state is State.CHECKPOINTED:
                self._touched.add(pid)
                with self._reported(member, Task.SPILL, {}):
                    helper.spill()
                    if problem := helper.disk_problem:
                        raise DriverError(
                            f"{problem} in {where.directory}. The rest stays in memory"
                        )
            elif problem := helper.disk_problem:
                kept = f"so part of the image of {pid} stays in host memory"
                self._emit(Notice(f"warning: {problem} in {where.directory}, {kept}"))

    def _in_batches(self) -> Iterator[list[Move]]:
        """Boosted members copy at the same time. The others' bytes could not be told apart on
        the link, and forced restores could each wait with a part of the room."""
        for step, group in groupby(self._plan.moves, lambda move: move.step):
            moves = list(group)
            helpers = [self._helpers.get(move.pid) for move in moves]
            boosted = all(each and Option.PARALLEL_COPY in each.options for each in helpers)
            if step.moves_bytes and boosted and not self._request.force:
                yield from (
                    moves[at : at + MOST_AT_ONCE] for at in range(0, len(moves), MOST_AT_ONCE)
                )
            else:
                yield from ([move] for move in moves)

    def _prepare(self) -> None:
        """Stages each image while its process still runs, which shortens the pause."""
        for pid, helper in self._helpers.items():
            freezing = {Move(pid, Step.LOCK), Move(pid, Step.CHECKPOINT)} <= set(self._plan.moves)
            if freezing and helper.stages_first:
                stage(self._members[pid], helper, self._reporter, self._snapshot)

    def _take(self, moves: list[Move], gpu_pairs: tuple[tuple[str, str], ...], force: bool) -> None:
        """The moves are all the same step, and are taken at the same time."""
        step = moves[0].step
        pairs = gpu_pairs if step is Step.RESTORE else ()
        members = [self._members[move.pid] for move in moves]
        if step.moves_bytes:
            members = self._recheck(moves, dict(pairs), force)
        for member in members:
            helper = self._helpers.get(member.pid)
            if helper and step.moves_bytes:
                helper.share_cpus(among=len(members))
            self._books.before(member, step, guarded=bool(helper and helper.guarded))
            self._touched.add(member.pid)
        all_at_once([partial(self._perform, member, step, pairs) for member in members])

    def _perform(self, member: Process, step: Step, pairs: tuple[tuple[str, str], ...]) -> None:
        helper = self._helpers.get(member.pid) if step.moves_bytes else None
        target, timeout = self._target(member.pid), self._request.lock_timeout
        with (
            self._reported(member, Task(step), dict(pairs)),
            helper.watching(step) if helper else nullcontext(),
        ):
            if helper and step is Step.RESTORE:
                helper.verify_file()
            watch = helper.check_not_stalled if helper else None
            self._driver.perform(target, step, timeout, pairs, watch)

    def _recheck(self, moves: list[Move], pairs: dict[str, str], force: bool) -> list[Process]:
        """Room is looked at again just before it is needed. Returns the members as they are now."""
        pids, restoring = tuple(move.pid for move in moves), moves[0].step is Step.RESTORE
        for pid in pids if restoring else ():
            self._await_turn(pid, pairs)
        snapshot = self._snapshot = self._monitor.snapshot(Selection(pids))
        refuse_on(gaps.hiding_members(Request(self._request.goal, pids), snapshot), moves)
        members = [still_ready(self._members[move.pid], move.step, snapshot) for move in moves]
        if restoring:
            members = [self._with_footprint(member) for member in members]
        if force:
            if restoring and self._request.boost:
                refuse_on(despite_force(members, self._helpers, snapshot, pairs), moves)
        elif restoring:
            refuse_on(room.on_gpus(members, [], snapshot, pairs), moves)
        else:
            refuse_on(room.in_host_memory(members, snapshot, self._placements), moves)
        return members

    def _await_turn(self, pid: int, pairs: dict[str, str]) -> None:
        """Only a rollback has to wait here.

        A freeze cannot take the GPU's lock in advance, since the restore that holds it may be
        waiting for the very room that the freeze will make.
        """
        member = self._with_footprint(self._members[pid])
        gpus = turns.gpus_filled_by([member], self._snapshot, pairs)
        while True:
            found = self._turn.take(self._locks, gpus, self._snapshot, urgent=True)
            for check in found:
                if check.verdict is Verdict.REFUSE and check.name != turns.TURN:
                    raise StepFailed(f"No restore for {pid}: {check.message}. Thaw it later")
                if check not in self._said:
                    self._said.add(check)
                    self._emit(Notice("Waiting: " * (check.name == turns.TURN) + check.message))
            if not any(check.verdict is Verdict.REFUSE for check in found):
                return
            time.sleep(_RETRY_INTERVAL)
            self._snapshot = self._monitor.snapshot(Selection((pid,)))

    def _with_footprint(self, member: Process) -> Process:
        """As this transition recorded it, which holds even if the ledger could not be written."""
        footprint = self._books.footprint(member.pid)
        return replace(member, image=replace(member.image, footprint=footprint))

    def _reported(
        self, member: Process, task: Task, pairs: dict[str, str]
    ) -> AbstractContextManager[None]:
        boost = self._helpers.get(member.pid)
        return self._reporter.step(member, task, self._snapshot, boost, pairs)

    def _undo(self) -> None:
        journeys = {}
        for standing in (self._standing(self._members[pid]) for pid in sorted(self._touched)):
            known = standing.state in LADDER and standing.state is not standing.before
            if known and standing.state and standing.before:
                journeys[standing.pid] = (standing.state, standing.before)
        if journeys:
            self._emit(Notice(f"Putting {', '.join(map(str, journeys))} back as before"))
        stuck = set()
        for move in route(journeys):
            try:
                if move.pid not in stuck:
                    self._take([move], gpu_pairs=(), force=False)
            except Exception as failure:
                stuck.add(move.pid)
                self._emit(Notice(_words_for(failure)))
        # One that cannot be frozen again is better off running than locked.
        for pid in sorted(stuck):
            standing = self._standing(self._members[pid])
            if standing.state is State.LOCKED and standing.before is not State.LOCKED:
                try:
                    self._take([Move(pid, Step.UNLOCK)], gpu_pairs=(), force=False)
                except Exception as failure:
                    self._emit(Notice(_words_for(failure)))

    def _release_spares(self) -> None:
        """Those that were staged for this transition, and not those that were there before."""
        for pid, helper in self._helpers.items():
            if not self._members[pid].helper.spare_bytes:
                release(pid, helper, self._emit)
            with suppress(DriverError, OSError):  # the next transition tries again
                helper.drop_file()

    def _standing(self, member: Process) -> Standing:
        """A member whose state is unknown cannot be put back, so one failure is not the end."""
        for _ in range(_ASK_ATTEMPTS):
            try:
                state = self._driver.state(self._target(member.pid), _ASK_DEADLINE)
            except (DriverError, OSError) as error:
                problem = str(error)
                if isinstance(error, ProcessGone | NoAnswer):
                    break
                time.sleep(_RETRY_INTERVAL)
            else:
                return self._with_image(Standing(member.pid, member.state, state))
        return Standing(member.pid, member.state, None, problem)

    def _with_image(self, standing: Standing) -> Standing:
        helper = self._helpers.get(standing.pid)
        if not helper or standing.state is not State.CHECKPOINTED:
            return standing
        store = helper.page.read_store()
        if not (store.image_ram_bytes or store.image_disk_bytes):
            return standing  # an older helper does not say
        return replace(
            standing, image_ram_bytes=store.image_ram_bytes, image_disk_bytes=store.image_disk_bytes
        )

    def _target(self, pid: int) -> Target:
        target = self._members[pid].target
        assert target, "the plan admits no member without a service thread"
        return target


def _words_for(failure: Exception) -> str:
    if isinstance(failure, CkpttuiError):
        return str(failure)
    if isinstance(failure, OSError):
        log.write("A system call failed during a transition", failure)
        return f"A system call of ckpttui's failed: {failure.strerror or repr(failure)}"
    return log.unexpected(failure)
