"""Finds the compiled library, and chooses the settings that it gets."""

import math
import os
from contextlib import suppress
from pathlib import Path

from ckpttui.errors import HelperUnavailable
from ckpttui.helper.status import Option
from ckpttui.host import cgroups
from ckpttui.support import files

PATH = Path(__file__).with_name("libckpttui-helper.so")
MFD_CLOEXEC = 1  # for a memfd that holds the library; conda's Python leaves it out of `os`
# For the benchmark, which measures some of the speed-ups alone.
SPEEDUPS_VARIABLE = "CKPTTUI_SPEEDUPS"
_INJECTION_VARIABLE, _CHAINED_VARIABLE = "CUDA_INJECTION64_PATH", "CKPTTUI_CHAINED_INJECTION"
# These are branches of libcuda, which in a container can differ from the kernel driver's.
_KNOWN_ALLOCATION_CALL = range(570, 621)
_USES_ONLY_MEMCPY = {580}
_HUGE_ZERO_PAGE = Path("/sys/kernel/mm/transparent_hugepage/use_zero_page")


def require() -> Path:
    if not PATH.exists():
        raise HelperUnavailable(
            "it was not compiled when ckpttui was installed. Install gcc, then reinstall ckpttui"
        )
    return PATH


def can_wait_for_room(libcuda_branch: int | None) -> bool:
    """Whether its restore is known to allocate with a call that the helper can repeat."""
    return libcuda_branch in _KNOWN_ALLOCATION_CALL


def can_use_disk(libcuda_branch: int | None) -> bool:
    """Whether it is known to reach the image through memcpy alone."""
    return libcuda_branch in _USES_ONLY_MEMCPY


def boost_options() -> Option:
    chosen = os.environ.get(SPEEDUPS_VARIABLE, "")
    speedups = Option.ALL_SPEEDUPS & int(chosen) if chosen.isdecimal() else Option.ALL_SPEEDUPS
    with suppress(OSError):
        if _HUGE_ZERO_PAGE.read_text().strip() == "1":
            speedups |= Option.HUGE_ZERO_PAGE
    return speedups


def cpu_limit(pid: int) -> int:
    """The cgroup's quota in CPUs, or 0 if it has none. The library reads the affinity itself."""
    quota = cgroups.cpu_quota(pid)
    return 0 if quota is None else max(1, math.floor(quota))


def helper_variables(
    options: Option, ledger_directory: Path | None = None, copy: Path | None = None
) -> dict[str, str]:
    """With these, a program and its children start with the helper, or with that copy of it.

    With the directory, each also waits at its start for a running sharer to notice it.
    """
    variables = {
        _INJECTION_VARIABLE: str(copy or require()),
        "CKPTTUI_BOOST_OPTIONS": str(int(options | Option.WAIT_FOR_ROOM)),
    }
    if ledger_directory:
        variables["CKPTTUI_SHARER_DIR"] = str(ledger_directory.absolute())
    # libcuda loads only one library, so the helper loads the one that was named before.
    earlier = os.environ.get(_INJECTION_VARIABLE)
    if earlier and Path(earlier).name != PATH.name and not copy:
        variables[_CHAINED_VARIABLE] = earlier
    return variables


def container_variables(options: Option, directory: Path) -> dict[str, str]:
    """For a container that has the helper in that directory, and none of the sharer's files.

    Its processes cannot tell whether a sharer runs, so each waits a while for one at its start.
    """
    return {
        _INJECTION_VARIABLE: str(directory / PATH.name),
        "CKPTTUI_BOOST_OPTIONS": str(int(options | Option.WAIT_FOR_ROOM)),
        "CKPTTUI_AWAIT_SHARER": "1",
    }


def copy_to(directory: Path) -> bool:
    """Puts a copy there that outlasts this installation. Returns whether anything changed.

    An older copy is replaced and not overwritten, since running processes have it mapped.
    """
    return files.publish(directory / PATH.name, require().read_bytes())


def preload_environment(options: Option, ledger_directory: Path | None = None) -> dict[str, str]:
    """This environment with those variables, for a program that stays in our own cgroup."""
    own_limit = {"CKPTTUI_BOOST_CPUS": str(cpu_limit(os.getpid()))}
    return dict(os.environ) | helper_variables(options, ledger_directory) | own_limit
