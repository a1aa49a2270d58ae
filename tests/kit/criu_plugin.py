"""Does to a process, and to `cuda-checkpoint`, what CRIU's CUDA plugin does."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

from ckpttui.host import procfs

_CONT, _DETACH, _SEIZE, _INTERRUPT = 7, 17, 0x4206, 0x4207
_WAIT_FOR_THREADS = 0x40000000  # __WALL
_ANSWER_BYTES, _HELP_BYTES = 127, 2047

_libc = ctypes.CDLL(None, use_errno=True)


def _ptrace(request, tid):
    assert _libc.ptrace(request, tid, None, None) == 0, os.strerror(ctypes.get_errno())


def _interrupt(tid):
    _ptrace(_INTERRUPT, tid)
    os.waitpid(tid, _WAIT_FOR_THREADS)


@contextmanager
def seized(pid):
    """Every thread is traced and stopped."""
    tids = list(procfs.thread_names(pid))
    for tid in tids:
        _ptrace(_SEIZE, tid)
        _interrupt(tid)
    try:
        yield
    finally:
        for tid in tids:
            _ptrace(_DETACH, tid)


@contextmanager
def woken(tid):
    _ptrace(_CONT, tid)
    try:
        yield
    finally:
        _interrupt(tid)


def start(*arguments):
    """From PATH, with both outputs in one pipe, and no standard input."""
    return subprocess.Popen(
        ["cuda-checkpoint", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: os.close(0),
    )


def call(*arguments, kept=_ANSWER_BYTES):
    """Reads until every holder of the pipe has closed it, and keeps the start."""
    with start(*arguments) as tool:
        output = tool.stdout.read()
    return tool.returncode, output[:kept].decode()


def is_enabled():
    code, usage = call("-h", kept=_HELP_BYTES)
    return code == 0 and "--action" in usage


def restore_tid(pid):
    code, answer = call("--get-restore-tid", "--pid", pid)
    return None if code else int(answer)


def act(step, pid, *more):
    assert call("--action", step, "--pid", pid, *more) == (0, "")


def pause(pid):
    """Before the process is seized. Returns the state that it was in."""
    code, state = call("--get-state", "--pid", restore_tid(pid))
    assert code == 0, state
    if state == "running\n":
        act("lock", pid, "--timeout", 10_000)
    return state.strip()


def checkpoint(pid):
    with woken(restore_tid(pid)):
        act("checkpoint", pid)


def resume(pid):
    with woken(restore_tid(pid)):
        act("restore", pid)
        act("unlock", pid)
