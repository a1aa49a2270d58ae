"""Lets the tests signal only the processes that they started.

Many tests take a pid from a record, a status page or a parent's id. If a fault makes that 1, 0 or
somebody else's, the test must fail before the signal is sent.

A process counts as started here if it descends from this one, or if it or an ancestor carries this
run's mark in its environment. The mark is what identifies a worker that has outlived its parent.
"""

import os
import sys
import uuid

from ckpttui.control import signals

_MARK_VARIABLE = "CKPTTUI_TEST_RUN"
_PF_EXITING = 0x4
_open = open  # the real one, even after a fault injector has wrapped it
_mark = None


class ForeignProcess(AssertionError):
    """A test was about to signal a process that it did not start."""


def mark_children():
    """Gives every process that is started from now on a new mark."""
    os.environ[_MARK_VARIABLE] = uuid.uuid4().hex


def check_all_signals():
    """From now on, checks each signal that this process and its forks send.

    Python's audit events cover `os`, `subprocess` and `psutil`. ckpttui's own way is by pidfd.
    """
    global _mark
    _mark = f"{_MARK_VARIABLE}={os.environ[_MARK_VARIABLE]}".encode()
    sys.addaudithook(_check_event)
    send = signals._pidfd_send_signal

    def checked_send(pidfd, number):
        own(int(os.readlink(f"/proc/self/fd/{pidfd}").split()[0].removeprefix("/proc/")))
        send(pidfd, number)

    signals._pidfd_send_signal = checked_send


def own(pid):
    """Returns the pid, or raises `ForeignProcess`. Call it on a pid for another program to signal.

    One that has gone or is exiting passes, since a signal does nothing to it.
    """
    if pid <= 1 or not (_was_started_here(pid) or _is_exiting(pid)):
        raise ForeignProcess(f"The tests did not start process {pid}, so they may not signal it")
    return pid


def own_group(group):
    """Like `own`, for every member of a process group. `killpg(1)` would signal the whole host."""
    if group <= 1:
        raise ForeignProcess(f"The tests did not start group {group}, so they may not signal it")
    for pid in (int(name) for name in os.listdir("/proc") if name.isdecimal()):
        if (fields := _stat(pid)) and int(fields[2]) == group:
            own(pid)
    return group


def _check_event(event, arguments):
    if event in ("os.kill", "os.killpg") and arguments[1] != 0:  # signal 0 only asks
        (own if event == "os.kill" else own_group)(arguments[0])


def _was_started_here(pid):
    while pid > 1:
        if pid == os.getpid() or _mark in _read(pid, "environ").split(b"\0"):
            return True
        pid = int(fields[1]) if (fields := _stat(pid)) else 0
    return False


def _is_exiting(pid):
    fields = _stat(pid)
    # The first thread of a process that lives on may have exited too.
    return not fields or (int(fields[6]) & _PF_EXITING and _all_threads_exit(pid))


def _all_threads_exit(pid):
    try:
        threads = [_stat(f"{pid}/task/{each}") for each in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError):
        return True
    return all(int(fields[6]) & _PF_EXITING for fields in threads if fields)


def _stat(pid):
    """The fields that follow its name: its state, its parent, its group and so on."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _read(pid, name):
    try:
        with _open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""
