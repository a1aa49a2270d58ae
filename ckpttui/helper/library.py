"""The compiled library, and the settings that it gets."""

import math
import os
from contextlib import suppress
from pathlib import Path

from ckpttui.errors import HelperUnavailable
from ckpttui.helper.status import Option
from ckpttui.host import cgroups
from ckpttui.model import driver_branch

PATH = Path(__file__).with_name("libckpttui-helper.so")
# For the benchmark, which measures some of the speed-ups alone.
SPEEDUPS_VARIABLE = "CKPTTUI_SPEEDUPS"
_KNOWN_IN_DEPTH = {580}
_HUGE_ZERO_PAGE = Path("/sys/kernel/mm/transparent_hugepage/use_zero_page")


def require() -> Path:
    if not PATH.exists():
        raise HelperUnavailable(
            "it was not compiled when ckpttui was installed. Install gcc, then reinstall ckpttui"
        )
    return PATH


def is_known_in_depth(driver_version: str | None) -> bool:
    """Its ioctls' layout is known, and that it reaches the image through memcpy alone."""
    return driver_branch(driver_version) in _KNOWN_IN_DEPTH


def boost_options(driver_version: str | None) -> Option:
    patience = Option.WAIT_FOR_ROOM if is_known_in_depth(driver_version) else Option.NONE
    chosen = os.environ.get(SPEEDUPS_VARIABLE, "")
    speedups = Option.ALL_SPEEDUPS & int(chosen) if chosen.isdecimal() else Option.ALL_SPEEDUPS
    with suppress(OSError):
        speedups |= Option.HUGE_ZERO_PAGE * (_HUGE_ZERO_PAGE.read_text().strip() == "1")
    return speedups | patience


def cpu_limit(pid: int) -> int:
    """0 for none. The library minds the affinity itself."""
    quota = cgroups.cpu_quota(pid)
    return 0 if quota is None else max(1, math.floor(quota))


def preload_environment(options: Option) -> dict[str, str]:
    """This environment, changed so that a program and its children start with the helper."""
    path = str(require())
    if ":" in path or " " in path:
        raise HelperUnavailable(
            f"LD_PRELOAD cannot name {path!r}. Install ckpttui at a path with no space or colon"
        )
    theirs = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
    # Theirs stay first, as a sanitizer's runtime must.
    preloads = [each for each in theirs if not Path(each).name.startswith("libckpttui-")] + [path]
    return dict(os.environ) | {
        "LD_PRELOAD": ":".join(preloads),
        "CKPTTUI_BOOST_OPTIONS": str(int(options)),
        "CKPTTUI_BOOST_CPUS": str(cpu_limit(os.getpid())),
    }
