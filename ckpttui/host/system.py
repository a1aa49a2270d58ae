"""The host's facts that belong to no process."""

import ctypes
import functools
import os
import pwd
import re
from contextlib import suppress
from pathlib import Path

from ckpttui.host import procfs

OWN_PROCESS_NAME = "ckpttui"
STAND_IN_THREAD_NAME = "ckpttui-standin"
THP_MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MEMINFO = Path("/proc/meminfo")
_PR_SET_NAME = 15


def memory() -> tuple[int | None, int | None]:
    """The host's total, and what is available."""
    try:
        found = procfs.Status(_MEMINFO.read_text())
    except OSError:
        return None, None
    return found.number("MemTotal"), found.number("MemAvailable")


def thp_mode() -> str | None:
    try:
        chosen = re.search(r"\[(\w+)\]", THP_MODE.read_text())
    except OSError:
        return None
    return chosen[1] if chosen else None


@functools.lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    try:
        return os.fsencode(pwd.getpwuid(uid).pw_name).decode(errors="replace")
    except KeyError:
        return str(uid)


def uid_of(user: str) -> int | None:
    """The reverse of `user_name`."""
    with suppress(KeyError, ValueError):
        return pwd.getpwnam(user).pw_uid
    return int(user) if re.fullmatch(r"[0-9]{1,10}", user) and int(user) < 2**32 - 1 else None


def operator_name() -> str:
    """The person at the keyboard, also behind sudo."""
    sudo_uid = os.environ.get("SUDO_UID", "")
    behind_sudo = os.geteuid() == 0 and sudo_uid.isdecimal()
    return user_name(int(sudo_uid) if behind_sudo else os.geteuid())


def name_this_thread(name: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
