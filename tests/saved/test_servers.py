"""Saves what engines are made of, and brings many saves back on a host that holds few."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from helpers import cli, cli_json, command, eventually, listed, start_cli, state
from real_criu import Loadable, end, flip_a_bit
from sharers import claimed, parkable, sharing, write_config
from short_hosts import shorten

import ckpttui
from ckpttui.control import runner
from ckpttui.helper import library
from ckpttui.host import procfs
from ckpttui.model import Goal, Selection, State, resolve
from ckpttui.model.events import Outcome, Request
from ckpttui.saved import namespaces, tree
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("place")

# Like vLLM's front process, it tries io_uring, has counted the GPUs twice, and starts the worker.
FRONT = """
import asyncio, ctypes
front = socket.create_server(("127.0.0.1", 0))
ring = ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120))
if os.fork():
    nvml = ctypes.CDLL({nvml!r})
    nvml.nvmlInit_v2(), nvml.nvmlInit_v2()

    async def answer(reader, writer):
        writer.write(b"%d" % ctypes.c_int.in_dll(nvml, "openings").value)
        writer.close()

    async def serve():
        await (await asyncio.start_server(answer, sock=front)).serve_forever()

    asyncio.run(serve())
"""


@pytest.fixture
def engine(rig, compile_c):
    device = f'-DDEVICE="{rig.simulation.device_prefix}ctl"'
    nvml = compile_c("nvml_api.c", "libnvidia-ml.so.580.178.04", "-shared", "-fPIC", device)

    def start(*launcher):
        worker = Loadable(rig, FRONT.format(nvml=str(nvml)), launcher=launcher)
        port = worker.order("eval", code="front.getsockname()[1]")

        def openings():
            with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
                return int(client.makefile().read())

        front = procfs.stat(worker.pid).parent
        rig.cleanup.callback(end, front)
        assert openings() == 2
        return front, worker, openings

    return start


@contextmanager
def pid_taken(pid):
    """Starts a process of ours with exactly that pid."""
    code = """
import ctypes, struct, sys, time
pid = ctypes.c_int(int(sys.argv[1]))
arguments = struct.pack("11Q", *[0] * 4, 17, *[0] * 3, ctypes.addressof(pid), 1, 0)
made = ctypes.CDLL(None).syscall(435, arguments, len(arguments))
time.sleep(600) if made == 0 else sys.exit(made != pid.value)
"""
    subprocess.run([sys.executable, "-c", code, str(pid)], check=True)
    try:
        yield
        assert procfs.is_process(pid)
    finally:
        end(pid)


def workers_left_behind(sharer):
    """Whatever outlives its parent becomes a child of this process."""
    children = psutil.Process().children()
    return [x for x in children if x.pid != sharer.process.pid and procfs.is_process(x.pid)]


def load(*arguments):
    (process,) = cli_json("load", *arguments)["processes"]
    return process["pid"]


def saved(rig, place, title="stand-in", **options):
    child = Loadable(rig, title=title, **options)
    cli("save", child.pid, place, "--stop")
    end(child.pid)
    return child


def test_an_engine_that_run_started_is_saved_and_loaded_twice(engine, place):
    front, worker, openings = engine(*command("run", "--"))
    cli("save", front, place)
    assert openings() == 2 and worker.order("verify")
    for directory in (place, place.with_name("again")):
        end(front), end(worker.pid)
        assert load(directory) == worker.pid
        assert openings() == 2 and worker.order("verify")
        cli("save", front, place.with_name("again" if directory == place else "last"))


def test_without_run_the_refusal_names_it(engine, place):
    front, worker, _ = engine()
    has_ring = worker.order("eval", code="ring") >= 0  # a kernel may forbid it
    said = cli("save", front, place, code=3 if has_ring else 0).stderr
    assert ("Start it as: ckpttui run" in said) == has_ring


def test_a_save_that_fails_gives_the_front_process_its_nvml_back(rig, engine, place):
    front, worker, openings = engine(*command("run", "--"))
    worker.order("eval", code=f"os.open('{rig.simulation.device_prefix}ctl', os.O_RDONLY)")
    assert "even after the freeze" in cli("save", front, place, code=1).stderr
    assert openings() == 2 and worker.order("verify")


def test_a_child_that_was_forked_with_the_devices_is_refused_untouched(rig, place):
    child = Loadable(rig, "import time")
    forked = child.order("eval", code="os.fork() or time.sleep(600)")
    rig.cleanup.callback(lambda: [end(child.pid), end(forked)])
    assert "use the spawn start method" in cli("save", child.pid, place, code=3).stderr
    assert child.order("report")["steps"] == []


def test_a_save_outlasts_an_upgrade_of_the_helper(rig, place, tmp_path):
    installed = shutil.copy(library.PATH, tmp_path)
    child = saved(rig, place, environment=os.environ | {"CUDA_INJECTION64_PATH": installed})
    with open(installed, "wb") as file:
        file.write(b"another release")
    cli("load", place)
    assert child.order("verify") and listed(child.pid)["guarded"]
    cli("save", child.pid, place.with_name("again"), "--stop")
    end(child.pid)
    cli("load", place.with_name("again"))
    assert child.order("verify")


@pytest.mark.parametrize("flags", [os.O_RDWR, os.O_RDWR | os.O_NOCTTY])
def test_a_program_in_a_terminal_is_loaded_without_one(rig, place, flags):
    child = Loadable(rig, "import select; watcher = select.epoll()")
    for fd in (terminal := os.openpty()):
        rig.cleanup.callback(os.close, fd)
    opened = child.order("eval", code=f"os.open('{os.ttyname(terminal[1])}', {flags})")
    child.order("eval", code=f"[os.dup2({opened}, fd) for fd in range(3)]")

    child.order("eval", code="watcher.register(0)")
    assert "uses the terminal" in cli("save", child.pid, place, code=3).stderr
    child.order("eval", code="watcher.unregister(0)")
    cli("save", child.pid, place)
    assert child.order("verify")
    end(child.pid)
    said = cli("load", place).stderr
    assert child.order("verify")
    with open(said.partition("stdout goes to ")[2].splitlines()[0]) as output:
        assert output.read() == "ordered to verify\n"


def test_a_taken_pid_is_no_obstacle_to_a_load_or_to_the_next_save(engine, place):
    front, worker, openings = engine(*command("run", "--"))
    cli("save", front, place, "--stop")
    end(front), end(worker.pid)
    with pid_taken(worker.pid):
        pid = load(place)
        assert pid != worker.pid == worker.order("eval", code="os.getpid()")
        assert worker.order("eval", code="int(os.readlink('/proc/self'))") == worker.pid
        assert openings() == 2 and worker.order("verify") and listed(pid)["guarded"]
        assert "running already" in cli("load", place, code=3).stderr
        inside = tree.resident_bytes((worker.pid,), namespaces.of(pid))
        assert inside == pytest.approx(tree.resident_bytes((pid,)), rel=0.1)

        init = psutil.Process(namespaces.of(pid).init)
        cli("save", procfs.stat(pid).parent, place.with_name("again"), "--stop")
        eventually(lambda: init.status() == psutil.STATUS_ZOMBIE)
    assert load(place.with_name("again")) == worker.pid
    assert openings() == 2 and worker.order("verify")


def test_a_pid_that_is_taken_at_the_last_moment_is_none_either(rig, place, monkeypatch):
    child = saved(rig, place)
    monkeypatch.setattr("ckpttui.control.saving.restoring.is_any_pid_taken", lambda _: False)
    with pid_taken(child.pid):
        finished = runner.run(Request(Goal.LOAD, (), saved_in=str(place)), rig.host, lambda _: None)
        assert finished.outcome is Outcome.DONE, finished.error
        assert child.order("verify")


def test_three_that_are_loaded_asleep_answer_in_turn_on_a_card_that_holds_one(rig, tmp_path):
    places = [tmp_path / name for name in "abc"]
    servers = [saved(rig, each, f"server {each.name}", mib=150) for each in places]
    with sharing("--match", "server") as sharer, pid_taken(servers[1].pid):
        reports = cli_json("load", *places, "--wake")["loads"]
        assert [each["directory"] for each in reports] == [*map(str, places)]
        pids = [each["processes"][0]["pid"] for each in reports]
        for pid, server in zip(pids, servers, strict=True):
            assert server.order("report")["state"] == "checkpointed"  # it listens already
            assert procfs.status(pid).number("RssAnon") < 75 * MIB
            assert (listed(pid)["ram_bytes"], listed(pid)["disk_bytes"]) == (0, 150 * MIB)
        # The sharer takes them on, so no worker has to stay for each.
        eventually(lambda: not any(x.name() == "ckpttui" for x in workers_left_behind(sharer)))
        assert all(server.order("verify") for server in servers * 2)


def test_a_worker_that_is_restored_before_its_launcher_is_still_known_by_it(rig, place):
    slow_to_restore = "import time\nif os.fork(): ballast = b'x' * (300 << 20); time.sleep(600)\n"
    worker = Loadable(rig, slow_to_restore)
    rig.cleanup.callback(end, front := procfs.stat(worker.pid).parent)
    eventually(lambda: procfs.status(front).number("RssAnon") > 300 * MIB)
    cli("save", front, place, "--stop")
    end(front), end(worker.pid)
    watcher = rig.monitor.sibling()
    with start_cli("load", place, "--wake") as loading:
        while loading.poll() is None:
            watcher.snapshot()
    found = resolve(Selection(match=("ballast",), tree=True), watcher.snapshot(), os.getpid())
    assert found.pids == (worker.pid,)


def test_one_that_is_asleep_wakes_with_no_sharer_and_can_be_saved_again(rig, place):
    child = saved(rig, place, mib=48, zeros=0.5)
    ckpttui.load(place, wake=True)
    cli("save", child.pid, place.with_name("again"))
    shutil.rmtree(place)
    assert state(child.pid) is State.CHECKPOINTED and child.order("verify")
    end(child.pid)
    cli("load", place.with_name("again"))
    assert child.order("verify")


def test_the_journal_puts_the_freeze_of_a_shared_process_down_to_its_save(rig, place):
    child = Loadable(rig)
    with sharing(child.pid) as sharer:
        claimed(rig, child)
        cli("save", child.pid, place)
        sharer.await_status("awake", child.pid)
        assert sharer.stop() == 0 and "by hand" not in sharer.said()
    reasons = {x["reason"] for x in cli_json("log")["events"] if x["kind"] == "freeze"}
    assert reasons <= {"it was frozen for a save"}


def test_one_bad_directory_does_not_stop_the_others(rig, place):
    child = saved(rig, place)
    said = cli("load", place.with_name("missing"), place, code=1)
    assert "missing" in said.stderr and f"{child.pid} running" in said.stdout


def test_ctrl_c_stops_the_loads_that_have_not_begun(rig, tmp_path):
    first, second = saved(rig, tmp_path / "a", mib=60), saved(rig, tmp_path / "b")
    rig.start(200, zeros=1)
    loading = start_cli("load", tmp_path / "a", tmp_path / "b", "--wait", "--json")
    assert any("Cancel with" in line for line in loading.stderr)
    loading.send_signal(signal.SIGINT)
    output, errors = loading.communicate()
    assert loading.returncode == 1 and f"{tmp_path / 'b'} is not loaded" in errors
    assert len(json.loads(output)["loads"]) == 1
    assert rig.seen(first) and not rig.seen(second)


@pytest.mark.parametrize("kind", ["image", "parked"])
def test_damaged_gpu_data_never_runs(rig, place, kind):
    child = parkable(Loadable(rig, mib=66))
    cli("park" if kind == "parked" else "freeze", child.pid)
    cli("save", child.pid, place, "--stop")
    end(child.pid)
    file = place / f"gpu-{child.pid}-{kind}"
    flip_a_bit(file, 40 * MIB)
    assert "GPU data does not match" in cli("load", place, "--force", code=3).stderr
    eventually(lambda: not procfs.is_process(child.pid))
    end(child.pid)

    cli("load", place, "--wake")
    with pytest.raises((json.JSONDecodeError, ConnectionError)):
        child.order("verify")
    eventually(lambda: not procfs.is_process(child.pid))
    end(child.pid)
    flip_a_bit(file, 40 * MIB)
    cli("load", place)
    assert child.order("verify")


def test_damage_does_not_end_the_process_that_was_saved(rig, place):
    child = Loadable(rig, mib=48)
    cli("freeze", child.pid)
    cli("save", child.pid, place)
    flip_a_bit(file := place / f"gpu-{child.pid}-image", 0)
    assert "The process is alive" in cli("thaw", child.pid, code=1).stderr
    flip_a_bit(file, 0)
    eventually(lambda: listed(child.pid)["state"] == "locked")
    cli("thaw", child.pid)
    assert child.order("verify")


def test_a_save_needs_no_host_memory_for_zeros(rig, place, monkeypatch, tmp_path):
    write_config("spill_directory = false")
    child = parkable(Loadable(rig, mib=202, zeros=0.85))
    shorten(monkeypatch, tmp_path, [child.pid], 80)
    assert "parked first" in cli("save", child.pid, place.with_name("first")).stderr
    assert not listed(child.pid)["parked"] and child.order("verify")
    assert "parked first" in cli("save", child.pid, place, "--stop").stderr
    end(child.pid)
    monkeypatch.delenv("PYTHONPATH")
    cli("load", place)
    assert not listed(child.pid)["parked"] and child.order("verify")


def test_a_parked_one_with_its_copy_on_disk_is_saved_and_the_save_outlasts_its_thaw(rig, place):
    child = parkable(Loadable(rig, mib=66))
    cli("park", child.pid)
    cli("save", child.pid, place.with_name("first"))
    assert listed(child.pid)["disk_bytes"] >= 64 * MIB
    cli("save", child.pid, place)
    cli("thaw", child.pid)
    assert child.order("verify")
    for directory in (place, place.with_name("first")):
        end(child.pid)
        cli("load", directory)
        assert child.order("verify")
