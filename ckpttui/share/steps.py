"""Has a worker run one request, and runs the operator's commands around it."""

import os
import signal
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from ckpttui.control import client
from ckpttui.errors import Refused
from ckpttui.model import Goal, Process, Step
from ckpttui.model.events import Finished, Notice, Outcome, Plan, Request, StepFinished

HOOK_DEADLINE = 60.0


class Setback(NamedTuple):
    words: str
    pids: frozenset[int] = frozenset()  # those that it is known to be about
    at_lock: bool = False
    queued: bool = False


def perform(request: Request) -> Setback | None:
    """A request with `wait` is left to its worker once it is queued."""
    try:
        worker = client.WorkerClient(request)
    except Refused as refusal:
        return Setback(str(refusal))
    if request.goal is Goal.FREEZE:
        client.keep_a_worker_ready()  # a thaw may come straight after
    words, pids, at_lock = [], set(), False
    for event in worker.events():
        if isinstance(event, Plan):
            words = [check.text for check in event.refusals]
            pids = {check.pid for check in event.refusals if check.pid}
        elif isinstance(event, StepFinished) and event.error:
            pids.add(event.pid)
            at_lock |= event.step == Step.LOCK.value
        elif isinstance(event, Notice) and event.queued and request.wait:
            return Setback(event.text, queued=True)
        elif isinstance(event, Finished) and event.outcome is not Outcome.DONE:
            return Setback(event.error or ". ".join(words), frozenset(pids), at_lock)
    return None


def run_hook(command: Sequence[str], process: Process, reason: str) -> str | None:
    """Returns what went wrong. Text from the process reaches it only through the environment."""
    if not command:
        return None
    details = {
        "PID": process.pid,
        "USER": process.user,
        "COMMAND": process.command,
        "CONTAINER": process.container_name or process.container,
        "JOB": process.job,
        "GPUS": ",".join(process.gpu_uuids),
        "GPU_BYTES": process.image_bytes,
        "REASON": reason,
    }
    environment = os.environ | {f"CKPTTUI_{k}": str(v or "") for k, v in details.items()}
    try:
        hook = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
        )
    except OSError as error:
        return f"{command[0]} cannot be run: {error.strerror}"
    try:
        code = hook.wait(HOOK_DEADLINE)
    except subprocess.TimeoutExpired:
        os.killpg(hook.pid, signal.SIGKILL)
        hook.wait()
        return f"{command[0]} was killed after {HOOK_DEADLINE:.0f} s"
    return f"{command[0]} exited with {code}" if code else None
