"""Runs the operator's commands for one process."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence

from ckpttui.arbiter import reports
from ckpttui.model import Process

DEADLINE = 60.0
_MOST_OUTPUT_BYTES = 4096


def run_hook(
    command: Sequence[str], process: Process, reason: str, log_line: Callable[[str], None]
) -> str | None:
    """Returns what went wrong. Text from the process reaches it only through the environment.

    Its output goes to `log_line`, so that a terminal which takes none cannot hold it up.
    """
    request = process.room_request
    details = {
        "PID": process.pid,
        "USER": process.user,
        "COMMAND": process.command,
        "TITLE": process.title,
        "CONTAINER": process.container_name or process.container,
        "JOB": process.job,
        "GPUS": ",".join(reports.gpus_of(process)),
        "GPU_BYTES": process.image_bytes,
        "WANTED_BYTES": request and request.bytes,
        "REASON": reason,
    }
    environment = os.environ | {f"CKPTTUI_{k}": str(v or "") for k, v in details.items()}
    try:
        with tempfile.TemporaryFile() as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            hook = subprocess.Popen(command, env=environment, start_new_session=True, **streams)  # type: ignore[call-overload]
            problem = _await_end(hook, command[0])
            printed = os.pread(output.fileno(), _MOST_OUTPUT_BYTES, 0)
    except OSError as error:
        return f"{command[0]} cannot be run: {error.strerror}"
    for line in printed.decode(errors="replace").splitlines():
        log_line(f"{command[0]}: {line}")
    return problem


def _await_end(hook: "subprocess.Popen[bytes]", name: str) -> str | None:
    try:
        code = hook.wait(DEADLINE)
    except subprocess.TimeoutExpired:
        os.killpg(hook.pid, signal.SIGKILL)
        hook.wait()
        return f"{name} was killed after {DEADLINE:.0f} s"
    return f"{name} exited with {code}" if code else None
