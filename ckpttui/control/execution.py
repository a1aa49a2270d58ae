"""Takes a plan's steps and, if one fails, brings the group back to where it was."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from itertools import groupby

from msgspec.structs import replace

from ckpttui.control import parking, turns
from ckpttui.control.attaching import attach_members
from ckpttui.control.bookkeeping import Bookkeeper
from ckpttui.control.checks import host_memory, placement, room, unreadable
from ckpttui.control.checks.guarding import wants_helper
from ckpttui.control.checks.parking import bytes_to_park
from ckpttui.control.descriptors import reserved_for_rollback
from ckpttui.control.helper_session import HelperSession, give_files
from ckpttui.control.host_claims import HostClaim
from ckpttui.control.parallel import MOST_AT_ONCE, all_at_once
from ckpttui.control.plan import route
from ckpttui.control.rechecks import Obstructed, despite_force, refuse_on, still_ready
from ckpttui.control.reporting import Reporter
from ckpttui.control.staging import release, stage
from ckpttui.driver import Driver
from ckpttui.driver.interface import NOT_READY, OUT_OF_MEMORY
from ckpttui.errors import (
    CkpttuiError,
    DriverError,
    NoAnswer,
    ProcessGone,
    StepFailed,
)
from ckpttui.helper.status import Option
from ckpttui.model import AWAY, LADDER, Process, Selection, Snapshot, State, Step, Target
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
from ckpttui.model.messages import PipeMessage
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.records.locks import Locks
from ckpttui.room.budget import IN_FLIGHT
from ckpttui.support import log

_ASK_DEADLINE = 5.0
_ASK_ATTEMPTS = 5
_RETRY_INTERVAL = 0.2
_NO_PLACEHOLDER = (
    "its helper could not map memory at the parked addresses, as happens when the GPU has just "
    "filled up. Try again"
)
_PARKED_SINCE = (State.PARKED, State.RUNNING)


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
        turn: turns.GpuLock,
    ) -> None:
        self._request, self._plan, self._snapshot = request, plan, snapshot
        self._monitor, self._emit, self._locks, self._turn = monitor, emit, locks, turn
        self._ledger = host.ledger
        self._driver = Driver(request.route, self._tell_of_message if request.trace else None)
        self._members = {member.pid: member for member in plan.members}
        self._bookkeeper = Bookkeeper(host.ledger, request, emit)
        self._reporter = Reporter(host, emit, self._bookkeeper.found_image)
        self._helpers: dict[int, HelperSession] = {}
        self._placements = placement.place(request, plan.members, plan.moves, snapshot)
        self._touched: set[int] = set()
        self._reported_checks = set(plan.checks)
        # This is set if a restore did not begin because the room had gone, or could not be read.
        self.obstacle: Check | None = None
        self.park_failed = False  # and a freeze may do in its place

    def run(self, once_recorded: Callable[[], None]) -> Finished:
        """`once_recorded` is called when every monitor shows the transition, before any step."""
        moving, error = self._pids_to_record(), None
        with ExitStack() as cleanup:
            for pid in moving:
                self._bookkeeper.open(
                    self._members[pid], self._destination(pid), self._snapshot.gpus
                )
            once_recorded()
            try:
                with reserved_for_rollback():
                    self._run_stages(cleanup)
            except Exception as failure:  # even after a bug of ours, nobody stays locked
                self.obstacle = failure.check if isinstance(failure, Obstructed) else None
                error = _error_message(failure)
                self._undo()
                self._release_spares()
            standings = tuple(self._at_the_end(each, bool(error)) for each in self._plan.members)
        for standing in (each for each in standings if each.pid in moving):
            self._bookkeeper.close(self._members[standing.pid], standing.state)
        return self._finished(standings, error)

    def _run_stages(self, cleanup: ExitStack) -> None:
        """A freeze, a park, a thaw or a swap, from top to bottom. A stage that fails raises."""
        self._attach_helpers(cleanup)
        give_files(self._helpers, self._placements)
        self._give_copy_files()
        self._stage_images()
        for moves in self._in_batches():  # lock, checkpoint or park, restore or unpark, unlock
            self._take(moves, self._plan.gpu_pairs, self._request.force)
        self._spill()

    def _destination(self, pid: int) -> State | None:
        steps = [move.step for move in self._plan.moves if move.pid == pid]
        return steps[-1].after if steps and not self._request.copies_ahead else None

    def _pids_to_record(self) -> set[int]:
        """Attaching and spilling count too: they make the service thread work, as a step does."""
        return {move.pid for move in self._plan.moves} | {
            pid
            for pid, member in self._members.items()
            if pid in self._placements
            or (wants_helper(member, self._request, ()) and member.helper.guarded is False)
        }

    def _finished(self, standings: tuple[Standing, ...], error: str | None) -> Finished:
        frozen = {move.pid for move in self._plan.moves if move.step.after in AWAY}
        for lost in (each for each in standings if each.pid in frozen and not each.state):
            error = error or f"{lost.pid} was frozen, but then {lost.problem}"
        if error is None:
            return Finished(Outcome.DONE, standings)
        outcome = Outcome.FAILED if self._touched else Outcome.REFUSED
        return Finished(outcome, standings, error)

    def _attach_helpers(self, cleanup: ExitStack) -> None:
        self._helpers = attach_members(
            self._request, self._plan, self._driver, self._snapshot, cleanup, self._emit
        )

    def _spill(self) -> None:
        """Moves the images of members that were frozen already, and reports what a disk did."""
        for pid, where in self._placements.items():
            member, helper = self._members[pid], self._helpers[pid]
            if member.state is State.CHECKPOINTED:
                self._touched.add(pid)
                with self._reported(member, Task.SPILL, {}):
                    helper.spill()
                    if helper.disk_problem:
                        raise DriverError(_disk_failure(pid, helper, where.directory))
            elif helper.has_unconfirmed_bytes:
                raise StepFailed(_disk_failure(pid, helper, where.directory))
            elif helper.disk_problem:
                self._emit(Notice(f"warning: {_disk_failure(pid, helper, where.directory)}"))

    def _in_batches(self) -> Iterator[list[Move]]:
        """Groups the moves that run at the same time, which only boosted copies do.

        Unboosted members' bytes could not be told apart on the link. Forced restores could each
        take part of the room and then wait for the rest. An unpark runs beside the parks that make
        its room.
        """
        for step, group in groupby(self._plan.moves, _batch_of):
            moves = list(group)
            helpers = [self._helpers.get(move.pid) for move in moves]
            boosted = all(each and Option.PARALLEL_COPY in each.options for each in helpers)
            if step is Step.PARK or (step.moves_bytes and boosted and not self._request.force):
                yield from (
                    moves[at : at + MOST_AT_ONCE] for at in range(0, len(moves), MOST_AT_ONCE)
                )
            else:
                yield from ([move] for move in moves)

    def _give_copy_files(self) -> None:
        """Another park may take the host memory at any moment, so each gets a file."""
        for pid, helper in self._helpers.items():
            if Move(pid, Step.PARK) in self._plan.moves and not self._request.copies_ahead:
                helper.give_copy_file(self._request.spill)
            elif (member := self._members[pid]).parked and pid in self._placements:
                # The image needs host memory on its way to its own file.
                keep = max(0, member.host_copy_bytes - IN_FLIGHT)
                helper.shrink_copy(keep, self._placements[pid].directory)

    def _stage_images(self) -> None:
        """Stages each image while its process still runs, which shortens the pause."""
        for pid, helper in self._helpers.items():
            freezing = {Move(pid, Step.LOCK), Move(pid, Step.CHECKPOINT)} <= set(self._plan.moves)
            is_parked = self._members[pid].parked or Move(pid, Step.PARK) in self._plan.moves
            if freezing and helper.stages_first and not is_parked:
                stage(self._members[pid], helper, self._reporter, self._snapshot)

    def _take(self, moves: list[Move], gpu_pairs: tuple[tuple[str, str], ...], force: bool) -> None:
        """The moves are all the same step, and are taken at the same time."""
        step = moves[0].step
        if _batch_of(moves[0]) is Step.PARK:
            return self._park_and_unpark(moves, force)
        pairs = gpu_pairs if step is Step.RESTORE else ()
        members = [self._members[move.pid] for move in moves]
        if step.moves_bytes:
            members = self._recheck(moves, dict(pairs), force)
        for member in members:
            helper = self._helpers.get(member.pid)
            if helper and step.moves_bytes:
                helper.share_cpus(among=len(members))
            self._bookkeeper.before(
                member, step, guarded=self._check_guard(member.pid, step, force)
            )
            self._touched.add(member.pid)
        all_at_once([partial(self._perform, member, step, pairs) for member in members])
        return None

    def _park_and_unpark(self, moves: list[Move], force: bool) -> None:
        """These need no second check: where room is lacking, the helper stops harmlessly."""
        request, parks = self._request, sum(move.step is Step.PARK for move in moves)

        def perform(member: Process, step: Step) -> None:
            helper, task = self._helpers[member.pid], Task(step)
            size = bytes_to_park(request, member) if step is Step.PARK else helper.parked_bytes
            reported = self._reporter.step(member, task, self._snapshot, helper, {}, size)
            claim = HostClaim(
                member, helper.page, self._snapshot, self._ledger, self._bookkeeper, request.spill
            )
            with reported, helper.watching(step):
                if step is Step.UNPARK:
                    room_is_coming = request.room_is_coming or parks > 0
                    return parking.unpark(request, member, helper, claim, room_is_coming, force)
                try:
                    return parking.park(request, member, helper, claim)
                except parking.ParkFailed:
                    self.park_failed |= not member.parked and request.destination(member) in AWAY
                    raise

        for move in moves:
            if move.pid not in self._helpers:
                raise StepFailed(f"The helper in {move.pid} cannot be reached. Try again")
            if move.step is Step.UNPARK:
                self._await_turn(move.pid, {})
            self._bookkeeper.before(self._members[move.pid], move.step, guarded=True)
            self._touched.add(move.pid)
        all_at_once([partial(perform, self._members[move.pid], move.step) for move in moves])

    def _check_guard(self, pid: int, step: Step, force: bool) -> bool:
        """Returns whether the member is guarded. A checkpoint needs the gate to be seen closed."""
        helper = self._helpers.get(pid)
        if not helper or step is not Step.CHECKPOINT:
            return bool(helper and helper.guarded)
        closed = helper.gate_is_closed
        if helper.guard_confirmed and not closed:
            unguarded = f"{pid} is not guarded: its gate did not close at the lock"
            if not force:
                raise StepFailed(f"{unguarded}. Add --no-guard to freeze it all the same")
            self._emit(Notice(f"warning: {unguarded}"))
        return closed

    def _perform(self, member: Process, step: Step, pairs: tuple[tuple[str, str], ...]) -> None:
        helper = self._helpers.get(member.pid) if step.moves_bytes else None
        target, timeout = self._target(member.pid), self._request.lock_timeout
        with (
            self._reported(member, Task(step), dict(pairs)),
            helper.watching(step) if helper else self._before_park(member.pid, step),
        ):
            if helper and step is Step.RESTORE:
                helper.verify_file()
            watch = helper.check_not_stalled if helper else None
            try:
                self._driver.perform(target, step, timeout, pairs, watch)
            except DriverError as error:
                if helper and step is Step.CHECKPOINT and helper.exceeds_file_size_limit:
                    raise DriverError("its image exceeds its file size limit") from error
                if step is Step.CHECKPOINT and error.code == NOT_READY and member.parked_bytes:
                    raise DriverError(_NO_PLACEHOLDER, OUT_OF_MEMORY) from error
                raise

    def _tell_of_message(self, message: PipeMessage) -> None:
        self._emit(Notice(f"{message.pid} {message}", message=message))

    def _before_park(self, pid: int, step: Step) -> AbstractContextManager[None]:
        parks, helper = Move(pid, Step.PARK) in self._plan.moves, self._helpers.get(pid)
        return (
            helper.locking_for_park() if helper and parks and step is Step.LOCK else nullcontext()
        )

    def _recheck(self, moves: list[Move], pairs: dict[str, str], force: bool) -> list[Process]:
        """Checks the room again just before it is needed. Returns the members as they are now."""
        pids, restoring = tuple(move.pid for move in moves), moves[0].step is Step.RESTORE
        for pid in pids if restoring else ():
            self._await_turn(pid, pairs)
        snapshot = self._snapshot = self._monitor.snapshot(Selection(pids))
        refuse_on(unreadable.hiding_members(Request(self._request.goal, pids), snapshot), moves)
        members = [still_ready(self._members[move.pid], move.step, snapshot) for move in moves]
        if restoring:
            members = [self._with_footprint(member) for member in members]
        if force:
            if restoring and (self._request.boost or self._request.guard):
                refuse_on(despite_force(members, self._helpers, snapshot, pairs), moves)
        elif restoring:
            refuse_on(room.on_gpus(members, [], snapshot, pairs), moves)
        else:
            refuse_on(host_memory.in_host_memory(members, snapshot, self._placements), moves)
        return members

    def _await_turn(self, pid: int, pairs: dict[str, str]) -> None:
        """Only a rollback has to wait here.

        A freeze cannot take the GPU's lock in advance, since the restore that holds it may be
        waiting for the very room that the freeze will make.
        """
        member = self._with_footprint(self._members[pid])
        gpus = room.gpus_filled_by([member], self._snapshot, pairs)
        while True:
            found = self._turn.take(self._locks, gpus, self._snapshot, urgent=True)
            for check in found:
                if check.verdict is Verdict.REFUSE and check.name != turns.TURN:
                    raise StepFailed(f"No restore for {pid}: {check.message}. Thaw it later")
                if check not in self._reported_checks:
                    self._reported_checks.add(check)
                    prefix = "Waiting: " if check.name == turns.TURN else ""
                    self._emit(Notice(prefix + check.message))
            if not any(check.verdict is Verdict.REFUSE for check in found):
                return
            time.sleep(_RETRY_INTERVAL)
            self._snapshot = self._monitor.snapshot(Selection((pid,)))

    def _with_footprint(self, member: Process) -> Process:
        """Adds the footprint from this transition's own record, in case the ledger lacks it."""
        footprint = self._bookkeeper.footprint(member.pid)
        return replace(member, image=replace(member.image, footprint=footprint))

    def _reported(
        self, member: Process, task: Task, pairs: dict[str, str]
    ) -> AbstractContextManager[None]:
        boost = self._helpers.get(member.pid)
        return self._reporter.step(member, task, self._snapshot, boost, pairs)

    def _undo(self) -> None:
        changes = {}
        for standing in (self._standing(self._members[pid]) for pid in sorted(self._touched)):
            known = (
                standing.state in (*LADDER, State.PARKED) and standing.state is not standing.before
            )
            if known and standing.state and standing.before:
                changes[standing.pid] = (standing.state, standing.before)
        if changes:
            self._emit(Notice(f"Putting {', '.join(map(str, changes))} back as before"))
        stuck = set()
        for move in route(changes):
            if move.pid not in stuck and not self._try(move):
                stuck.add(move.pid)
        for pid in sorted(changes):
            standing = self._standing(self._members[pid])
            # One that cannot be frozen again is better off running than locked.
            if standing.state is State.LOCKED and standing.before is not State.LOCKED:
                self._try(Move(pid, Step.UNLOCK))
            elif pid not in stuck and (standing.state, standing.before) == _PARKED_SINCE:
                self._try(Move(pid, Step.UNPARK))  # it was locked again after a park

    def _try(self, move: Move) -> bool:
        try:
            self._take([move], gpu_pairs=(), force=False)
        except Exception as failure:
            self._emit(Notice(_error_message(failure)))
            return False
        return True

    def _release_spares(self) -> None:
        """Releases the images that this transition staged. Any that were prepared before stay."""
        for pid, helper in self._helpers.items():
            if not self._members[pid].helper.spare_bytes:
                release(pid, helper, self._emit)
            with suppress(DriverError, OSError):  # the next transition tries again
                helper.drop_file()

    def _at_the_end(self, member: Process, has_failed: bool) -> Standing:
        """The helper parks and unparks only what the driver calls running, so that is not asked."""
        moves = [move for move in self._plan.moves if move.pid == member.pid]
        if moves and _batch_of(moves[-1]) is Step.PARK and not has_failed:
            return self._with_image(Standing(member.pid, member.state, State.RUNNING))
        return self._standing(member)

    def _standing(self, member: Process) -> Standing:
        """Asks for the member's state. It tries several times, since a rollback needs that."""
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
        if standing.state is State.RUNNING and (
            helper.parked_bytes if helper else standing.before is State.PARKED
        ):
            status = helper.page.read() if helper else None
            return replace(
                standing,
                state=State.PARKED,
                image_ram_bytes=status.park.copy_bytes if status else None,
                image_disk_bytes=(status.copy.disk_bytes or None) if status else None,
            )
        if not helper or standing.state is not State.CHECKPOINTED:
            return standing
        status = helper.page.read()
        store = status.store
        if not (store.image_ram_bytes or store.image_disk_bytes):
            return standing  # the helper came after the checkpoint
        return replace(
            standing,
            image_ram_bytes=store.image_ram_bytes + status.park.copy_bytes,
            image_disk_bytes=store.image_disk_bytes + status.copy.disk_bytes,
        )

    def _target(self, pid: int) -> Target:
        target = self._members[pid].target
        assert target, "the plan admits no member without a service thread"
        return target


def _batch_of(move: Move) -> Step:
    return Step.PARK if move.step is Step.UNPARK else move.step


def _disk_failure(pid: int, helper: HelperSession, directory: str) -> str:
    at_risk = helper.has_unconfirmed_bytes
    fate = "is only on that failing disk" if at_risk else "stays in host memory"
    return f"{helper.disk_problem} in {directory}, so part of the image of {pid} {fate}"


def _error_message(failure: Exception) -> str:
    if isinstance(failure, CkpttuiError):
        return str(failure)
    if isinstance(failure, OSError):
        log.write("A system call failed during a transition", failure)
        return f"A system call of ckpttui's failed: {failure.strerror or repr(failure)}"
    return log.unexpected(failure)
