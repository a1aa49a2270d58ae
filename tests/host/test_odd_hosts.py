"""Whatever could not be read is never taken for absent, and nothing untrue is said of it."""

import errno
import itertools
import os
import subprocess
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
from faulty import graphics_program, monitor_with
from helpers import by_another_tool, cli, cli_json, command, failing, state

from ckpttui.control.plan import make_plan
from ckpttui.control.runner import run
from ckpttui.demo.gpu import SimulatedNvml
from ckpttui.errors import CkpttuiError
from ckpttui.host import holdings, nvml, pci, procfs
from ckpttui.host.visibility import visible_gpus
from ckpttui.model import Chip, Goal, Record
from ckpttui.model.events import Request
from ckpttui.monitor import snapshots
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.ledger import Ledger
from ckpttui.support import log
from ckpttui.support.text import MIB


def plan(monitor, goal, *pids, **options):
    request = Request(Goal(goal), pids, **options)
    return make_plan(request, monitor.snapshot(request.selection))


def raising(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO])
def test_a_failed_read_is_not_a_death(monkeypatch, code):
    me = procfs.identify(os.getpid())
    monkeypatch.setattr(procfs, "read", raising(code))
    for ask in (procfs.is_process, procfs.ancestors, procfs.thread_names):
        with pytest.raises(OSError, match=os.strerror(code)):
            ask(me.pid)
    for ask in (procfs.is_alive, procfs.has_exited):
        with pytest.raises(OSError, match=os.strerror(code)):
            ask(me)
    assert not procfs.is_known_to_have_exited(me)


def test_whichever_read_fails_a_tree_is_whole_or_refused_for_that_reason(rig, monkeypatch):
    pids, read = [rig.start().pid, rig.start().pid], procfs.read
    host = replace(rig.host, pids=lambda: pids)
    refused = 0
    for fatal in itertools.count():
        reads = itertools.count()

        def read_or_fail(*arguments, reads=reads, fatal=fatal):
            return (raising(errno.EMFILE) if next(reads) == fatal else read)(*arguments)

        monkeypatch.setattr(procfs, "read", read_or_fail)
        found = plan(Monitor(host), "freeze", os.getpid(), tree=True)
        said = " ".join(check.text for check in found.refusals)
        assert "does not use CUDA" not in said and "no process" not in said, fatal
        assert found.refusals or {move.pid for move in found.moves} == set(pids), fatal
        causes = ("Too many open files", "NVML cannot tell")  # the stand-in NVML reads files too
        assert all(any(x in check.text for x in causes) for check in found.refusals), said
        refused += "Too many open files" in said
        if next(reads) <= fatal:
            break
    assert refused > 20


@pytest.mark.parametrize("limit", [8, 12, 14])
def test_too_few_fds_freeze_a_tree_whole_or_not_at_all(rig, limit):
    jobs = [rig.start(1) for _ in range(4)]
    words = ["prlimit", f"--nofile={limit}", *command("freeze", "--tree", os.getpid())]
    done = subprocess.run(words, capture_output=True, text=True)
    expected = "running" if done.returncode else "checkpointed"
    assert {state(job.pid) for job in jobs} == {expected}
    assert not done.returncode or "open files" in done.stderr or "ulimit" in done.stderr


def test_a_hung_member_refuses_its_tree(rig, monkeypatch):
    slow, _, stuck, mappings = rig.start(), rig.start(), threading.Event(), procfs.mappings
    rig.cleanup.callback(stuck.set)
    monkeypatch.setattr(snapshots, "READ_DEADLINE", 0.2)
    monkeypatch.setattr(
        procfs, "mappings", lambda pid: (pid == slow.pid and stuck.wait(), mappings(pid))[1]
    )
    found = plan(rig.monitor, "freeze", os.getpid(), tree=True, force=True)
    assert not found.moves and f"process {slow.pid}: /proc is slow" in found.refusals[0].text


def test_a_host_that_cannot_be_listed_is_not_an_empty_one(rig):
    job, monitor = rig.start(), Monitor(replace(rig.host, pids=raising(errno.EMFILE)))
    with pytest.raises(CkpttuiError, match="ulimit -n"):
        monitor.snapshot()
    assert "Too many open files" in plan(monitor, "freeze", job.pid).refusals[0].text


def test_a_hung_ledger_hides_no_member_and_raises_no_alarm(rig, monkeypatch):
    jobs, stuck = [rig.start(), rig.start()], threading.Event()
    rig.cleanup.callback(stuck.set)
    by_another_tool(jobs[0].pid, "lock")
    monkeypatch.setattr(snapshots, "_SCAN_DEADLINE", 0.2)
    monkeypatch.setattr(rig.host.ledger, "records_of", lambda _: stuck.wait())
    found = plan(rig.monitor, "freeze", os.getpid(), tree=True)
    assert {move.pid for move in found.moves} == {job.pid for job in jobs}
    assert "ledger" in [check.name for check in found.checks] and not found.members[0].alarm


def test_a_write_looks_at_only_a_few_of_a_crowded_ledgers_files(tmp_path):
    for number in range(1000):
        (tmp_path / f"ckpttui-{10**8 + number}-1-ab.json").touch()
    Ledger(tmp_path).write(Record(procfs.identify(os.getpid()), 0, "me", Goal.FREEZE))
    assert 500 < len(Ledger(tmp_path).index()) < 1000
    assert list(Ledger(tmp_path).records_of([os.getpid()])) == [os.getpid()]


def too_old(*_):
    raise pynvml.NVMLLibraryMismatchError("Unversioned function called")


def test_an_nvml_without_the_newest_process_lists(rig):
    job, healthy = rig.start(), SimulatedNvml(rig.simulation)
    kinds = ("Compute", "Graphics", "MPSCompute")
    old = {f"nvmlDeviceGet{kind}RunningProcesses": too_old for kind in kinds}
    assert monitor_with(rig, **old).snapshot().process(job.pid).gpu_bytes is None
    old["nvmlDeviceGetComputeRunningProcesses_v2"] = healthy.nvmlDeviceGetComputeRunningProcesses
    assert monitor_with(rig, **old).snapshot().process(job.pid).gpu_bytes == 8 * MIB


def test_a_command_waits_for_an_answer_that_a_screen_would_call_slow(rig, monkeypatch):
    job, waits, call = rig.start(), [], nvml.Deadlines.call

    def note_deadline(deadlines, key, seconds, function):
        waits.extend([seconds] * (key in (0, job.pid)))
        return call(deadlines, key, seconds, function)

    monkeypatch.setattr(nvml.Deadlines, "call", note_deadline)
    rig.monitor.snapshot()
    rig.monitor._patient = False
    rig.monitor.snapshot()
    assert waits == [10, 10, 1, 1]


def test_an_nvml_that_fails_to_start_is_not_a_host_without_gpus(rig):
    job = rig.start()
    by_another_tool(job.pid, "lock", "checkpoint")
    broken = monitor_with(rig, nvmlInit=failing(pynvml.NVML_ERROR_UNKNOWN))
    assert plan(broken, "thaw", job.pid).refusals[0].name == "gpu-room"


def test_a_device_map_beside_a_lost_gpu(make_rig):
    rig = make_rig(gpus=3)
    job, lost = rig.start(), failing(pynvml.NVML_ERROR_GPU_IS_LOST)
    cli("freeze", job.pid)
    cards = rig.simulation.gpus
    monitor = monitor_with(rig, nvmlDeviceGetHandleByIndex=lambda n: cards[n] if n < 2 else lost())
    pairs = plan(monitor, "thaw", job.pid, device_map=(("0", "1"),)).gpu_pairs
    assert dict(pairs) == {cards[0].uuid: cards[1].uuid, cards[1].uuid: cards[0].uuid}
    assert "lost" in plan(monitor, "thaw", job.pid, device_map=(("0", "2"),)).refusals[0].text


def test_a_refusal_names_a_graphics_program_and_memory_that_nobody_claims(rig):
    job = rig.start(64)
    cli("freeze", job.pid)
    game, monitor = graphics_program(rig, mib=200, used_mib=240)
    refusal = plan(monitor, "thaw", job.pid).refusals[0].text
    assert f"{game.pid} (sleep 600) holds 200 MiB" in refusal and "no holder for 40 MiB" in refusal
    assert monitor.snapshot().process(game.pid) is None


def test_a_frozen_process_with_an_nvidia_fd_of_its_own_is_not_stranded(rig):
    holding = ("sh", "-c", f'exec "$@" 8<{rig.host.device_prefix}ctl', "sh")
    job = rig.start(wrapper=holding)
    cli("freeze", job.pid)
    assert (rig.seen(job).usage.nvidia_fds, rig.seen(job).alarm) == (1, None)


@pytest.mark.parametrize(
    ("goal", "uvm", "other_library", "stranded"),
    [
        (Goal.THAW, True, True, True),
        (None, True, False, True),
        (Goal.THAW, False, False, True),
        (Goal.FREEZE, True, True, False),
        (Goal.THAW, False, True, False),
        (None, False, False, False),
    ],
)
def test_stranded_takes_two_signs(goal, uvm, other_library, stranded):
    held = holdings.Holdings(5, holds_uvm=uvm, has_other_nvidia_library=other_library)
    record = goal and Record(procfs.identify(os.getpid()), 0, "me", goal)
    assert holdings.shows_failed_restore(held, record) == stranded


def test_a_gpu_without_memory_of_its_own_warns_at_the_freeze_and_thaws(rig):
    job = rig.start()
    monitor = monitor_with(rig, nvmlDeviceGetMemoryInfo=failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert any("frees none" in check.text for check in plan(monitor, "freeze", job.pid).checks)
    for goal in (Goal.FREEZE, Goal.THAW):
        assert run(Request(goal, (job.pid,)), monitor._host, lambda _: None).outcome == "done"
    assert job.order("verify")


@pytest.mark.parametrize("listed", [[SimpleNamespace(pid=1 << 30, usedGpuMemory=160 * MIB)], []])
def test_a_swap_where_nvml_knows_none_of_our_pids(rig, listed):
    coming = rig.start(160)
    cli("freeze", coming.pid)
    going = rig.start(160)
    monitor = monitor_with(rig, nvmlDeviceGetComputeRunningProcesses=lambda _: listed)
    finished = run(Request(Goal.SWAP, (going.pid, coming.pid)), monitor._host, lambda _: None)
    assert finished.outcome == "done" and coming.order("verify")


def test_with_no_record_only_the_gpus_that_it_can_see_need_room(make_rig):
    rig = make_rig(gpus=2)
    pinned = rig.start(gpu=1, environment=os.environ | {"CUDA_VISIBLE_DEVICES": "1"})
    free = rig.start(gpu=1)
    for job in (pinned, free):
        by_another_tool(job.pid, "lock", "checkpoint")
    rig.start(250, gpu=0)
    assert "each must have room" in cli("thaw", free.pid, code=3).stderr
    cli("thaw", pinned.pid)
    assert pinned.order("verify")


@pytest.mark.parametrize(
    ("setting", "order", "indexes"),
    [
        ("1", "FASTEST_FIRST", []),  # CUDA may number unlike GPUs otherwise than NVML
        ("1", "PCI_BUS_ID", [1]),
        ("GPU-00000003,GPU-00000001", "FASTEST_FIRST", [2, 0]),
        ("1,GPU-of-another-host", "PCI_BUS_ID", []),
        ("", "PCI_BUS_ID", []),
    ],
)
def test_cuda_visible_devices_counts_only_where_it_is_unambiguous(
    make_rig, setting, order, indexes
):
    rig = make_rig(gpus=3)
    variables = {"CUDA_VISIBLE_DEVICES": setting, "CUDA_DEVICE_ORDER": order}
    job = rig.start(environment=os.environ | variables)
    gpus = monitor_with(rig, nvmlDeviceGetName=lambda gpu: f"model {gpu.index}").snapshot().gpus
    expected = tuple(gpus[index].uuid for index in indexes)
    assert visible_gpus(job.pid, gpus, rig.host.device_prefix) == expected


def test_the_link_is_no_wider_than_the_slot_and_the_chip_is_read(rig, tmp_path, monkeypatch):
    card = tmp_path / "port" / "0000:01:00.0"
    card.mkdir(parents=True)
    (card.parent / "max_link_width").write_text("4\n")
    (tmp_path / card.name).symlink_to(card)
    monkeypatch.setattr(pci, "DEVICES", tmp_path)
    place = SimpleNamespace(busId="00000000:01:00.0", pciDeviceId=0x233010DE)
    calls = {"nvmlDeviceGetPciInfo": lambda _: place, "nvmlDeviceGetMaxPcieLinkWidth": lambda _: 16}
    (gpu,) = monitor_with(rig, **calls).snapshot().gpus
    assert (gpu.link_width, gpu.chip) == (4, Chip(0x2330))


@pytest.mark.parametrize("step", [-3600, 3600])
def test_setting_the_clock_changes_no_age(rig, monkeypatch, step):
    job, real = rig.start(), time.time
    cli("freeze", job.pid)
    frozen_at = rig.seen(job).freezer.at
    monkeypatch.setattr(time, "time", lambda: real() + step)
    assert rig.seen(job).freezer.at == frozen_at + step


def test_the_latest_record_is_the_one_written_last(tmp_path):
    me, kept = procfs.identify(os.getpid()), {}
    for written_at, goal in ((2000, Goal.FREEZE), (1000, Goal.THAW)):
        Ledger(tmp_path).write(Record(me, written_at, "me", goal))
        kept |= {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    for path, data in kept.items():  # as when the first is another user's, and cannot be removed
        path.write_bytes(data)
    assert len(kept) == 2 and Ledger(tmp_path).records_of([me.pid])[me.pid].goal is Goal.THAW


def test_doctor_points_to_the_log(rig):
    assert any(str(log.path()) in each["message"] for each in cli_json("doctor")["findings"])


@pytest.mark.parametrize(
    ("driver", "words"), [("580.178.04", "may still be starting"), ("550.54", "needs driver 570")]
)
def test_the_driver_is_blamed_for_a_missing_service_thread_only_if_it_is_old(rig, driver, words):
    with open(f"{rig.host.device_prefix}0") as device:
        starting = rig.cleanup.enter_context(subprocess.Popen(["sleep", "600"], stdin=device))
    rig.cleanup.callback(starting.kill)
    rig.host = replace(rig.host, pids=lambda: [starting.pid])
    listed = [SimpleNamespace(pid=starting.pid, usedGpuMemory=MIB)]
    monitor = monitor_with(
        rig,
        nvmlDeviceGetComputeRunningProcesses=lambda _: listed,
        nvmlSystemGetDriverVersion=lambda: driver,
    )
    assert words in monitor.snapshot().process(starting.pid).problem
