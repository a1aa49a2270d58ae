"""Keeps the members' helpers told of what they may have, and answers their requests."""

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ckpttui.arbiter.events import Answer, Observed
from ckpttui.arbiter.states import Arbiter
from ckpttui.errors import HelperUnavailable
from ckpttui.helper import claim
from ckpttui.helper.claim import Claim, GpuOffer, Offer
from ckpttui.model import Process, ProcessId, State
from ckpttui.room import account
from ckpttui.support.range_locks import lock_range

# A process that has ended, or has spoilt its page, must not stop the sharer.
_UNREACHABLE = (OSError, HelperUnavailable)


def presence_file(directory: Path) -> Path:
    """The helper spells this name too."""
    return directory / f"ckpttui-sharer-{os.geteuid()}.lock"


class Offers:
    def __init__(self, directory: Path, log_once: Callable[[str], None]) -> None:
        self._path, self._log_once = presence_file(directory), log_once
        self._presence_fd: int | None = None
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

    def publish(self, arbiter: Arbiter, seen: Observed, spill_directory: str | None) -> None:
        """Each member is told to leave alone the room that is promised to the others."""
        for identity in self._claims.keys() - arbiter.members.keys():
            self._claims.pop(identity).close()
        known = list(filter(account.is_known, seen.snapshot.gpus))
        promised, config = account.total(*arbiter.promised.values()), seen.config
        spill = spill_directory if seen.snapshot.disk_room_bytes else None
        for identity, member in arbiter.members.items():
            if not (demand := member.process.helper.demand):
                continue
            frozen, held = member.process.state is State.CHECKPOINTED, self._claims.get(identity)
            if held and frozen and not demand.figures_asked and identity not in arbiter.promised:
                continue
            if held and not demand.is_claimed and not frozen:  # it has executed another program
                self._claims.pop(identity).close()
            own, terms = arbiter.promised.get(identity, {}), member.terms
            gpus = [
                GpuOffer(
                    gpu.uuid,
                    account.margin(gpu) + promised.get(gpu.uuid, 0) - own.get(gpu.uuid, 0),
                    member.obtainable.get(gpu.uuid, 0),
                )
                for gpu in known
            ]
            may_park = config.park and not terms.exemption
            offer = Offer(
                config.room_wait, terms.max_memory, gpus, config.room_on_demand, may_park, spill
            )
            with suppress(*_UNREACHABLE):
                held = self._offer(identity, offer)
                if demand.figures_asked_at is not None and demand.figures_asked_at < seen.began_at:
                    held.confirm_figures(demand.figures_asked)

    def answer(self, answer: Answer) -> None:
        held, request = self._claims.get(answer.process.id), answer.process.room_request
        if answer.notice:
            self.send_notice(answer.process, answer.notice)
        if held and request:
            with suppress(*_UNREACHABLE):
                held.answer(request.serial, answer.granted, answer.allowance)

    def fail_held_calls(self, process: Process) -> None:
        with suppress(*_UNREACHABLE):
            claim.fail_held_calls(process.id)

    def decline(self, process: Process) -> None:
        with suppress(*_UNREACHABLE):
            claim.decline(process.id)

    def send_notice(self, process: Process, line: str) -> None:
        if process.helper.demand:
            with suppress(*_UNREACHABLE):
                claim.send_notice(process.id, line)

    def close(self, release: bool) -> None:
        """With `release`, calls get the driver's answer at once, and not the next sharer's."""
        self._withdraw()
        while self._claims:
            self._claims.popitem()[1].close(release)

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
