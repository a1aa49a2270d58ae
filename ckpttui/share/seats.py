"""What the sharer remembers of each process, and how that makes tenants for the policy."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from ckpttui.control.room import GPU_MARGIN
from ckpttui.model import Goal, Process, ProcessId, Selection, Sharing, Snapshot, State, Stay
from ckpttui.share.policy import Room, Tenant

# The ledger keeps a freeze's note, so this tells our freezes from an operator's, even after a kill.
NOTE_PREFIX = "share: "
_STAYS_KEPT = 40
_LONGEST_REST_AWAKE, _LONGEST_REST_ASLEEP = 300.0, 10.0


def is_asleep(process: Process) -> bool:
    return bool(process.freezer and (process.freezer.note or "").startswith(NOTE_PREFIX))


@dataclass
class Seat:
    """Times are seconds since boot."""

    process: Process
    sharing: Sharing
    turn_began: float
    woke: bool = False  # its turn began with a thaw, and not with our first look at it
    waiting_since: float | None = None
    asked_for: bool = False
    patience: float = 0.0
    moved_out_at: float = 0.0  # the end of the switch that made it leave
    runs_long_kernels: bool = False  # found out in this turn
    unguardable: str | None = None
    trouble: str | None = None
    failures: int = 0
    resting_until: float = 0.0

    def observe(self, process: Process, now: float) -> bool:
        """Brings the seat up to date. Returns whether the process has just been woken."""
        self.process = process
        if process.ledger.in_transition or process.state not in (State.RUNNING, State.CHECKPOINTED):
            return False
        running, stays = process.state is State.RUNNING, self.sharing.stays
        woken = running and self.sharing.asleep
        if running != bool(stays and stays[-1].ended is None):
            if running:
                self.turn_began, self.woke, self.runs_long_kernels = now, bool(stays), False
                stays = (*stays[1 - _STAYS_KEPT :], Stay(now))
            else:
                stays = (*stays[:-1], Stay(stays[-1].began, now))
                self.asked_for, self.patience = False, 0.0
            self.failures, self.trouble, self.resting_until = 0, None, 0.0
        # A sleeper whose record has been lost must still be woken.
        unrecorded = self.sharing.asleep and not running and not process.freezer
        sharing = replace(self.sharing, asleep=is_asleep(process) or unrecorded, stays=stays)
        if woken:
            waited = sharing.waited_seconds + now - (self.waiting_since or now)
            sharing = replace(sharing, wakes=sharing.wakes + 1, waited_seconds=waited)
            self.woke = True
        self.sharing = sharing
        self._note_wait(now)
        return woken

    def moved_out(self, now: float) -> None:
        self.moved_out_at, self.sharing = now, replace(self.sharing, asleep=True)

    def rest(self, trouble: str, now: float) -> None:
        """Each failed attempt may pause a process, so one that keeps failing must become rare."""
        longest = _LONGEST_REST_ASLEEP if self.sharing.asleep else _LONGEST_REST_AWAKE
        self.resting_until = now + min(longest, 0.5 * 2 ** min(self.failures, 16))
        self.failures, self.trouble = self.failures + 1, trouble

    @property
    def obstacle(self) -> str | None:
        """Why the sharer leaves it alone, for as long as that lasts."""
        process = self.process
        if process.ledger.in_transition:
            return self.sharing.left_alone
        if process.alarm:
            return f"it is {process.alarm}"
        if process.state is State.CHECKPOINTED and not self.sharing.asleep:
            return "it was frozen by hand"
        if process.state is None:
            return f"its state is unknown: {process.problem}"
        if process.state is State.RUNNING and self.unguardable:
            return f"it cannot be guarded: {self.unguardable}"
        if process.state is State.RUNNING and process.gpu_bytes is None:
            return "NVML does not say how much GPU memory it holds"
        return self.trouble

    def is_movable(self, now: float) -> bool:
        process = self.process
        if process.ledger.in_transition or process.alarm or now < self.resting_until:
            return False
        running = process.state is State.RUNNING and process.gpu_bytes and process.helper.guarded
        return bool(running) or (self.sharing.asleep and process.state is State.CHECKPOINTED)

    def _note_wait(self, now: float) -> None:
        process, pending = self.process, self.process.ledger.pending
        if not self.sharing.asleep:
            self.waiting_since = None
            return
        # A thaw with a schedule, as `freeze --for` leaves one, is not due yet.
        self.asked_for = bool(pending and pending.goal is Goal.THAW and not pending.schedule)
        if not (process.waiting or self.asked_for):
            self.waiting_since = None
        elif self.waiting_since is None:
            held_for = process.waiting_seconds or 0.0
            self.waiting_since = now - held_for
            if self.waiting_since < self.moved_out_at:
                # It was back before the switch was over, so its quiet was only a pause.
                self.patience = 2 * max(0.0, (process.helper.seconds_since_work or 0) - held_for)


def tenants_of(
    seats: Iterable[Seat], selection: Selection, snapshot: Snapshot, now: float
) -> list[Tenant]:
    """A tree is one tenant, and stays on the GPU while any of its members has to."""
    seats = list(seats)
    tops = {seat.process.pid for seat in seats} | set(selection.pids if selection.tree else ())
    trees = defaultdict(list)
    for seat in seats:
        line = (seat.process.pid, *seat.process.ancestors)
        trees[next(pid for pid in reversed(line) if pid in tops)].append(seat)
    tenants = []
    for tree in trees.values():
        asleep = [seat for seat in tree if seat.sharing.asleep]
        if movable := [seat for seat in asleep if seat.is_movable(now)]:
            tenants.append(_sleeping(movable, snapshot, now))
        awake = [seat for seat in tree if seat not in asleep and _may_hold_memory(seat.process)]
        if awake and all(seat.is_movable(now) for seat in awake):
            tenants.append(_awake(awake, now))
    return tenants


def free_room(snapshot: Snapshot) -> Room:
    return {gpu.uuid: gpu.free_bytes or 0 for gpu in snapshot.gpus}


def _may_hold_memory(process: Process) -> bool:
    return process.gpu_bytes != 0 or process.state is not State.RUNNING


def _ids(seats: list[Seat]) -> tuple[ProcessId, ...]:
    return tuple(seat.process.id for seat in seats)


def _sleeping(seats: list[Seat], snapshot: Snapshot, now: float) -> Tenant:
    needs: Counter[str] = Counter()
    for process in (seat.process for seat in seats):
        known = {share.gpu_uuid: share.bytes for share in process.image.footprint}
        for gpu in snapshot.gpus_of(process):
            # As much as the thaw's own check asks for.
            size = known.get(gpu.uuid) or process.image_bytes or 0
            needs[gpu.uuid] += size + GPU_MARGIN
    waits = [now - seat.waiting_since for seat in seats if seat.waiting_since is not None]
    asked_for = any(seat.asked_for for seat in seats)
    return Tenant(_ids(seats), needs, True, max(waits, default=None), asked_for)


def _awake(seats: list[Seat], now: float) -> Tenant:
    held: Counter[str] = Counter()
    quiets, idles = [], []
    for seat in seats:
        process, turn = seat.process, now - seat.turn_began
        held.update({share.gpu_uuid: share.bytes or 0 for share in process.shares or ()})
        idle = process.activity.gpu_idle_seconds or 0.0
        idles.append(min(idle, turn) if seat.woke else idle)
        since_work = process.helper.seconds_since_work
        unused = turn if since_work is None else min(turn, since_work)
        quiets.append(idles[-1] if seat.runs_long_kernels else max(unused, idles[-1]))
    return Tenant(
        _ids(seats),
        held,
        turn=min(now - seat.turn_began for seat in seats),
        quiet=min(quiets),
        idle=min(idles),
        # One that an operator asked for gets its whole turn, with work or without.
        patience=max(float("inf") if seat.asked_for else seat.patience for seat in seats),
    )
