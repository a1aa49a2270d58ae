"""Runs Slurm's own commands, and reads what they print."""

import functools
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ckpttui.errors import CkpttuiError
from ckpttui.slurm.jobs import ANY_GPU, Job, JobState, Queue

# Slurm gives its hooks no PATH.
_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
_TIMEOUT = 60.0
# A user's defaults in these would filter or reshape what the commands print.
_OPTION_VARIABLES = ("SQUEUE_", "SINFO_", "SCONTROL_", "SCANCEL_")
_RUNNING = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED")
_STATES = dict.fromkeys(_RUNNING, JobState.RUNNING) | {"SUSPENDED": JobState.SUSPENDED}
# None of these is a user's own text. Only the last may hold any character.
_FIELDS = (
    *("JobID", "JobArrayID", "UserName", "Partition", "State", "NodeList", "BatchFlag", "Requeue"),
    *("tres-per-node", "tres-per-job", "tres-per-task", "Reason"),
)
# slurmd takes 2 s over a suspend, and serves the requests that pile up meanwhile in any order.
_SECONDS_BEFORE_NEXT_SUSPEND = 3


class CommandFailed(CkpttuiError):
    """Slurm refused, or did not answer. A later try may succeed."""


class Partition(NamedTuple):
    name: str
    tier: int
    over_subscribe: str
    preempt_mode: str
    gres: str


def find(program: str) -> str | None:
    return shutil.which(program, path=os.environ.get("PATH") or _USUAL_PATH)


def run(program: str, *arguments: str, timeout: float = _TIMEOUT) -> str:
    if not (path := find(program)):
        raise CkpttuiError(f"Slurm's {program} is not on PATH. Set PATH in the hook's script")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_OPTION_VARIABLES)}
    try:
        done = subprocess.run(
            [path, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise CommandFailed(f"{program} gave no answer in {timeout:.0f} s") from None
    if done.returncode:
        words = (done.stderr or done.stdout).decode(errors="replace").strip().rpartition("\n")[2]
        raise CommandFailed(f"{program} failed: {words or f'exit code {done.returncode}'}")
    return done.stdout.decode(errors="replace")


def read_settings(timeout: float = _TIMEOUT) -> dict[str, str]:
    """The values of a setting that is given several times, as Prolog may be, are joined by ","."""
    settings: dict[str, str] = {}
    text = run("scontrol", "show", "config", timeout=timeout)
    for name, value in re.findall(r"^(\w+)(?:\[[0-9]+\])? *= (.*)$", text, re.MULTILINE):
        if value != "(null)":
            settings[name] = f"{settings[name]},{value}" if name in settings else value
    return settings


def read_partitions(node: str | None = None) -> list[Partition]:
    only = [f"--nodes={node}"] if node else []
    text = run("sinfo", "--all", "--noheader", "--Node", "--format=%R|%p|%h|%M|%G", *only)
    rows = (_split(line, 5, "sinfo") for line in dict.fromkeys(text.splitlines()))
    return [Partition(name, int(tier), *rest) for name, tier, *rest in rows]


def read_queue(node: str, other_nodes: bool = False) -> Queue:
    """`other_nodes` adds the jobs that outrank one of this node's on any other node of it."""
    tiers = {each.name: each.tier for each in read_partitions(node)}
    lowest = min(tiers.values(), default=0)
    jobs = {job.id: _with_details(job) for job in _list_jobs(node, tiers)}
    if other_nodes and (spanning := [job for job in jobs.values() if job.spans_nodes]):
        nodes = ",".join(job.node_list for job in spanning)
        for job in _list_jobs(nodes, {each.name: each.tier for each in read_partitions()}):
            if job.id not in jobs and any(job.tier > each.tier for each in spanning):
                jobs[job.id] = _with_details(job)
    return Queue(node, lowest, tuple(jobs.values()))


def _list_jobs(nodes: str, tiers: dict[str, int]) -> Iterator[Job]:
    """Only jobs that asked for shards can meet on a GPU."""
    layout = ",".join(f"{name}:|" for name in _FIELDS)
    text = run("squeue", "--all", "--noheader", f"--nodelist={nodes}", f"--Format={layout}")
    for line in text.splitlines():
        values = _split(line.removesuffix("|"), len(_FIELDS), "squeue")
        row = dict(zip(_FIELDS, values, strict=True))
        if not any("shard" in value for name, value in row.items() if name.startswith("tres")):
            continue
        yield Job(
            id=row["JobID"],
            name=row["JobArrayID"],
            user=row["UserName"],
            # A node can be taken out of a partition while that partition's job runs on it.
            tier=tiers.get(row["Partition"], min(tiers.values(), default=0)),
            state=_STATES.get(row["State"], JobState.ENDING),
            node_list=row["NodeList"],
            in_prolog=row["Reason"] == "Prolog",
            batch=row["BatchFlag"] != "0",
            may_requeue=row["Requeue"] != "0",
        )


def _with_details(job: Job) -> Job:
    if not job.is_active:
        return job
    text = run("scontrol", "--details", "show", "job", job.name)
    if text.count("\n   UserId=") > 1:  # the job's name, which comes first, imitates later lines
        name = run("squeue", "--all", "--noheader", f"--jobs={job.name}", "--format=%j")
        text = text.partition(f" JobName={name}")[2]
    gpus = dict.fromkeys(_node_names(job.node_list), ANY_GPU)
    lines = re.search(r"^   JOB_GRES=.*\n((?:     Nodes=.*\n)+)", text, re.MULTILINE)
    for nodes, gres in re.findall(r"Nodes=(\S+) .* GRES=(\S*)", lines[1] if lines else ""):
        gpus |= dict.fromkeys(_node_names(nodes), gpus_in(gres))
    changed = re.search(r"^   SuspendTime=([0-9]+)?", text, re.MULTILINE)
    return replace(
        job,
        gpus=gpus,
        has_comment="\n   Comment=" in text,
        changed_at=int(changed[1]) if changed and changed[1] else None,
    )


def gpus_in(gres: str) -> frozenset[int]:
    """Slurm 22.05 writes `shard:2(IDX:1)` for what 24.11 writes as `shard:2(0/3,2/3)`."""
    found: set[int] = set()
    for places in re.findall(r"(?:^|,)shard[^(,]*\(([^)]*)\)", gres):
        if re.fullmatch(r"IDX:[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*", places):
            for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", places):
                found.update(range(int(first), int(last or first) + 1))
        elif re.fullmatch(r"[0-9]+/[0-9]+(,[0-9]+/[0-9]+)*", places):
            found.update(n for n, each in enumerate(places.split(",")) if each[0] != "0")
        else:
            return ANY_GPU
    return frozenset(found) or ANY_GPU


@functools.cache
def _node_names(node_list: str) -> tuple[str, ...]:
    if "[" not in node_list:
        return tuple(node_list.split(","))
    return tuple(run("scontrol", "show", "hostnames", node_list).split())


def _split(line: str, count: int, program: str) -> list[str]:
    if len(values := line.split("|", count - 1)) < count:
        raise CommandFailed(f"{program} printed a line that cannot be read: {line!r}")
    return [value.strip() for value in values]


def suspend(job: Job) -> None:
    if job.changed_at:
        # The limit is for a controller whose clock is ahead of ours.
        left = job.changed_at + _SECONDS_BEFORE_NEXT_SUSPEND - time.time()
        time.sleep(min(max(left, 0), _SECONDS_BEFORE_NEXT_SUSPEND))
    run("scontrol", "suspend", job.name)


def resume(job: Job) -> None:
    run("scontrol", "resume", job.name)


def take_off_node(job: Job, reason: str) -> str:
    """Requeues a job that has not started, or cancels it if it is interactive. Returns which."""
    update = functools.partial(run, "scontrol", "update", f"JobId={job.name}")
    if not job.has_comment:
        update(f"Comment=ckpttui: {reason}")
    if not job.batch:
        run("scontrol", "notify", job.name, f"ckpttui: {reason}")
        run("scancel", job.name)
        return "cancelled"
    # --no-requeue keeps a script from running twice, and this one has not run yet.
    if not job.may_requeue:
        update("Requeue=1")
    try:
        run("scontrol", "requeue", job.name)
    finally:
        if not job.may_requeue:
            update("Requeue=0")
    return "requeued"
