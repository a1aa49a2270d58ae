"""Measures the timeline, `log` and `usage` on a made-up month of a busy host. It needs no GPU.

On each GPU, four servers take turns every 30 s all month, and a short job comes every 10 minutes.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from collections import deque
from itertools import count
from pathlib import Path

import click

from ckpttui.demo import fleet
from ckpttui.journal.database import DAY, Locations
from ckpttui.journal.writer import Writer
from ckpttui.model.journal import Event, Kind, Place, Subject
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.settings.config import Config
from ckpttui.support.text import GIB, MIB
from ckpttui.tui.app import MonitorApp
from ckpttui.tui.base import Appearance

TURN, TURNS_PER_JOB, SERVERS = 30, 20, 4
USERS = ("ana", "ben", "chen", "dara", "eli")


def switch(at, leaving, coming, waited):
    turn = f"It waits for the turn of {leaving.pid} to end"
    size, needs, had_work = 40 * GIB, f"{coming.pid} needs the room", f"{coming.pid} had work"
    yield Event(at - waited, Kind.WAIT, coming, Place.WAITING, turn, (leaving,), None, size)
    yield Event(at - 0.2, Kind.SLEEP, leaving, Place.AWAY, needs, (coming,), None, size, True)
    yield Event(at, Kind.WAKE, coming, Place.AWAKE, had_work, (leaving,), waited)


def turns_on(gpu, start, pids):
    """The events of one turn after another, each with the processes that are shared then."""

    def join(at, title, command):
        pid = next(pids)
        subject = Subject(pid, pid, USERS[pid % len(USERS)], None, title, command, (gpu,))
        return subject, Event(at, Kind.SHARED, subject, Place.AWAY, "it is asleep")

    joined = [join(start, f"model llm-{gpu}{x}", "vllm serve") for x in "abcd"[:SERVERS]]
    servers, events = deque(x for x, _ in joined), [x for _, x in joined]
    holder, job = servers[-1], None
    for turn in count(1):
        at, waited = start + turn * TURN + gpu * 3, 0.4 + (turn * 7 + gpu * 5) % 23
        if turn % TURNS_PER_JOB:
            servers.rotate(-1)
            coming = servers[-1]
        else:
            coming, event = join(at - waited - 1, None, f"python train-{turn}.py --lr 3e-4")
            events.append(event)
        events += switch(at, holder, coming, waited)
        if holder is job:
            events.append(Event(at, Kind.UNSHARED, job, Place.UNWATCHED, "it ended"))
        holder, job = coming, None if turn % TURNS_PER_JOB else coming
        yield events, [*servers, holder]
        events = []


def write_month(locations, gpus, days, end):
    """It goes through the sharer's own writer, an hour at a time. Returns the number of events."""
    writer, pids, start, written = Writer(locations), count(1000), end - days * DAY - TURN, 0
    sources, turns = [turns_on(gpu, start, pids) for gpu in range(gpus)], round(days * DAY / TURN)
    for done in range(0, turns, 120):
        batch = [[next(each) for each in sources] for _ in range(min(120, turns - done))]
        events = sorted((x for turn in batch for each, _ in turn for x in each), key=lambda x: x.at)
        shared = [each for _, present in batch[-1] for each in present]
        writer.add(events, min(end, start + (done + len(batch) + 1) * TURN), shared)
        written += len(events)
    return written


async def press(pilot, key):
    """Seconds until the timeline has drawn its answer."""
    app, began = pilot.app, time.monotonic()
    before = getattr(app.screen, "view", None)
    app.simulate_key(key)
    while getattr(app.screen, "view", None) is before or not app.screen.is_settled:
        await asyncio.sleep(0.002)
    drawn = asyncio.Event()
    app.screen.call_after_refresh(drawn.set)
    await drawn.wait()
    return time.monotonic() - began


async def browse(host, size, runs):
    app = MonitorApp(Monitor(host), host, Config(refresh=3600), Appearance())
    async with app.run_test(size=size) as pilot:
        await pilot.pause(2)
        opens = []
        for _ in range(runs):
            opens.append(await press(pilot, "l"))
            await pilot.press("escape")
        print(f"opens in {opens[0]:.3f} s at first, median {statistics.median(opens):.3f} s")
        await press(pilot, "l")
        moves = [await press(pilot, key) for key in ("left", "up", "p") * runs]
        print(f"a key: median {statistics.median(moves):.3f} s")
        zooms = [await press(pilot, "minus") for _ in range(12)]
        print(f"zooming out to the month: at most {max(zooms):.3f} s a step")
        print(f"the month's longest wait: {await press(pilot, 'w'):.3f} s")


@click.command(help=__doc__)
@click.option("--gpus", default=8)
@click.option("--days", default=30.0)
@click.option("--runs", default=5)
@click.option("--keep", type=Path, help="Keep the made-up journal in this file, for the next run.")
def main(gpus, days, runs, keep):
    with fleet.empty_simulation() as simulation:
        locations = Locations.on(host := simulation.host())
        if keep:
            locations.own.symlink_to(keep.absolute())
        if not locations.own.exists():
            print(f"{write_month(locations, gpus, days, time.time()):,} events")
        print(f"the journal takes {locations.own.stat().st_size / MIB:.0f} MiB")
        asyncio.run(browse(host, (200, 50), runs))
        environment = {SIMULATION_VARIABLE: str(simulation.directory)}
        for words in ("log --since 1h", "log --pid 1032", "usage"):
            began, line = time.monotonic(), [sys.executable, "-m", "ckpttui", *words.split()]
            subprocess.run(line, env=environment, capture_output=True, check=True)
            print(f"{words}: {time.monotonic() - began:.2f} s")


if __name__ == "__main__":
    main()
