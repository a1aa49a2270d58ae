"""Keeps the members' helpers told of what they may have, and answers their requests."""

import fcntl
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ckpttui.errors import HelperUnavailable
from ckpttui.helper import claim
from ckpttui.helper.claim import Claim, GpuOffer, Offer
from ckpttui.model import Gpu, Process, ProcessId, State
from ckpttui.settings.config import ShareConfig
from ckpttui.share.member import Member
from ckpttui.share.policy import Room
from ckpttui.share.room.capacity import Capacity, allowance, margin
from ckpttui.support.range_locks import lock_range

# A process that has ended, or has spoilt its page, must not stop the sharer.
_UNREACHABLE = (OSError, HelperUnavailable)


def presence_file(directory: Path) -> Path:
    """The helper spells this name too."""
    return directory / f"ckpttui-sharer-{os.geteuid()}.lock"


class Demands:
    def __init__(
        self, directory: Path, capacity: Capacity, log_once: Callable[[str], None]
    ) -> None:
        self._path, self._capacity, self._log_once = presence_file(directory), capacity, log_once
        self._presence_fd: int | None = None
        self._promised: set[ProcessId] = set()
        self._promised_earlier: set[ProcessId] = set()
        self._claims: dict[ProcessId, Claim] = {}

    def announce(self) -> None:
        """From now on, a process that starts with the helper waits until we have seen it."""
        with suppress(OSError):
            if self._presence_fd is not None and os.fstat(self._presence_fd).st_nlink:
                return
        self._withdraw()
        try:
            with suppress(FileNotFoundError):
                if (found := self._path.lstat()).st_uid != os.geteuid() or found.st_nlink != 1:
                    self._path.unlink()  # somebody else has taken the name
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
            self._presence_fd = os.open(self._path, flags, 0o600)
            if os.fstat(self._presence_fd).st_uid != os.geteuid():
                raise PermissionError(0, "It is another user's")
            lock_range(self._presence_fd, fcntl.F_WRLCK, os.getpid())
            os.fchmod(self._presence_fd, 0o644)
        except OSError as error:
            if isinstance(error, BlockingIOError):  # a reader's lock is in the way
                with suppress(OSError):
                    self._path.unlink()
            self._withdraw()
            self._log_once(f"New processes will not wait for us: {self._path}: {error.strerror}")

    def publish(
        self,
        members: Mapping[ProcessId, Member],
        gpus: Iterable[Gpu],
        promises: Mapping[ProcessId, Room],
        config: ShareConfig,
        polled_at: float,
    ) -> None:
        """`promises` is the room that is being made for each process, which others leave alone."""
        self._promised_earlier, self._promised = self._promised, set(promises)
        for identity in [x for x in self._claims if x not in members]:
            self._claims.pop(identity).close()
        known, promised = list(filter(self._capacity.knows, gpus)), Counter[str]()
        for room in promises.values():
            promised.update({gpu: max(0, count) for gpu, count in room.items()})
        for identity, member in members.items():
            if not (demand := member.process.helper.demand):
                continue
            frozen, held = member.process.state is State.CHECKPOINTED, self._claims.get(identity)
            if demand.figures_asked and not (
                member.obtainable and member.process.ledger.in_transition
            ):
                member.obtainable = {x.uuid: self._capacity.obtainable(member, x) for x in known}
            if held and frozen and not demand.figures_asked and identity not in promises:
                continue
            if held and not demand.is_claimed and not frozen:  # it has executed another program
                self._claims.pop(identity).close()
            own = promises.get(identity, {})
            offers = [
                GpuOffer(
                    gpu.uuid,
                    margin(gpu) + promised[gpu.uuid] - max(0, own.get(gpu.uuid, 0)),
                    member.obtainable.get(gpu.uuid, 0),
                )
                for gpu in known
            ]
            with suppress(*_UNREACHABLE):
                cap, may_park = member.terms.max_memory, config.park and not member.exemption
                offer = Offer(config.room_wait, cap, offers, config.room_on_demand, may_park)
                held = self._offer(identity, offer)
                if demand.figures_asked_at is not None and demand.figures_asked_at < polled_at:
                    held.confirm_figures(demand.figures_asked)

    def was_reserved_for(self, process: ProcessId) -> bool:
        """Whether the others knew of its room before the last snapshot, and so cannot have it."""
        return process in self._promised_earlier or not self._claims

    def answer(self, member: Member, granted: bool) -> None:
        held, request = self._claims.get(member.process.id), member.process.room_request
        if held and request:
            with suppress(*_UNREACHABLE):
                # A context's size is known only afterwards, so the next allocation asks again.
                held.answer(request.serial, granted, allowance(member) if request.bytes else 0)

    def decline(self, process: Process) -> None:
        with suppress(*_UNREACHABLE):
            claim.decline(process.id)

    def send_notice(self, process: Process, line: str) -> None:
        if process.helper.demand:
            with suppress(*_UNREACHABLE):
                claim.send_notice(process.id, line)

    def close(self) -> None:
        """Calls that wait for room get the driver's answer."""
        self._withdraw()
        while self._claims:
            self._claims.popitem()[1].close()

    def _offer(self, process: ProcessId, offer: Offer) -> Claim:
        if process in self._claims:
            self._claims[process].update(offer)
        else:
            self._claims[process] = Claim(process, offer)
        return self._claims[process]

    def _withdraw(self) -> None:
        if self._presence_fd is not None:
            os.close(self._presence_fd)
            self._presence_fd = None
