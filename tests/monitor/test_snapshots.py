"""What the monitor sees, and how little it asks."""

import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
from faulty import monitor_with
from helpers import ROOT, by_another_tool, cli, cli_json, eventually, failing, listed

from ckpttui.demo.gpu import SimulatedNvml
from ckpttui.host import holdings, nvml, procfs, system
from ckpttui.host.discovery import read_threads
from ckpttui.host.nvml import Nvml
from ckpttui.model import Span
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.support.text import MIB

CAPTURED = json.loads((ROOT / "tests/captures/proc-states.json").read_text())


@pytest.fixture
def captured(tmp_path, monkeypatch):
    """Lays a real process's /proc out as it was in one state."""

    def lay_out(state):
        capture, directory = CAPTURED[state], tmp_path / state / "642"
        files = {name: capture[name] for name in ("status", "stat", "maps", "cmdline", "cgroup")}
        for tid, thread in capture["task"].items():
            files |= {f"task/{tid}/{name}": text for name, text in thread.items()}
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)
        (directory / "fd").mkdir()
        for fd, target in capture["fd"].items():
            (directory / "fd" / fd).symlink_to(target)
        monkeypatch.setattr(procfs, "ROOT", str(directory.parent))
        return holdings.read_holdings(642, "/dev/nvidia")

    return lay_out


@pytest.mark.parametrize(
    ("state", "fds", "vmas", "rss_kib", "events"),
    [
        ("running", 23, 31, 14128, "poll"),
        ("locked", 23, 31, 14132, "futex"),
        ("checkpointed", 0, 0, 621788, "futex"),
    ],
)
def test_a_real_process_in_each_state(captured, state, fds, vmas, rss_kib, events):
    held = captured(state)
    threads = read_threads(642)
    service = procfs.service_thread(642, threads.service_tid)
    assert (held.nvidia_fds, held.nvidia_vmas) == (fds, vmas)
    assert procfs.status(642).number("RssAnon") == rss_kib * 1024
    assert (service.tid, service.name, service.busy) == (643, "cuda00001400006", False)
    assert events in procfs.wait_channel(642, threads.event_tid)
    assert procfs.command(642) == "/opt/app/target 64 1"


def test_a_real_image_is_the_largest_addition(captured):
    before, after = captured("locked").private_memory, captured("checkpointed").private_memory
    assert holdings.largest_addition(before, after) == Span(0x7F59F8E9B000, 0x25165000)


def test_an_addition_is_told_from_the_neighbour_it_merged_with():
    assert holdings.largest_addition((Span(900, 100),), (Span(100, 900),)) == Span(100, 800)


def test_list_has_the_promised_keys_and_finds_what_another_tool_froze(rig):
    running, frozen = rig.start(16, "one"), rig.start(32, "two")
    by_another_tool(frozen.pid, "lock", "checkpoint")
    document = cli_json("list")
    assert document["schema"] == 1 and document["gpus"][0]["used_bytes"] == 16 * MIB
    assert "SIMULATED" in document["warnings"][0]
    first, second = document["processes"]
    keys = ("pid", "command", "state", "nvidia_fds", "nvidia_vmas", "gpu_bytes")
    assert [first[key] for key in keys] == [running.pid, "one", "running", 23, 31, 16 * MIB]
    assert [second[key] for key in keys] == [frozen.pid, "two", "checkpointed", 0, 0, 0]
    assert first["user"] == system.user_name(os.getuid())
    assert second["rss_anon_bytes"] > first["rss_anon_bytes"] + 32 * MIB
    assert second["service_tid"] == read_threads(frozen.pid).service_tid
    assert second["frozen_bytes_estimated"] and second["frozen_bytes"] >= 32 * MIB


def test_two_monitors_ask_once_each_and_again_only_after_a_change(rig):
    job, monitors = rig.start(), [Monitor(rig.host), Monitor(rig.host)]

    def watch(wanted):
        eventually(
            lambda: all(each.snapshot().process(job.pid).state == wanted for each in monitors)
        )
        asked = job.order("report")["queries"]
        for monitor in monitors * 20:
            monitor.snapshot()
        return job.order("report")["queries"] - asked

    assert watch("running") == 0
    for step, wanted in (
        ("lock", "locked"),
        ("checkpoint", "checkpointed"),
        ("restore", "locked"),
        ("unlock", "running"),
    ):
        by_another_tool(job.pid, step)
        assert watch(wanted) == 0


def test_the_real_host_does_not_list_stand_ins(rig, monkeypatch):
    job = rig.start()
    monkeypatch.delenv(SIMULATION_VARIABLE)
    assert job.pid not in [each["pid"] for each in cli_json("list")["processes"]]


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "--demo"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "reboot"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "modprobe"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "sudo"),
    ],
)
def test_without_nvml_the_processes_are_still_listed(rig, code, advice):
    job = rig.start()
    snapshot = monitor_with(rig, nvmlInit=failing(code)).snapshot()
    assert advice in snapshot.warnings[0]
    assert (snapshot.process(job.pid).state, snapshot.process(job.pid).gpu_bytes) == (
        "running",
        None,
    )


@pytest.mark.parametrize(
    "call",
    [
        name
        for name in vars(SimulatedNvml)
        if name.startswith("nvmlDeviceGet") and "Count" not in name
    ],
)
def test_any_one_call_may_be_unsupported(rig, call):
    job = rig.start()
    snapshot = monitor_with(rig, **{call: failing(pynvml.NVML_ERROR_NOT_SUPPORTED)}).snapshot()
    assert len(snapshot.gpus) == 1 and snapshot.process(job.pid).state == "running"
    assert snapshot.process(job.pid).gpu_bytes in (8 * MIB, None)


@pytest.mark.parametrize("fault", ["lost", "slow"])
def test_one_bad_gpu_leaves_the_others_working(make_rig, monkeypatch, fault):
    rig = make_rig(gpus=2)
    job, healthy, stuck, calls = (
        rig.start(gpu=1),
        SimulatedNvml(rig.simulation),
        threading.Event(),
        [],
    )
    monkeypatch.setattr(nvml, "_CALL_DEADLINE", 0.3)

    def memory(gpu, *version):
        if gpu.index == 0:
            calls.append(gpu)
            stuck.wait() if fault == "slow" else failing(pynvml.NVML_ERROR_GPU_IS_LOST)()
        return healthy.nvmlDeviceGetMemoryInfo(gpu)

    monitor = monitor_with(rig, nvmlDeviceGetMemoryInfo=memory)
    monitor._patient = False
    snapshot = [monitor.snapshot() for _ in range(3)][-1]
    stuck.set()
    assert fault in snapshot.warnings[0].lower() and snapshot.gpus[0].free_bytes is None
    assert snapshot.process(job.pid).gpu_bytes == 8 * MIB
    assert fault == "lost" or len(calls) == 1


def test_a_gpu_name_need_not_be_utf8(rig):
    snapshot = monitor_with(rig, nvmlDeviceGetName=lambda _: b"H100 \xf8".decode()).snapshot()
    assert snapshot.gpus[0].name == "H100 \ufffd"


def test_pids_of_another_namespace_are_matched_with_nobody(rig):
    job = rig.start()
    foreign = [
        type("Listed", (), {"pid": pid, "usedGpuMemory": MIB}) for pid in (os.getppid(), 1 << 30)
    ]
    monitor = monitor_with(rig, nvmlDeviceGetComputeRunningProcesses=lambda _: foreign)
    monitor._host = replace(monitor._host, pids=lambda: [job.pid, os.getppid()])
    snapshot = monitor.snapshot()
    assert [(each.pid, each.gpu_bytes) for each in snapshot.processes] == [(job.pid, None)]
    assert "--pid=host" in snapshot.warnings[0]


def test_a_process_may_exit_between_any_two_reads(rig, monkeypatch):
    survivor, read = rig.start(), procfs.read
    for fatal_read in range(1, 100):
        job, reads = rig.start(1), []

        def read_then_kill(pid, *rest, job=job, reads=reads, fatal_read=fatal_read):
            reads += [pid] * (pid == job.pid)
            if len(reads) == fatal_read:
                job.close()
            return read(pid, *rest)

        monkeypatch.setattr(procfs, "read", read_then_kill)
        assert Monitor(rig.host).snapshot().process(survivor.pid).state == "running"
        if len(reads) < fatal_read:
            break
    assert 5 < fatal_read < 99


def test_a_zombie_is_not_listed(rig):
    job = rig.start()
    assert rig.seen(job)
    os.kill(job.pid, signal.SIGKILL)
    eventually(lambda: procfs.stat(job.pid).dead)
    assert rig.seen(job) is None


def test_a_hung_proc_read_spoils_only_its_own_row(rig, monkeypatch):
    slow, fine, status, stuck = rig.start(), rig.start(), procfs.status, threading.Event()
    rig.monitor.snapshot()
    rig.monitor._patient = False
    monkeypatch.setattr(
        procfs, "status", lambda pid, *tid: (pid == slow.pid and stuck.wait(), status(pid, *tid))[1]
    )
    snapshot = rig.monitor.snapshot()
    stuck.set()
    assert "slow" in snapshot.process(slow.pid).problem and snapshot.process(slow.pid).state is None
    assert snapshot.process(fine.pid).state == "running"


def test_a_megabyte_command_line_is_cut_short():
    wait = "import sys; print(flush=True); sys.stdin.read()"
    words = [sys.executable, "-c", wait, *["x" * 100_000] * 10]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert len(procfs.command(process.pid)) == procfs.MAX_COMMAND_BYTES


HOSTILE = "[/x] [rank0] \x1b]0;own\x07\x1b[2J \u202egnp a\nb) S 1 \udcff"


def test_hostile_names_stay_text(rig):
    job = rig.start(title=HOSTILE)
    with open(f"/proc/self/task/{threading.get_native_id()}/comm", "r+b", 0) as name:
        before = name.read().strip()
        name.write(b"a) R 7 (\n\xff")
        own = procfs.stat(os.getpid(), threading.get_native_id())
        name.write(before)
    assert (own.parent, own.name) == (os.getppid(), "a) R 7 (\n\ufffd")
    cli("freeze", job.pid, "--note", HOSTILE)
    for output in (cli("list").stdout, cli("history").stdout, cli("history", "last").stdout):
        assert "[/x] [rank0]" in output and output.replace("\n", "").isprintable()
    assert listed(job.pid)["command"] == HOSTILE.replace("\udcff", "\ufffd")


def test_a_lock_is_noticed_where_wchan_cannot_be_read(rig, monkeypatch):
    monkeypatch.setattr(procfs, "wait_channel", lambda *_: None)
    monkeypatch.setattr("ckpttui.monitor.tracking._ASK_AGAIN_AFTER", 0.05)
    job = rig.start()
    eventually(lambda: rig.seen(job).state == "running")
    by_another_tool(job.pid, "lock")
    eventually(lambda: rig.seen(job).state == "locked", timeout=20)


def test_a_sharers_nvml_lists_other_programs_again_only_when_there_may_be_new_ones(rig):
    library, asked = SimulatedNvml(rig.simulation), []
    library.nvmlDeviceGetGraphicsRunningProcesses = lambda _: asked.append(1) or []
    nvml = Nvml(library)
    nvml.is_for_switches = True
    job = rig.start()
    nvml.gpus(), nvml.gpus()
    assert len(asked) == 1
    library.nvmlDeviceGetComputeRunningProcesses = lambda _: [
        SimpleNamespace(pid=job.pid, usedGpuMemory=1)
    ]
    nvml.gpus()
    assert len(asked) == 2


@pytest.mark.parametrize(
    ("before", "meanwhile", "state"),
    [([], "freeze", "checkpointed"), (["freeze"], "thaw", "running"), ([], "lock", "locked")],
)
def test_a_transition_that_overtakes_a_snapshot_is_seen_with_its_record(
    rig, monkeypatch, before, meanwhile, state
):
    job, ledger, monitor = rig.start(), rig.host.ledger, Monitor(rig.host)
    for command in before:
        cli(command, job.pid)
    earlier = ledger.records_of([job.pid])
    cli(meanwhile, job.pid)
    readings, records_of = [earlier], ledger.records_of
    monkeypatch.setattr(
        ledger, "records_of", lambda x: readings.pop() if readings else records_of(x)
    )
    seen = monitor.snapshot().process(job.pid)
    assert (seen.state, seen.ledger.record.goal) == (state, meanwhile)
