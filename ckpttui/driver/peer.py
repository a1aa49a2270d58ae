"""Opens a process's service pipes, and refuses any other kind of file.

Any process can give a thread a service thread's name. Reopening the fds that the name spells
would then let it borrow our privileges to write into whatever it has open.
"""

import fcntl
import os
import re
import select
import stat
import sys
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ckpttui.errors import DriverError, NoAnswer, NoPermission, ProcessGone
from ckpttui.host import procfs
from ckpttui.model import Target

LIVENESS_INTERVAL = 0.05
_REPLACED = "its service thread has gone, as when a process starts another program with exec"
_NO_MAIN_THREAD = "its main thread has ended, so /proc no longer shows its pipes"
_POLL_INTERVAL = 0.002
_UNCLAIMED_AFTER = 0.02  # A live client has read its answer after this many seconds.


def request_and_answer_fds(thread_name: str) -> tuple[int, int]:
    return divmod(int(thread_name.removeprefix("cuda"), 16), 1 << 22)


class Peer:
    def __init__(self, target: Target, cleanup: ExitStack) -> None:
        self.target = target
        self.watch: Callable[[], None] = lambda: None  # may raise, to give up a wait
        self.process = process = target.id
        self._cleanup = cleanup
        # The directory stays bound to this very process, whatever becomes of its pid.
        self._directory = self._keep(os.open(f"/proc/{process.pid}", os.O_PATH | os.O_DIRECTORY))
        if not procfs.is_alive(process):
            raise ProcessGone

    def verify_pipe(self, number: int) -> int:
        """Returns an `O_PATH` handle on the fd, which must be a pipe with both ends there."""
        refusal = DriverError(
            f"its fd {number} is not a pipe of its own, so this is no service thread that "
            "ckpttui knows. Nothing was written there"
        )
        try:
            handle = self._keep(os.open(f"fd/{number}", os.O_PATH, dir_fd=self._directory))
        except FileNotFoundError:
            raise (refusal if procfs.is_alive(self.process) else ProcessGone()) from None
        found = os.fstat(handle)
        name = f"pipe:[{found.st_ino}]"
        anonymous = stat.S_ISFIFO(found.st_mode) and os.readlink(f"/proc/self/fd/{handle}") == name
        if not anonymous or not self._holds_both_ends(name, number):
            raise refusal
        return handle

    def open_pipe(self, number: int, access: int) -> int:
        handle = self.verify_pipe(number)
        return self._keep(os.open(f"/proc/self/fd/{handle}", access | os.O_NONBLOCK))

    def read(self, fd: int, count: int, until: float | None) -> bytes:
        """Reads exactly `count` bytes. `until` is a deadline on `time.monotonic`, or `None`."""
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        data = b""
        while len(data) < count:
            if poller.poll(LIVENESS_INTERVAL * 1000):
                with suppress(BlockingIOError):
                    piece = os.read(fd, count - len(data))
                    if not piece:
                        raise BrokenPipeError
                    data += piece
            else:
                self.check_still_there()
                self.watch()
            if len(data) < count and until is not None and time.monotonic() > until:
                raise NoAnswer("its service thread does not answer. Try again when it is idle")
        return data

    def check_still_there(self) -> None:
        """Raises `ProcessGone` after an exit or an exec.

        It reads /proc, because a forked child may keep the pipes open.
        """
        try:
            name = procfs.stat(self.process.pid, self.target.service.tid).name
        except (FileNotFoundError, ProcessLookupError):
            name = None
        except OSError:
            return  # A failed read of /proc is no reason to abandon a step.
        if procfs.is_known_to_have_exited(self.process):
            raise ProcessGone
        if name != self.target.service.name:
            raise ProcessGone(_REPLACED)

    def _holds_both_ends(self, name: str, number: int) -> bool:
        def access_modes(numbers: Iterator[int]) -> set[int | None]:
            return {self._access_mode(each, name) for each in numbers}

        both = {os.O_RDONLY, os.O_WRONLY}
        # The ends of a pipe are nearly always neighbours, and a server may hold 100,000 fds.
        if both <= access_modes(iter(range(number - 1, number + 2))):
            return True
        files = procfs.open_files(self.process.pid)
        return both <= access_modes(each for each, path in files.items() if path == name)

    def _access_mode(self, number: int, name: str) -> int | None:
        try:
            if os.readlink(f"fd/{number}", dir_fd=self._directory) != name:
                return None
            info = procfs.read(self.process.pid, f"fdinfo/{number}")
        except FileNotFoundError:
            return None
        fields = dict(re.findall(r"^(flags|ino):\s*(\d+)$", info, re.MULTILINE))
        # The fd may have been swapped between the two reads. Before Linux 5.14 there is no `ino`.
        if "ino" in fields and f"pipe:[{fields['ino']}]" != name:
            return None
        flags = int(fields["flags"], 8)
        return None if flags & os.O_PATH else flags & os.O_ACCMODE

    def _keep(self, fd: int) -> int:
        self._cleanup.callback(os.close, fd)
        return fd


@contextmanager
def reach(target: Target, watch: Callable[[], None] | None = None) -> Iterator[Peer]:
    with ExitStack() as cleanup, plain_errors(target):
        peer = Peer(target, cleanup)
        peer.watch = watch or peer.watch
        peer.check_still_there()
        # A question to a stopped thread would wait for ever, so none is sent.
        if procfs.service_thread(target.id.pid, target.service.tid).stopped:
            raise NoAnswer("it is stopped, so it cannot answer")
        yield peer


@contextmanager
def plain_errors(target: Target) -> Iterator[None]:
    """Turns a system error into a `DriverError` that says what it means for the target."""
    try:
        yield
    except (OSError, DriverError) as error:
        if procfs.is_known_to_have_exited(target.id):
            raise ProcessGone from None
        if _has_lost_its_main_thread(target.id.pid):
            raise DriverError(_NO_MAIN_THREAD) from None
        if isinstance(error, PermissionError):
            raise NoPermission from None
        if isinstance(error, DriverError):
            raise
        reason = error.strerror or "it closed the pipe"
        raise DriverError(f"its service thread cannot be reached: {reason}") from None


def _has_lost_its_main_thread(pid: int) -> bool:
    with suppress(OSError):
        return procfs.stat(pid).state == "Z"
    return False


def claim(answers: int, until: float) -> None:
    """Locks the answer pipe, which tells other clients that a question is outstanding."""
    while True:
        try:
            return fcntl.flock(answers, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > until:
                raise NoAnswer("its service thread has an earlier question to answer") from None
            time.sleep(_POLL_INTERVAL)


def clear_shared_pipe(target: Target, requests: int, answers: int, until: float) -> None:
    """Waits until every earlier message is answered, and drops the answers that nobody reads.

    Without private channels, a killed client's answer would be taken for the next one's.
    """
    while _unread(requests) or procfs.service_thread(target.id.pid, target.service.tid).busy:
        if time.monotonic() > until:
            raise NoAnswer("its service thread has an earlier question to answer")
        time.sleep(_POLL_INTERVAL)
    if _unread(answers):
        time.sleep(_UNCLAIMED_AFTER)
        with suppress(BlockingIOError):
            os.read(answers, _unread(answers))


def _unread(pipe: int) -> int:
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
