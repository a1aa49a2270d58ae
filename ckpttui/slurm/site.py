"""Reads a site's Slurm settings for `doctor`, and says which of them the hooks need changed."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpttui.host import procfs
from ckpttui.model import Gpu
from ckpttui.records.store import Store
from ckpttui.slurm import commands, node_state
from ckpttui.slurm.commands import Partition
from ckpttui.support.files import read_text

CONFIG_FILES = ("/etc/slurm/slurm.conf", "/usr/local/etc/slurm.conf", "/run/slurm/conf/slurm.conf")
_TIMEOUT = 15.0
_MAX_SCRIPT_BYTES = 1 << 20
_SHORTEST_PROLOG_TIMEOUT = 600
_DAEMONS = ("slurmd", "slurmctld")
_HOOKS = ("Prolog", "Epilog")


class Site(NamedTuple):
    node: str
    settings: dict[str, str]
    partitions: list[Partition]  # those of this node
    calls_ckpttui: dict[str, bool | None]  # by hook; `None` if a script could not be read


class Advice(NamedTuple):
    problem: str
    fix: str


def is_configured() -> bool:
    """Without a config, Slurm's commands search DNS for a controller, which can take long."""
    return bool(os.environ.get("SLURM_CONF")) or any(map(os.path.exists, CONFIG_FILES))


def runs_a_daemon() -> bool:
    """Whether this host is a node or a controller, wherever its config is."""
    for pid in procfs.pids():
        with suppress(OSError):
            if procfs.stat(pid).name in _DAEMONS:
                return True
    return False


def read() -> Site:
    settings, node = commands.read_settings(_TIMEOUT), _node_name()
    hooks = {hook: _calls_ckpttui(settings.get(hook, ""), hook) for hook in _HOOKS}
    return Site(node, settings, commands.read_partitions(node), hooks)


def _node_name() -> str:
    if name := os.environ.get("SLURMD_NODENAME"):
        return name
    host = os.uname().nodename.partition(".")[0]
    try:
        return next(iter(commands.run("scontrol", "show", "aliases", host).split()), host)
    except commands.CommandFailed:
        return host


def _calls_ckpttui(patterns: str, hook: str) -> bool | None:
    answer: bool | None = False
    for path in (path for pattern in patterns.split(",") for path in glob.glob(pattern)):
        try:
            script = read_text(Path(path), _MAX_SCRIPT_BYTES)
        except (OSError, ValueError):
            answer = None
        else:
            if re.search(rf"^[^#\n]*\bslurm +{hook.lower()}\b", script, re.MULTILINE):
                return True
    return answer


def kills_by_polled_memory(settings: dict[str, str]) -> bool:
    """Unlike a cgroup's limit, this one cannot be seen by the checks before a freeze."""
    return "overmemorykill" in _words(settings, "JobAcctGatherParams")


def advise(site: Site, gpus: tuple[Gpu, ...], spill_directory: str | None) -> Iterator[Advice]:
    """Pure."""
    yield from _on_hooks(site)
    yield from _on_placement(site)
    yield from _on_partitions(site.partitions)
    if kills_by_polled_memory(site.settings):
        kills = "OverMemoryKill could kill a job for its image, so no job gives way"
        yield Advice(kills, "Drop it, and set ConstrainRAMSpace=yes in cgroup.conf")
    if not spill_directory and "cgroup" in site.settings.get("TaskPlugin", ""):
        unfit = "a job whose image does not fit in its --mem cannot give way"
        yield Advice(unfit, "Set spill_directory in ckpttui's config to a local disk")
    if any(gpu.minor not in (None, gpu.index) for gpu in gpus):
        order = "/dev/nvidiaN is not GPU N here, and the hooks take Slurm's numbers to be NVML's"
        yield Advice(order, "Set AutoDetect=nvml in gres.conf")


def left_waiting(store: Store) -> Iterator[Advice]:
    """The jobs that have given way, and that neither an epilog nor a returner will bring back."""
    for state in (each.content for each in node_state.read_all(store) if each.content.displaced):
        if state.returner and procfs.may_be_alive(state.returner):
            continue
        queue = commands.read_queue(state.node)
        for job in filter(None, map(queue.job, state.displaced)):
            if job.is_active and state.node not in queue.outranked_on(job):
                left = f"job {job.name} has given way, and nothing is bringing it back"
                yield Advice(left, "sudo ckpttui slurm epilog")


def _on_hooks(site: Site) -> Iterator[Advice]:
    for hook, calls in site.calls_ckpttui.items():
        command = f"`ckpttui slurm {hook.lower()}`"
        if calls is None:
            yield Advice(f"could not tell whether the {hook} runs {command}", "sudo ckpttui doctor")
        elif not calls:
            yield Advice(f"no {hook} script names {command}", f"Set {hook}= to a script that does")
    flags = _words(site.settings, "PrologFlags")
    if not {"alloc", "deferbatch"} <= flags:
        early = "a job may start before its GPUs are empty"
        yield Advice(early, "Add Alloc,DeferBatch to PrologFlags")
    for flag in (each for each in ("NoHold", "RunInJob") if each.lower() in flags):
        yield Advice(f"the hooks do not work with {flag}", f"Remove {flag} from PrologFlags")
    for name in ("PrologEpilogTimeout", "PrologTimeout"):
        seconds = site.settings.get(name, "").partition(" ")[0]
        if seconds.isdecimal() and int(seconds) < _SHORTEST_PROLOG_TIMEOUT:
            drains = f"a freeze that takes over {seconds} s would drain the node"
            yield Advice(drains, f"Set {name}={_SHORTEST_PROLOG_TIMEOUT} or more")


def _on_placement(site: Site) -> Iterator[Advice]:
    if "cons_tres" not in site.settings.get("SelectType", ""):
        yield Advice("shards need another SelectType", "Set SelectType=select/cons_tres")
    if "shard" not in _words(site.settings, "GresTypes"):
        yield Advice("two jobs can have one GPU only as shards", "Add shard to GresTypes")
    gres = site.partitions[0].gres
    gpus, shards = _count(gres, "gpu"), _count(gres, "shard")
    if not gpus:
        yield Advice(f"Slurm knows of no GPU on {site.node}", "Add gpu and shard to its Gres=")
    elif shards < 2 * gpus:
        fix = f"Add shard:{3 * gpus} to its Gres=, and Name=shard Count={3 * gpus} to gres.conf"
        yield Advice(f"{site.node} has too few shards for two jobs on a GPU", fix)


def _on_partitions(partitions: list[Partition]) -> Iterator[Advice]:
    if len({each.tier for each in partitions}) < 2:
        level = "no partition of this node outranks another, so no job gives way"
        yield Advice(level, "Give the urgent partition a higher PriorityTier")
    for each in partitions:
        if each.preempt_mode.upper() != "OFF":
            own = f"Slurm itself preempts jobs of {each.name}, by {each.preempt_mode}"
            yield Advice(own, "Set PreemptMode=OFF")
        if not each.over_subscribe.startswith("FORCE") or each.over_subscribe == "FORCE:1":
            pending = f"an urgent job stays pending while {each.name} cannot share CPUs"
            yield Advice(pending, f"Set OverSubscribe=FORCE:2 for {each.name}")


def _words(settings: dict[str, str], name: str) -> set[str]:
    return set(settings.get(name, "").lower().split(","))


def _count(gres: str, kind: str) -> int:
    """In a list such as `gpu:a100:2(S:0-1),shard:6`."""
    entries = re.sub(r"\([^)]*\)", "", gres).split(",")
    counts = (each.rpartition(":")[2] for each in entries if each.startswith(f"{kind}:"))
    return sum(int(count) for count in counts if count.isdecimal())
