"""Runs the TUI headless: on a rig's stand-ins, or on snapshots that a test hands it."""

import asyncio
import functools
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import samples
from msgspec.structs import replace
from pictures import settle, until

from ckpttui.model import Alarm, Freezer, Goal, Record, State
from ckpttui.settings.config import Config
from ckpttui.support.text import GIB
from ckpttui.tui.app import MonitorApp
from ckpttui.tui.base import Appearance


def headless(test):
    """Lets pytest run an `async def` test."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


class FixedMonitor:
    def __init__(self, snapshot):
        self._snapshot = snapshot

    def snapshot(self, selection=None):
        return self._snapshot

    def sibling(self, patient=True):
        return self


@asynccontextmanager
async def showing(snapshot, size=(80, 24), appearance=None, config=None, readonly=False, past=()):
    with tempfile.TemporaryDirectory() as history:
        host = SimpleNamespace(
            simulated=snapshot.simulated, history_directory=Path(history, "history"), nvml=None
        )
        app = MonitorApp(
            FixedMonitor(snapshot), host, config or Config(), appearance or Appearance(), readonly
        )

        def start():
            for earlier in past:
                app.main.overview.trends.remember(earlier)
            app.offer_snapshot(snapshot)

        app.watcher.start = start
        async with app.run_test(size=size) as pilot:
            await until(pilot, lambda: app.main.overview.snapshot)
            await settle(pilot)
            yield pilot


@asynccontextmanager
async def watching(rig, *jobs, size=(120, 32), readonly=False):
    app = MonitorApp(rig.monitor.sibling(), rig.host, Config(refresh=0.1), Appearance(), readonly)
    async with app.run_test(size=size) as pilot:
        await until(pilot, lambda: len(app.main.overview.table.rows) == len(jobs))
        yield pilot


async def confirm(pilot, *keys, after):
    await pilot.press(*keys)
    await until(pilot, "Takes about")
    await until(pilot, lambda: not pilot.app.screen._checking)
    await pilot.press("enter")
    await until(pilot, after)


def small_host():
    def running(pid, gib, command, load, **changes):
        figures = {"gpu_percent": load, "gpu_idle_seconds": 0 if load else 3000}
        figures["started_at"] = samples.NOW - pid * 3
        return samples.process(pid, gib=gib, command=command, cpu_percent=load, **figures | changes)

    frozen = samples.process(6002, State.CHECKPOINTED, 16, user="ops", command="ipykernel")
    freezer = Freezer("ops", samples.NOW - 600, "lent to the eval")
    record = Record(frozen.id, freezer.at, "ops", Goal.FREEZE, freezer)
    return samples.snapshot(
        running(4121, 20, "/opt/env/bin/python3 -u train.py --lr 3e-4", 93),
        running(5310, 32, "vllm serve llama", 0, container="3f9c2a71be04", title="llm-a"),
        samples.changed(frozen, record=record),
        samples.process(7400, State.LOCKED, 14, ancestors=(4121,), alarm=Alarm.LEFT_LOCKED),
        gpus=[busy_gpu(0)],
        cpu_percent=31,
    )


def minutes_before(host):
    """Snapshots that lead up to `small_host`, in which 6002 runs until 40 s before the end."""
    for ago in range(240, 0, -2):
        others = [each for each in host.processes if each.pid != 6002]
        own = samples.process(6002, gib=14) if ago > 40 else host.process(6002)
        gpu = replace(host.gpus[0], utilization=95 if ago % 60 > 16 else 20)
        yield samples.snapshot(*others, own, gpus=[gpu], taken_at=samples.NOW - ago)


def crowded_host():
    processes = [
        samples.process(
            1000 + n,
            State.CHECKPOINTED if n % 7 == 3 else State.RUNNING,
            gib=0.3 + n * 37 % 50 / 10,
            index=n % 8,
            user=("ml", "ops", "research-team")[n % 3],
            command=f"python worker.py --shard {n}",
            gpu_percent=n * 13 % 100,
            gpu_idle_seconds=0,
            cpu_percent=n % 9,
        )
        for n in range(200)
    ]
    return samples.snapshot(*processes, gpus=list(map(busy_gpu, range(8))))


def busy_gpu(index):
    figures = {"utilization": 93 - 11 * index, "celsius": 61 - index, "watts": 412.0 - 40 * index}
    return samples.gpu(index, **figures, to_host_rate=0.0, to_gpu_rate=0.3 * GIB)
