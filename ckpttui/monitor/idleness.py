"""For how long each process has given the GPU no work, and had none running.

Time counts as idle only where something vouches for it: NVML's samples for the last few seconds,
and for any longer gap the guard, or the fact that the process's own threads have not run.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ckpttui.host import procfs
from ckpttui.model import Activity, Process, ProcessId, Snapshot, State
from ckpttui.records import sightings
from ckpttui.records.host import Host
from ckpttui.records.sightings import Sighting

# How far back NVML's samples are relied on. It keeps about 70, and takes up to six a second.
SAMPLES_REACH = 10.0
# Polls that come this often leave no gap.
POLL_INTERVAL = SAMPLES_REACH / 2
# A shorter window could fall between two samples, and miss a busy process.
_SHORTEST_WINDOW = 1.0
_SAVE_INTERVAL = 3.0


class Load(NamedTuple):
    """What NVML tells of a process's work."""

    percent: int
    since: float | None  # the start of the time that it covers; `None` if only this moment


def sight(process: Process, load: Load, now: float, earlier: Sequence[Sighting]) -> Sighting:
    """The longest idle time that can be vouched for, given this sighting and earlier ones."""
    cpu, unused_for = process.usage.own_cpu_nanoseconds, process.helper.seconds_since_work
    if load.percent:
        return Sighting(process.id, now, now, False, True, cpu)
    submitted_at = None if unused_for is None else now - unused_for
    # Each is a moment since which it has been idle, and whether it may have been so for longer.
    starts = [(now if load.since is None else load.since, True)]
    for sighting in earlier:
        sampled = load.since is not None and sighting.at >= load.since
        slept = cpu is not None and cpu == sighting.cpu_nanoseconds
        submitted_nothing = slept or (submitted_at is not None and submitted_at <= sighting.at)
        if sampled or (submitted_nothing and not sighting.running):
            starts.append((sighting.idle_since, sighting.lower_bound))
    # A sighting after the last submission knows better: it may have found that work still running.
    if submitted_at is not None and all(sighting.at < submitted_at for sighting in earlier):
        starts.append((submitted_at, False))
    # Nothing can reach back beyond the last known work, or the start of the process.
    limits = [(sighting.at, False) for sighting in earlier if sighting.running]
    limits.append((process.id.started / procfs.TICKS_PER_SECOND, False))
    if submitted_at is not None:
        limits.append((submitted_at, False))
    since, lower_bound = max(min(starts), *limits)
    return Sighting(process.id, now, min(since, now), lower_bound, False, cpu)


class IdleTracker:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._last: dict[ProcessId, Sighting] = {}
        self._polled_at = self._saved_at = float("-inf")

    def is_recent(self, snapshot: Snapshot) -> bool:
        """Whether leaving this snapshot out would leave no gap."""
        return (snapshot.uptime or snapshot.taken_at) < self._polled_at + POLL_INTERVAL

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        now = snapshot.uptime or snapshot.taken_at
        watched = [process for process in snapshot.processes if _can_work(process)]
        if not watched:
            return snapshot
        earlier = self._earlier(now)
        since = max(now - SAMPLES_REACH, min(self._polled_at, now - _SHORTEST_WINDOW))
        self._polled_at = now
        used = {uuid for process in watched for uuid in process.gpu_uuids}
        gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in used and not gpu.problem]
        # NVML stamps its samples by the wall clock.
        wall_since = snapshot.taken_at - (now - since)
        nvml = self._host.nvml
        samples = {gpu.uuid: nvml.process_loads(gpu.index, wall_since) for gpu in gpus}
        unsampled = [gpu for gpu in gpus if not samples[gpu.uuid]]
        at_rest = {gpu.uuid for gpu in unsampled if nvml.is_at_rest(gpu.index)}
        # No samples from a busy GPU say nothing about who is idle.
        samples |= {gpu.uuid: None for gpu in unsampled if gpu.uuid not in at_rest}

        self._last = {x.id: self._last[x.id] for x in snapshot.processes if x.id in self._last}
        activities = {}
        for process in watched:
            if load := _load_of(process, samples, at_rest, since):
                seen = self._last[process.id] = sight(process, load, now, earlier[process.id])
                known = load.since is not None or seen.idle_since < now or not seen.lower_bound
                activities[process.id] = Activity(
                    gpu_percent=load.percent,
                    gpu_idle_seconds=now - seen.idle_since if known else None,
                    idle_is_lower_bound=known and seen.lower_bound,
                )
        if self._last and now - self._saved_at >= _SAVE_INTERVAL:
            self._saved_at = now
            sightings.save(self._host.ledger.store, list(self._last.values()))
        processes = (
            replace(each, activity=activities[each.id]) if each.id in activities else each
            for each in snapshot.processes
        )
        return replace(snapshot, processes=tuple(processes))

    def _earlier(self, now: float) -> dict[ProcessId, list[Sighting]]:
        """This monitor's last sightings and, after a gap, others' that may have covered it."""
        found = list(self._last.values())
        if now - self._polled_at > SAMPLES_REACH:
            found += sightings.load(self._host.ledger.store)
        earlier = defaultdict(list)
        for sighting in found:
            # Another monitor's sighting can be a moment newer than this snapshot.
            if 0 <= sighting.idle_since <= sighting.at <= now + _SHORTEST_WINDOW:
                earlier[sighting.process].append(sighting)
        return earlier


def _can_work(process: Process) -> bool:
    """Another user's process has no known state, but NVML tells of its work all the same."""
    paused = process.state not in (State.RUNNING, None) or (
        process.waiting and not process.room_request
    )
    return bool(process.shares) and not paused and not (process.service and process.service.busy)


def _load_of(
    process: Process, samples: dict[str, dict[int, int] | None], at_rest: set[str], since: float
) -> Load | None:
    """Where NVML has no samples by process, a whole GPU at rest still shows that nothing runs."""
    by_gpu = {uuid: samples.get(uuid) for uuid in process.gpu_uuids}
    percent = max((each or {}).get(process.pid, 0) for each in by_gpu.values())
    unsampled = {uuid for uuid, each in by_gpu.items() if each is None}
    if percent or not unsampled:
        return Load(percent, since)
    return Load(0, None) if unsampled <= at_rest else None
