"""What a sharer remembers of one process. Times are seconds since boot."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from ckpttui.control.checks import hazards
from ckpttui.host import clock
from ckpttui.model import AWAY, Process, Share, Sharing, Snapshot, State, Stay, waits
from ckpttui.model.events import Verdict
from ckpttui.monitor.tracking import ENDING
from ckpttui.share.policy import Holder
from ckpttui.share.terms import Terms

_STAYS_KEPT = 40
_FIRST_PAUSE = 0.5
_STARTING_SECONDS = 5.0
_FAILURES_BEFORE_STAYING = 3
# A refusal costs nobody anything. A failed step may have paused or evicted a process.
LONGEST_PAUSE_AFTER_REFUSAL, LONGEST_PAUSE_AFTER_FAILURE = 10.0, 300.0


@dataclass
class Turn:
    """What holds for one stay on the GPU."""

    began: float
    after_thaw: bool = False  # otherwise it began with the sharer's first look
    asked_for: bool = False
    was_overdue: bool = False
    longest_pause: float = 0.0  # it is known to pause for this long in the middle of its work
    runs_long_kernels: bool = False


@dataclass
class Wait:
    """What holds from the moment that it is due until it runs."""

    since: float
    goes_first: bool = False
    overdue: bool = False
    pause_before: float = 0.0
    checked: bool = False  # nothing but room is known to stand in the way of its thaw
    ready_since: float | None = None
    told: set[str] = field(default_factory=set)
    is_announced: bool = False  # its owner has been told
    came_early: bool = False  # its unpark has been tried beside the parks that made its room
    needed_others: bool = False  # the room that it asked for was not simply there


@dataclass(eq=False)
class Member:
    process: Process
    sharing: Sharing
    turn: Turn
    terms: Terms
    first_seen: Process  # since then it may have overwritten its command line
    is_provisional: bool = False  # it is selected by GPU, and is on none yet
    is_deselected: bool = False  # by a change of the config. It stays a member until it runs
    # By this sharer. A snapshot may then pair its record from before a step with its state after.
    is_being_moved: bool = False
    refusal_logged_at: float = float("-inf")
    # What it is told that it could have, by GPU. This stands still while it moves.
    obtainable: dict[str, int] = field(default_factory=dict)
    wait: Wait | None = None
    polls_nvml: bool = False  # a freeze has been seen to block it, so it is parked instead
    must_freeze: bool = False  # it is parked, and its context is in a waiter's way
    freeze_tried_at: float = float("-inf")  # while it was parked
    copied_at: float = float("-inf")
    drop_tried_at: float = float("-inf")  # of its host copy
    evicted_at: float = 0.0
    went_first_at: float = float("-inf")
    owes_after_thaw: bool = False
    unguardable: str | None = None
    trouble: str | None = None
    failures: int = 0
    retry_at: float = 0.0

    def observe(self, process: Process, now: float) -> float | None:
        """Brings it up to date. If it has just been woken, returns how long its work waited."""
        self.process = process
        if process.ledger.in_transition or process.state not in (State.RUNNING, *AWAY):
            return None
        self.polls_nvml |= process.held_by_driver and process.state is State.CHECKPOINTED
        self.must_freeze &= process.parked
        running, sharing, waited = process.state is State.RUNNING, self.sharing, None
        stays, wait = sharing.stays, self.wait
        if running and sharing.asleep:
            waited = now - wait.since if wait else 0.0
            total = sharing.waited_seconds + waited
            sharing = replace(sharing, wakes=sharing.wakes + 1, waited_seconds=total)
        if running != bool(stays and stays[-1].ended is None):
            if running:
                self._begin_turn(now, after_thaw=bool(stays) or waited is not None)
                stays = (*stays[1 - _STAYS_KEPT :], Stay(round(now, 2)))
            else:
                stays = (*stays[:-1], Stay(stays[-1].began, round(now, 2)))
            self.failures, self.trouble, self.retry_at = 0, None, 0.0
        asleep = not running and process.ledger.wake is not None
        self.owes_after_thaw |= asleep
        if (asleep, stays) != (sharing.asleep, sharing.stays):
            self.sharing = replace(sharing, asleep=asleep, stays=stays)
        return waited

    def begin_wait(self, since: float) -> Wait:
        wait = self.wait = Wait(since)
        if since < self.evicted_at:
            # It had work again before its freeze was over, so its quiet was only a pause.
            process = self.process
            pause = (process.helper.seconds_since_work or 0) - (process.waiting_seconds or 0)
            wait.pause_before = max(0.0, pause)
        return wait

    def end_wait_for_room(self, now: float) -> float | None:
        """If others had to make way, this begins a new turn, and returns how long it waited."""
        if not (self.wait and self.wait.needed_others):
            self.wait = None
            return None
        waited, self.wait.pause_before = now - self.wait.since, self.turn.longest_pause
        self._begin_turn(now, after_thaw=True)
        return waited

    @property
    def guises(self) -> list[Process]:
        """The process for selectors: under each command line, and on the GPU that it asks for."""
        process, first, request = self.process, self.first_seen, self.process.room_request
        if request and not process.gpu_uuids:
            process = replace(process, shares=(Share(process.pid, request.gpu_uuid, 0),))
        if process.command == first.command:
            return [process]
        return [process, replace(process, command=first.command, retitled=first.retitled)]

    @property
    def exemption(self) -> str | None:
        return "it is no longer selected" if self.is_deselected else self.terms.exemption

    @property
    def is_parked_sleeper(self) -> bool:
        """The sharer may then park more of it, or freeze it. That would undo any other rule."""
        process, rule = self.process, self.process.ledger.wake
        if self.exemption or process.is_stopped:
            return False
        return bool(
            process.parked and rule and rule.on_work and not (rule.seconds or rule.borrower)
        )

    def can_leave(self, snapshot: Snapshot) -> bool:
        """Whether its memory can be counted on, for another process that needs it."""
        process, now = self.process, snapshot.uptime or 0.0
        if self.exemption or self.unguardable or process.state is State.FAILED:
            return False
        if process.parked and not (self.is_parked_sleeper or process.ledger.in_transition):
            return False
        if self.failures >= _FAILURES_BEFORE_STAYING and now < self.retry_at:
            return False
        checks = hazards.restorable(process, snapshot) if process.usage.may_have_peers else ()
        return not any(check.verdict is Verdict.REFUSE for check in checks)

    def back_off(self, trouble: str | None, now: float, longest: float) -> None:
        """Something that keeps failing is tried ever more rarely."""
        self.retry_at = now + min(longest, _FIRST_PAUSE * 2 ** min(self.failures, 16))
        self.failures, self.trouble = self.failures + 1, trouble
        if self.wait:
            self.wait.checked, self.wait.ready_since = False, None

    @property
    def obstacle(self) -> str | None:
        """Why the sharer leaves it alone, for as long as that lasts."""
        process = self.process
        is_busy = process.ledger.in_transition or (process.service and process.service.busy)
        if is_busy or self.is_being_moved:
            return self.sharing.left_alone
        if process.alarm and not (process.state is State.LOCKED and process.ledger.wake):
            return f"it is {process.alarm}"
        if process.state in AWAY and not (process.ledger.recorded_wake or self.wait):
            return f"it was {'parked' if process.parked else 'frozen'} by hand"
        if process.problem == ENDING:
            return ENDING
        if process.state is None:
            return f"its state is unknown: {process.problem}"
        if process.state is State.RUNNING and self.exemption:
            return self.exemption
        if process.state is State.RUNNING and self.unguardable:
            return f"it cannot be guarded: {self.unguardable}"
        # NVML lists a process only a moment after it has made its context.
        starting = process.room_request or clock.uptime() < self.turn.began + _STARTING_SECONDS
        if process.state is State.RUNNING and process.gpu_bytes is None and not starting:
            return "NVML does not say how much GPU memory it holds"
        return self.trouble

    def as_holder(self, snapshot: Snapshot, now: float) -> Holder:
        process, turn, terms = self.process, self.turn, self.terms
        held_for, idle = now - turn.began, process.activity.gpu_idle_seconds or 0.0
        idle = min(idle, held_for) if turn.after_thaw else idle
        since_work = 0.0 if turn.runs_long_kernels else process.helper.seconds_since_work or 0.0
        memory = {
            gpu.uuid: waits.share_of(gpu, share.bytes or 0)
            for share in process.shares or ()
            if (gpu := snapshot.gpu(share.gpu_uuid)) and not gpu.unified
        }
        return Holder(
            process.id,
            memory,
            least_turn=terms.turn,
            least_quiet=max(terms.quiet, 2 * turn.longest_pause),
            idle_limit=terms.idle,
            priority=terms.priority,
            turn=held_for,
            quiet=max(min(held_for, since_work), idle),
            idle=idle,
            asked_for=turn.asked_for,
            was_overdue=turn.was_overdue,
        )

    def _begin_turn(self, now: float, after_thaw: bool) -> None:
        wait, self.wait = self.wait or Wait(now), None
        self.turn = Turn(now, after_thaw, wait.goes_first, wait.overdue, wait.pause_before)
        if wait.goes_first:
            self.went_first_at = now
