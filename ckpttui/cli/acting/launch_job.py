"""`cuda-checkpoint --launch-job`: starts a program whose processes may share GPU memory.

The job is a file in a format that NVIDIA has not published, so only their tool can make one.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from ckpttui.cli import common
from ckpttui.cli.replace_process import replace_process
from ckpttui.errors import CkpttuiError
from ckpttui.model import driver_branch
from ckpttui.monitor.wiring import open_host

_FIRST_DRIVER_WITH_JOBS = 610


def launch_job(command: Sequence[str]) -> NoReturn:
    if not command:
        raise CkpttuiError("--launch-job needs a command, as in --launch-job python train.py")
    branch, tool = driver_branch(open_host().nvml.driver_version()), _find_nvidias_tool()
    if tool and (branch is None or branch >= _FIRST_DRIVER_WITH_JOBS):
        replace_process([str(tool), "--launch-job", *command])
    if branch is not None and branch >= _FIRST_DRIVER_WITH_JOBS:
        raise CkpttuiError(
            "Only NVIDIA's cuda-checkpoint can make a job. Put it on PATH, after this one"
        )
    common.print_err(
        f"ckpttui: running outside a job, as jobs need driver {_FIRST_DRIVER_WITH_JOBS}. "
        "Processes that share GPU memory cannot be frozen"
    )
    replace_process(command)


def _find_nvidias_tool() -> Path | None:
    """It is a compiled program, whereas ckpttui and any wrapper around it are scripts."""
    for directory in filter(os.path.isabs, os.get_exec_path()):
        path = Path(directory, "cuda-checkpoint")
        with suppress(OSError), path.open("rb") as file:
            if file.read(4) == b"\x7fELF" and os.access(path, os.X_OK):
                return path
    return None
