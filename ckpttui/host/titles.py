"""What a process's owner calls it, from its cgroups, its environment and files on the host."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ckpttui.host import cgroups, pods, procfs
from ckpttui.host.served_models import served_model
from ckpttui.model import Launcher
from ckpttui.support.text import clip

DOCKER_CONTAINERS = Path("/var/lib/docker/containers")
PODMAN_CONTAINERS = Path("/var/lib/containers/storage/overlay-containers/containers.json")
_MAX_TITLE = 100
# These start other people's programs, so their names say nothing about one.
_LAUNCHERS = re.compile(
    r"(user|ssh|sshd|cron|crond|atd|getty|serial-getty|slurmd|containerd|docker|tmux|screen|"
    r"[\w.-]*terminal[\w.-]*)(@.*)?"
)
# From Slurm 26.05, a job's cgroup is named by its SLUID, which does not hold the job's number.
_SLUID_CGROUP = re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})(?=/|$)", re.MULTILINE)
_UNREADABLE = (FileNotFoundError, NotADirectoryError, PermissionError, ValueError)


class Names(NamedTuple):
    title: str | None
    container: str | None  # the start of its id
    container_name: str | None  # under Kubernetes, the pod's
    job: str | None
    pod: str | None  # NAMESPACE/NAME, as the kubelet has it


class _DockerContainer(msgspec.Struct, rename="pascal"):
    name: str


class _PodmanContainer(msgspec.Struct):
    id: str
    names: list[str] = []


def names_of(pid: int, launchers: tuple[Launcher, ...] = ()) -> Names:
    """The title is the most specific name: a notebook may run in a job, and that in a container."""
    groups, environment = procfs.read(pid, "cgroup"), _inherited_environment(pid)
    container = cgroups.container_id(groups)
    job = _slurm_job(pid, groups, environment)
    pod = pods.pod_of(groups)
    pod_name = pod.partition("/")[2] if pod else _pod_by_its_own_word(environment)
    container_name = pod_name or (
        container and (_docker_name(container) or _podman_name(container))
    )
    models = (served_model(each.command) for each in launchers)
    names = {
        "model": next(filter(None, models), None),
        "notebook": os.path.basename(environment.get("JPY_SESSION_NAME", "")),
        "job": job,
        "pod": pod_name,
        "container": container_name,
        "unit": None if container else _systemd_unit(groups),
    }
    titles = (clip(f"{kind} {name}", _MAX_TITLE) for kind, name in names.items() if name)
    # In a cluster, a pod's name is what says whose it is.
    title = clip(f"pod {pod}", _MAX_TITLE) if pod else next(titles, None)
    return Names(title, container and container[:12], container_name, job, pod)


def is_retitled(pid: int) -> bool:
    try:
        return procfs.environment(pid) is None
    except PermissionError:
        return False


def launchers_of(ancestors: tuple[int, ...]) -> tuple[Launcher, ...]:
    """The ancestors whose command lines may say what a process is.

    The walk ends at this ckpttui's own ancestors, whose command lines may hold the very pattern
    that is searched for, and at a program that starts unrelated ones.
    """
    ours, found = {1, os.getpid(), *procfs.ancestors(os.getpid())}, []
    for pid in itertools.takewhile(lambda each: each not in ours, ancestors):
        with suppress(PermissionError, *procfs.GONE):
            if _LAUNCHERS.fullmatch(procfs.stat(pid).name.partition(":")[0]):
                break
            found.append(Launcher(pid, procfs.command(pid)))
    return tuple(found)


def _inherited_environment(pid: int) -> dict[str, str]:
    """The process's own or, if it has overwritten that, that of its nearest ancestor with one."""
    with suppress(PermissionError, *procfs.GONE):
        for each in (pid, *procfs.ancestors(pid)):
            if (environment := procfs.environment(each)) is not None:
                return environment
    return {}


def _slurm_job(pid: int, groups: str, environment: dict[str, str]) -> str | None:
    """Its job's number or, if only that can be read, its job's SLUID.

    The environment comes last, since a job can clear it or change it.
    """
    if found := re.search(r"slurm.*/job_([0-9]+)\b", groups):
        return found[1]
    sluid = _sluid(groups)
    # A process that has outlived its parent need not descend from its job's slurmstepd.
    for each in itertools.chain(procfs.ancestors(pid), _step_daemons(sluid) if sluid else ()):
        with suppress(PermissionError, *procfs.GONE):
            step = re.match(r"slurmstepd: \[([0-9]{1,20})\.", procfs.command(each))
            if step and procfs.status(each).uid == 0:
                return step[1]
    job = environment.get("SLURM_JOB_ID", "")
    return job if re.fullmatch(r"[0-9]{1,20}", job) else sluid


def _sluid(groups: str) -> str | None:
    found = _SLUID_CGROUP.search(groups)
    return found[1] if found else None


def _step_daemons(sluid: str) -> Iterator[int]:
    """Each step's slurmstepd runs in a cgroup below its job's."""
    for pid in procfs.pids():
        with suppress(PermissionError, *procfs.GONE):
            if (
                procfs.stat(pid).name == "slurmstepd"
                and _sluid(procfs.read(pid, "cgroup")) == sluid
            ):
                yield pid


def _pod_by_its_own_word(environment: dict[str, str]) -> str | None:
    hostname = environment.get("HOSTNAME")
    # A pod on the host's network has the node's name in place of its own.
    if "KUBERNETES_SERVICE_HOST" in environment and hostname != os.uname().nodename:
        return hostname and clip(hostname, _MAX_TITLE)
    return None


def _docker_name(container: str) -> str | None:
    with suppress(*_UNREADABLE, msgspec.DecodeError):
        config = (DOCKER_CONTAINERS / container / "config.v2.json").read_bytes()
        return msgspec.json.decode(config, type=_DockerContainer).name.removeprefix("/")
    return None


def _podman_name(container: str) -> str | None:
    with suppress(*_UNREADABLE, msgspec.DecodeError):
        known = msgspec.json.decode(PODMAN_CONTAINERS.read_bytes(), type=list[_PodmanContainer])
        return next((name for each in known if each.id == container for name in each.names), None)
    return None


def _systemd_unit(groups: str) -> str | None:
    units: list[str] = re.findall(r"/([^/\n]+)\.service(?=/|$)", groups, re.MULTILINE)
    return units[-1] if units and not _LAUNCHERS.fullmatch(units[-1]) else None
