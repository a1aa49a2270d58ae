"""Looks for whatever would stop a transfer or slow it down. Changes nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct

from ckpttui.control.checks import directory, guarding, hazards, host_memory, parking, room
from ckpttui.control.plan import make_plan
from ckpttui.driver.dialects import DIALECTS
from ckpttui.errors import CkpttuiError, HelperUnavailable, Refused
from ckpttui.helper import library
from ckpttui.host import gpu_users, pci, procfs
from ckpttui.host.system import THP_MODE
from ckpttui.measure.series import PINNED_SHARE
from ckpttui.model import AWAY, Goal, Gpu, Process, Selection, Snapshot, driver_branch
from ckpttui.model.events import Check, Request, Verdict
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.store import Store
from ckpttui.room import spill
from ckpttui.saved import criu
from ckpttui.share import report
from ckpttui.slurm import commands, site
from ckpttui.support import log, text
from ckpttui.support.py310 import StrEnum

PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
NUMA_NODES = Path("/sys/devices/system/node")
_CAP_SYS_PTRACE = 1 << 19


class Level(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


class Finding(Struct, frozen=True):
    topic: str
    level: Level
    message: str
    fix: str | None = None


def examine(monitor: Monitor, pid: int | None) -> tuple[Snapshot, list[Finding]]:
    snapshot = monitor.snapshot(Selection((pid,) if pid else ()))
    process = snapshot.process(pid) if pid else None
    if pid and process is None:
        raise Refused(f"There is no CUDA process {pid}. See `ckpttui list`")
    findings = [*_driver(snapshot), *_permissions(), _huge_pages(snapshot)]
    for gpu in snapshot.gpus_of(process) if process else snapshot.gpus:
        findings += [_persistence(gpu), _link(gpu), _numa(gpu, process)]
    findings += _process(process, snapshot) if process else [_headroom(snapshot), _boost_library()]
    findings.append(_criu())
    findings.append(Finding("log", Level.OK, f"errors are kept in full in {log.path()}"))
    return snapshot, findings


def _driver(snapshot: Snapshot) -> Iterator[Finding]:
    level = Level.WARN if snapshot.gpus else Level.FAIL
    yield from (Finding("driver", level, warning) for warning in snapshot.warnings)
    if (branch := driver_branch(snapshot.driver_version)) is None:
        return
    if refusal := hazards.driver_refusal(snapshot):
        yield _from_check(refusal)
        return
    features = ["reached through its pipes" if branch in DIALECTS else "reached through its API"]
    features.append("device maps" if branch >= 580 else "no device maps")
    features.append("parking and its spill to disk, if a trial passes in the process")
    lacks = []
    if library.can_wait_for_room(branch):
        features.append("a boosted restore can wait for room")
    else:
        lacks.append("a restore can wait for room only in a process that has been parked before")
    if library.can_use_disk(branch):
        features.append("images can go to disk")
    else:
        lacks.append("a frozen process's image cannot go to disk")
    yield Finding("driver", Level.OK, f"{snapshot.driver_version}: {', '.join(features)}")
    remedy = "Keep host memory free, or park instead of freezing"
    yield from (Finding("driver", Level.WARN, f"with this driver, {x}", remedy) for x in lacks)
    if gpu_users.has_peer_memory():
        whole = "a peer-memory module is loaded, so allocations are parked whole, not in slices"
        yield Finding("driver", Level.OK, whole)


def _permissions() -> Iterator[Finding]:
    if os.geteuid() == 0:
        yield Finding("permissions", Level.OK, "root: every user's processes")
    else:
        yield Finding("permissions", Level.WARN, "only your own processes", "sudo ckpttui")
    scope = _number(PTRACE_SCOPE) or 0
    capable = int(procfs.status(os.getpid()).words("CapEff")[0], 16) & _CAP_SYS_PTRACE
    if scope == 0 or (scope < 3 and capable):
        yield Finding(
            "ptrace", Level.OK, f"scope {scope}: the helper can attach, images can be read"
        )
    else:
        fix = "sudo ckpttui" if scope < 3 and os.geteuid() else "ckpttui run -- YOUR COMMAND"
        yield Finding(
            "ptrace", Level.WARN, f"scope {scope}: no guard, no boost, no reading images", fix
        )


def _huge_pages(snapshot: Snapshot) -> Finding:
    if snapshot.thp in ("always", "madvise"):
        who = "stock and boosted images get them" if snapshot.thp == "always" else "boost uses them"
        return Finding("huge pages", Level.OK, f"THP {snapshot.thp}: {who}")
    slow = f"THP {snapshot.thp or 'is missing'}: images are staged in small pages, which is slower"
    fix = f"echo madvise | sudo tee {THP_MODE}" if snapshot.thp else None
    return Finding("huge pages", Level.WARN, slow, fix)


def _persistence(gpu: Gpu) -> Finding:
    if gpu.persistent:
        return Finding("persistence", Level.OK, f"on for GPU {gpu.index}")
    off = f"{'unknown' if gpu.persistent is None else 'off'} for GPU {gpu.index}"
    fix = f"sudo nvidia-smi -i {gpu.index} -pm 1"
    return Finding("persistence", Level.WARN, f"{off}, and a restore may need it", fix)


def _link(gpu: Gpu) -> Finding:
    rate = gpu.link_bytes_per_second
    link = f"GPU {gpu.index}: {gpu.link}" + (
        f", which carries about {text.rate(rate * PINNED_SHARE)}" if rate else ""
    )
    best = gpu.best_link
    if best and (gpu.link_generation or 0, gpu.link_width or 0) != best and rate:
        capable = f"{link}, but the card can do PCIe {best[0]} x{best[1]}. Check its slot"
        return Finding("link", Level.WARN, capable, f"sudo lspci -vv -s {gpu.bus_id} | grep Lnk")
    if rate:
        return Finding("link", Level.OK, link)
    return Finding("link", Level.WARN, link, f"nvidia-smi -q -i {gpu.index}")


def _numa(gpu: Gpu, process: Process | None) -> Finding:
    node = _number(pci.DEVICES / (gpu.bus_id or "none") / "numa_node")
    if len(list(NUMA_NODES.glob("node[0-9]*"))) < 2:
        return Finding("NUMA", Level.OK, f"one node, so GPU {gpu.index} is near all memory")
    if node is None:
        return Finding("NUMA", Level.WARN, f"the node of GPU {gpu.index} is unknown")
    place = f"GPU {gpu.index} is on node {node}"
    if process is None or process.service is None:
        return Finding("NUMA", Level.OK, place)
    near = {int(each.name[3:]) for each in (NUMA_NODES / f"node{node}").glob("cpu[0-9]*")}
    with suppress(OSError):
        if os.sched_getaffinity(process.service.tid) <= near:
            return Finding("NUMA", Level.OK, f"{place}, and so is {process.pid}")
    far = f"{place}, but {process.pid} may run, and put its image, on another"
    return Finding("NUMA", Level.WARN, far, f"numactl --cpunodebind={node} YOUR COMMAND")


def _headroom(snapshot: Snapshot) -> Finding:
    used = sum(gpu.used_bytes or 0 for gpu in snapshot.gpus)
    available = snapshot.memory_available_bytes
    if available is None or any(x.used_bytes is None and not x.unified for x in snapshot.gpus):
        unknown = f"{text.size(available)} available; whether all can be frozen is unknown"
        return Finding("memory", Level.WARN, unknown, "nvidia-smi")
    figures = f"{text.size(available)} available; the GPUs hold {text.size(used)}"
    if used <= available:
        return Finding("memory", Level.OK, figures)
    fix = "ps -eo pid,rss,comm --sort=-rss | head"
    return Finding("memory", Level.WARN, f"{figures}, so not all can be frozen at once", fix)


def _boost_library() -> Finding:
    try:
        library.require()
    except HelperUnavailable as error:
        return Finding("boost", Level.WARN, str(error))
    return Finding("boost", Level.OK, "compiled. Name a pid to see whether it can attach")


def _criu() -> Finding:
    try:
        found = criu.find()
    except criu.Unusable as error:
        return Finding("CRIU", Level.WARN, f"{error}. Only save and load need it", criu.HOW_TO_GET)
    return Finding("CRIU", Level.OK, f"{found.version} at {found.path}: root can save and load")


def examine_spill_directory(path: str | None) -> list[Finding]:
    """A bad one is no failure, since only what does not fit in host memory needs it."""
    if not path:
        return []
    if refusal := directory.refusal(path):
        unusable = f"nothing can go to the spill_directory. {refusal.message}"
        return [Finding("spill", Level.WARN, unusable, refusal.remedy)]
    room = text.size(spill.disk_room(path))
    return [Finding("spill", Level.OK, f"{path} has {room} free for images and host copies")]


def examine_sharing(snapshot: Snapshot) -> Iterator[Finding]:
    """`snapshot` is of the whole host. No finding is a failure, since a freeze needs no sharer."""
    if not (snapshot.sharers or snapshot.ledger_problem):
        yield Finding("sharing", Level.OK, "no sharer runs")
    for sharer in snapshot.sharers:
        pid, settings = sharer.id.pid, sharer.settings
        level, fix = (Level.WARN, f"kill -CONT {pid}") if sharer.is_stopped else (Level.OK, None)
        yield Finding("sharing", level, report.headline(sharer, snapshot), fix)
        if settings and settings.rejection:
            kept = f"Sharer {pid} keeps its old settings. {settings.rejection}"
            yield Finding(
                "sharing", Level.WARN, kept, "Correct the file, which it then reads again"
            )
        for warning in settings.all_warnings if settings else ():
            yield Finding("sharing", Level.WARN, f"Sharer {pid}: {warning}")
    yield from (Finding("sharing", Level.WARN, *each) for each in report.troubles(snapshot))


def examine_slurm(snapshot: Snapshot, store: Store, spill_directory: str | None) -> list[Finding]:
    """Nothing on a host without Slurm. No finding is a failure, since a freeze needs none of it."""
    if not commands.find("scontrol"):
        return []
    if not site.is_configured():
        if not site.runs_a_daemon():
            return []  # Slurm's commands are installed, and nothing uses them
        unseen = "no slurm.conf was found, so its settings were not checked"
        return [Finding("Slurm", Level.WARN, unseen, "Set SLURM_CONF")]
    try:
        found = site.read()
        if not found.partitions:
            elsewhere = f"{found.node} runs no jobs. Run doctor on a node with GPUs"
            return [Finding("Slurm", Level.OK, elsewhere)]
        advice = [*site.advise(found, snapshot.gpus, spill_directory), *site.left_waiting(store)]
    except (CkpttuiError, OSError) as error:
        unread = f"its settings could not be read: {error}"
        return [Finding("Slurm", Level.WARN, unread, "scontrol ping")]
    ready = f"{found.settings.get('SLURM_VERSION')}: jobs on {found.node} can give way"
    return [Finding("Slurm", Level.WARN, *x) for x in advice] or [Finding("Slurm", Level.OK, ready)]


def _parking(process: Process, snapshot: Snapshot) -> Finding:
    pid, known = process.pid, process.helper.parking
    if process.state in AWAY:
        return Finding("park", Level.OK, f"{pid} is {process.state}")
    if (why := parking.obstacle(process, snapshot)) or not known:
        level = Level.WARN if known and known.obstacle else Level.OK
        return Finding("park", level, f"{pid} would be frozen instead: {why}")
    trial = "has succeeded" if known.is_proven else "comes before its first park"
    can = (
        f"{pid} can give back up to {text.size(known.parkable_bytes)}. The trial on scratch memory"
    )
    return Finding("park", Level.OK, f"{can} {trial}")


def _process(process: Process, snapshot: Snapshot) -> Iterator[Finding]:
    pid = process.pid
    goal = Goal.THAW if process.state in AWAY else Goal.FREEZE
    plan = make_plan(Request(goal, (pid,)), snapshot)
    for check in plan.checks:
        if check.name == "boost" and check.verdict is Verdict.PASS and not process.helper.boosted:
            yield Finding("boost", Level.OK, f"nothing is seen that keeps it out of {pid}")
        elif check.name != "persistence":
            yield _from_check(check)
    yield _parking(process, snapshot)
    if goal is Goal.THAW and not process.helper.guarded:
        why = process.helper.guard_obstacle or f"to add the guard now, run: ckpttui freeze {pid}"
        yield _from_check(guarding.unguarded(process, Request(goal, (pid,)), why))
    if process.traits and process.traits.thp_disabled:
        inherited = f"{pid} has THP disabled (PR_SET_THP_DISABLE), as a parent can leave it"
        fix = "systemd-run --user --pty --same-dir YOUR COMMAND"
        yield Finding("huge pages", Level.WARN, inherited, fix)
    elif process.traits:
        yield Finding("huge pages", Level.OK, f"{pid} has not inherited a THP ban")
    with suppress(OSError, psutil.Error):
        cpus = len(psutil.Process(pid).cpu_affinity() or ())
        cpus = min(cpus, library.cpu_limit(pid) or cpus)
        yield Finding("CPUs", Level.OK, f"boost may use {cpus} in {pid}")


def _from_check(check: Check) -> Finding:
    levels = {Verdict.PASS: Level.OK, Verdict.WARN: Level.WARN, Verdict.REFUSE: Level.FAIL}
    topic = "memory" if check.name in (host_memory.HOST_ROOM, room.GPU_ROOM) else check.name
    return Finding(topic, levels[check.verdict], check.message, check.remedy)


def _number(path: Path) -> int | None:
    with suppress(OSError):
        if (found := path.read_text().strip()).isdecimal():
            return int(found)
    return None
