"""Reads a process's cgroups, v1 and v2: memory limits, CPU quota, freezer and container."""

import errno
import functools
import glob
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from ckpttui.host import procfs
from ckpttui.model import Limit
from ckpttui.support.text import GIB, MIB

MOUNTS = Path("/proc/self/mountinfo")
_V2 = ""  # the unified hierarchy names no controller
_NO_LIMIT = 1 << 60  # v1 spells "unlimited" as a number near 2**63
_NO_SUCH_SETTING = (errno.ENOENT, errno.ENODEV, errno.EACCES, errno.EPERM, errno.EOPNOTSUPP)

# The way down to our cgroup namespace never changes, and finding it reads many files.
_own_ancestors: dict[tuple[str, int], tuple[str, ...]] = {}


def container_id(groups: str) -> str | None:
    """Docker, containerd, Podman and CRI-O all put its 64 hex digits in /proc/PID/cgroup."""
    ids: list[str] = re.findall(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])", groups)
    return ids[-1] if ids else None


def reserve_under(limit: int) -> int:
    """Returns the bytes to keep free under a limit, for the frozen process's CPU work."""
    return min(max(limit // 20, 64 * MIB), GIB)


def memory_limits(pid: int) -> Iterator[Limit]:
    """Yields the free memory under each limit at or above the process, less a reserve.

    The page cache counts as free, since the kernel can drop it.
    """
    for controller, limit_files, usage_file, prefix in (
        (_V2, ("memory.max", "memory.high"), "memory.current", ""),
        ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    ):
        for directory in _directories_upwards(pid, controller):
            for limit_file in limit_files:
                if (
                    limit := _number(path := f"{directory}/{limit_file}")
                ) is None or limit >= _NO_LIMIT:
                    continue
                if (usage := _number(f"{directory}/{usage_file}")) is None:
                    continue
                counts = _counts(f"{directory}/memory.stat")
                cache = sum(counts.get(f"{prefix}{lru}_file", 0) for lru in ("active", "inactive"))
                room = max(0, limit - usage + cache - reserve_under(limit))
                yield Limit(path, room, soft=limit_file == "memory.high")


def hides_limits(pid: int) -> bool:
    """Whether a cgroup at or above the process is out of sight, as from inside a container."""
    controller = "memory" if any(_memberships(pid, "memory")) else _V2
    if not any(_memberships(pid, controller)):
        return False
    directories = list(_directories_upwards(pid, controller))
    if not directories or not all(os.access(directory, os.X_OK) for directory in directories):
        return True
    # Only the real root has `release_agent` (v1), or lacks `cgroup.type` (v2).
    if controller == _V2:
        return os.path.exists(f"{directories[-1]}/cgroup.type")
    return not os.path.exists(f"{directories[-1]}/release_agent")


def cpu_quota(pid: int) -> float | None:
    """The tightest quota at or above the process, in cores."""
    quotas = []
    for directory in _directories_upwards(pid, _V2):
        quota, _, period = _text(f"{directory}/cpu.max").partition(" ")
        if quota.isdecimal() and period.isdecimal():
            quotas.append(int(quota) / int(period))
    for directory in _directories_upwards(pid, "cpu"):
        budget = _number(f"{directory}/cpu.cfs_quota_us")
        window = _number(f"{directory}/cpu.cfs_period_us")
        if budget and window:
            quotas.append(budget / window)
    return min(quotas, default=None)


def is_frozen(pid: int) -> bool:
    return any(
        _text(f"{path}/cgroup.freeze") == "1" for path in _directories_upwards(pid, _V2)
    ) or any(
        _text(f"{path}/freezer.state") in ("FROZEN", "FREEZING")
        for path in _directories_upwards(pid, "freezer")
    )


def _memberships(pid: int, controller: str) -> Iterator[str]:
    for line in procfs.read(pid, "cgroup").split("\n")[:-1]:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            yield path


def _directories_upwards(pid: int, controller: str) -> Iterator[str]:
    """Yields the process's own directory in a hierarchy, then each one above it.

    Every switch waits for these reads, and `Path` would take longer than they do.
    """
    for path in _memberships(pid, controller):
        # In a cgroup namespace, both the path and a mount's root may begin with "/..".
        for root, mount_point in _mounts(MOUNTS, int(time.monotonic())).get(controller, ()):
            below = _place_in_mount(pid, _names(path), _names(root), mount_point)
            if below is not None:
                yield from ("/".join([mount_point, *below[:x]]) for x in range(len(below), -1, -1))
                return


def _names(path: str) -> list[str]:
    return list(filter(None, path.split("/")))


def _place_in_mount(
    pid: int, path: list[str], root: list[str], mount_point: str
) -> list[str] | None:
    """A path climbs only as far as it must, so the names above that point have to be found.

    That is how a container sees its neighbours, if it has the host's cgroups mounted.
    """
    if path[: len(root)] == root:
        return None if ".." in path[len(root) :] else path[len(root) :]
    climbs, root_climbs = path.count(".."), root.count("..")
    if climbs >= root_climbs or len(root) > root_climbs:
        return None
    depth, rest = root_climbs - climbs, path[climbs:]
    if (mount_point, depth) not in _own_ancestors:
        pattern = "/".join([*"*" * depth, *map(glob.escape, rest), "cgroup.procs"])
        files = Path(mount_point).glob(pattern)
        if not (found := next((x for x in files if str(pid) in _text(x).split()), None)):
            return None
        _own_ancestors[mount_point, depth] = found.relative_to(mount_point).parts[:depth]
    return [*_own_ancestors[mount_point, depth], *rest]


@functools.lru_cache(maxsize=1)
def _mounts(table: Path, second: int) -> dict[str, list[tuple[str, str]]]:
    """Each one's root and mount point, by controller.

    `second` is part of the cache's key. A node of a cluster may have thousands of mounts.
    """
    found: dict[str, list[tuple[str, str]]] = {}
    for line in (each for each in _text(table).split("\n") if " - cgroup" in each):
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ") if " " in source else ("", "")
        for controller in {"cgroup": options.split(","), "cgroup2": [_V2]}.get(kind, ()):
            root, mount_point = mount.split(" ")[3:5]
            found.setdefault(controller, []).append((root, mount_point))
    return found


def _text(path: str | Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError as error:
        if error.errno in _NO_SUCH_SETTING:
            return ""
        raise


def _number(path: str) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() else None


def _counts(path: str) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"(\w+) (\d+)", _text(path))}
