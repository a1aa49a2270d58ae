"""What a switch does not wait for, and the benchmark's figure for what it does."""

import dataclasses
import math
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest
from helpers import cli, customised, eventually, in_background
from msgspec.structs import replace
from sharers import claimed, parkable, sharing

from ckpttui.bench.switches import Timed, own_seconds
from ckpttui.control.runner import run
from ckpttui.helper.status import StatusPage
from ckpttui.history.store import History
from ckpttui.host import procfs
from ckpttui.model import Goal, Reservation, Route, Selection
from ckpttui.model.events import Outcome, Request, StepFinished, Task
from ckpttui.monitor.wiring import open_host
from ckpttui.wake.watcher import WakeWatcher
from ckpttui.worker.pool import WorkerPool

pytestmark = pytest.mark.usefixtures("helper_built")

MAPS_ON_SIGNAL = """
import mmap, os, signal
kept = []
signal.signal(signal.SIGUSR1, lambda *_: kept.append(mmap.mmap(os.open("{}", os.O_RDWR), 0)))
"""
OPENS_ON_SIGNAL = """
import os, signal, socket
kept = []
signal.signal(signal.SIGUSR1, lambda *_: kept.append({}))
"""


@pytest.fixture
def start(rig, tmp_path):
    (path := tmp_path / "cuda.shm.1").write_bytes(bytes(4096))
    return lambda: parkable(rig.start(52, wrapper=customised(MAPS_ON_SIGNAL.format(path))))


def map_ipc_file(job):
    job.process.send_signal(signal.SIGUSR1)
    maps = Path(f"/proc/{job.pid}/maps")
    eventually(lambda: job.order("report") and "cuda.shm" in maps.read_text())


@pytest.fixture
def mappings_read(monkeypatch):
    pids, read = [], procfs.mappings
    monkeypatch.setattr(procfs, "mappings", lambda pid: pids.append(pid) or read(pid))
    return pids


def test_a_worker_plans_with_the_sharers_snapshot_only_once_and_while_it_holds(rig):
    job, pool = parkable(rig.start(52)), WorkerPool(open_host(), lambda: None)
    cli("park", job.pid)
    rig.monitor.reads_traits = True
    with rig.start(230, zeros=1):
        full = rig.monitor.snapshot()
    always_fresh = replace(full, uptime=full.uptime + 3600)

    def thaw(snapshot):
        return pool.run(Request(Goal.THAW, (job.pid,), dry_run=True), snapshot)[-1].outcome

    with closing(pool):
        assert thaw(always_fresh) is Outcome.REFUSED
        assert thaw(None) is thaw(replace(full, uptime=full.uptime - 1)) is Outcome.DONE
        cli("thaw", job.pid)
        cli("park", job.pid)
        assert thaw(always_fresh) is Outcome.DONE


def test_a_given_snapshot_gets_todays_reservations(rig):
    job, monitor = parkable(rig.start(52)), rig.monitor.sibling()
    rig.monitor.reads_traits = True
    past = (Reservation((rig.host.nvml.gpus()[0].uuid,), procfs.identify(job.pid)),)
    monitor.given = replace(rig.monitor.snapshot(), uptime=math.inf, reservations=past)
    used = monitor.snapshot(Selection((job.pid,)))
    assert used.uptime == math.inf and not used.reservations


@pytest.mark.parametrize("opened", ["socket", "file"])
def test_a_new_connection_is_no_reason_to_read_the_mappings_again(rig, mappings_read, opened):
    code = OPENS_ON_SIGNAL.format("socket.socket()" if opened == "socket" else "open(os.devnull)")
    job = rig.start(8, wrapper=customised(code))
    for _ in range(3):  # the first question changes its mappings
        rig.seen(job)
    count = len(procfs.open_files(job.pid))
    job.process.send_signal(signal.SIGUSR1)
    eventually(lambda: job.order("report") and len(procfs.open_files(job.pid)) > count)
    mappings_read.clear()
    rig.seen(job)
    assert (job.pid in mappings_read) == (opened == "file")


def test_work_waits_for_no_search_of_all_processes_unless_a_device_was_opened(rig, start, tmp_path):
    job, searches = start(), []
    host = dataclasses.replace(rig.host, pids=lambda: searches.append(1) or rig.host.pids())
    (device := tmp_path / "device").touch()

    def give_it_work_asleep():
        cli("park", job.pid)
        watcher.sleep([watcher.poll().process(job.pid)], 0, 0)
        return in_background(job.order, "verify")

    with closing(WakeWatcher(host, Route.AUTO, lambda _: False)) as watcher:
        watcher.watch_opens([str(device)])
        for is_opened in (False, True):
            held = give_it_work_asleep()
            watcher.await_notice(30)
            if is_opened:
                device.read_text()
                watcher.await_notice(30)
            searches.clear()
            assert watcher.poll().process(job.pid).waiting and bool(searches) == is_opened
            cli("thaw", job.pid)
            assert held.result(30)


def test_a_neighbours_mappings_are_read_again_only_if_it_may_be_a_peer(rig, start, mappings_read):
    neighbour, job = start(), start()
    rig.monitor.snapshot(selection := Selection((job.pid,)))
    map_ipc_file(neighbour)
    mappings_read.clear()
    rig.monitor.snapshot(selection)
    assert neighbour.pid not in mappings_read
    map_ipc_file(job)
    first, second = (each.usage.ipc_files for each in rig.monitor.snapshot(selection).processes)
    assert first and first == second


def test_mappings_are_not_read_again_until_a_park_is_over(rig, start, mappings_read):
    job, during = start(), []

    def look(event):
        if isinstance(event, StepFinished) and event.step is Task.LOCK:
            mappings_read.clear()
            during.append((rig.seen(job).ledger.in_transition, job.pid in mappings_read))

    rig.seen(job)
    map_ipc_file(job)
    assert run(Request(Goal.PARK, (job.pid,)), open_host(), look).outcome is Outcome.DONE
    assert during == [(True, False)] and rig.seen(job).usage.ipc_files


def test_the_steps_of_a_guarded_process_are_not_held_up_by_questions(rig, start):
    job = start()

    def queries_of(goal):
        before = job.order("report")["queries"]
        assert run(Request(goal, (job.pid,)), open_host(), lambda _: None).outcome is Outcome.DONE
        return job.order("report")["queries"] - before

    # The plan asks once. Any other question carries a command to the helper.
    assert queries_of(Goal.PARK) == 1 and rig.seen(job).parked
    assert queries_of(Goal.THAW) == 3 and job.order("verify")


def test_the_status_page_is_found_again_without_listing_the_fds(rig, start, monkeypatch):
    job = start()
    StatusPage.find(job.pid).close()
    with monkeypatch.context() as patched:
        patched.setattr(procfs, "open_files", lambda _: pytest.fail("it listed the fds"))
        with StatusPage.find(job.pid) as page:
            assert page.read().abi
    job.close()
    with pytest.raises(procfs.GONE):
        StatusPage.find(job.pid)


def test_the_benchmark_finds_its_own_share_of_a_switch_in_the_history(rig):
    first = parkable(rig.start(130, zeros=0.9))
    cli("park", first.pid, "--wake")
    second, history = parkable(rig.start(130, zeros=0.9)), History(open_host()).directory
    with sharing("--all"):
        claimed(rig, first, second)
        asked_at = time.time()
        assert first.order("call", name="cuLaunchKernel") == 0
        switch = Timed(asked_at, time.time() - asked_at)
        eventually(lambda: own_seconds([switch], history))
    assert 0 < own_seconds([switch], history) < switch.seconds
    assert own_seconds([Timed(time.time(), 1)], history) is None
