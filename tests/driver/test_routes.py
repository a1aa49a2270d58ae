"""Both ways to the driver, against stand-ins and against imitators."""

import os
import signal
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, cli, cli_json, count, customised, eventually, listed, start_cli, state

from ckpttui.driver import Driver
from ckpttui.driver.libcuda import ApiDriver
from ckpttui.driver.peer import request_and_answer_fds
from ckpttui.driver.pipes import PipeDriver
from ckpttui.errors import DriverError, NoAnswer, ProcessGone
from ckpttui.host import procfs
from ckpttui.host.discovery import target_of
from ckpttui.model import DRIVER_STEPS, ProcessId, Route, Step, Target
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.workloads.child import Child


@pytest.fixture(params=["pipes", "api"])
def route(request, compile_c, monkeypatch):
    if request.param == "api":
        library = compile_c("libcuda_api.c", "libcuda.so.580.178.04", "-shared", "-fPIC")
        library.with_name("libcuda.so.1").symlink_to(library)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    return request.param


def test_a_thread_name_spells_two_fds():
    assert request_and_answer_fds("cuda00001400006") == (5, 6)
    assert request_and_answer_fds("cuda0004c400132") == (305, 306)


@pytest.mark.parametrize(
    ("version", "chosen"),
    [
        ("570.86", "api"),
        ("575.57", "pipes"),
        ("580.178", "pipes"),
        ("595.4", "pipes"),
        ("610.1", "api"),
    ],
)
def test_the_route_follows_the_targets_own_libcuda(make_rig, version, chosen):
    assert Driver(Route.AUTO).route_to(target_of(make_rig(driver=version).start().pid)) == chosen


@pytest.mark.parametrize("version", ["570.86", "610.1"])
def test_an_unknown_dialect_is_sent_nothing_by_any_route(make_rig, route, version):
    job = make_rig(driver=version).start()
    assert f"libcuda {version[:3]}" in cli("freeze", job.pid, "--driver", route, code=3).stderr
    report = job.order("report")
    assert (report["state"], report["queries"], report["steps"]) == ("running", 0, [])


def test_on_a_shared_pipe_nobody_takes_anothers_answer(make_rig):
    job = make_rig(driver="575.57.08").start()
    target, done = target_of(job.pid), threading.Event()

    def watch():
        while not done.is_set():
            state(job.pid)

    with ThreadPoolExecutor(2) as pool:
        watchers = [pool.submit(watch) for _ in range(2)]
        try:
            for _ in range(20):
                with pytest.raises(DriverError, match="wrong state"):
                    PipeDriver().perform(target, Step.UNLOCK, 1)
        finally:
            done.set()
        assert [each.result() for each in watchers] == [None, None]


def test_on_a_shared_pipe_a_dead_clients_answer_is_dropped(make_rig):
    job = make_rig(driver="575.57.08").start()
    requests = request_and_answer_fds(target_of(job.pid).service.name)[0]
    with open(f"/proc/{job.pid}/fd/{requests}", "wb") as pipe:
        pipe.write(struct.pack("<II", 1, 3).ljust(2064, b"\0"))  # an unlock, which gets 401
    assert state(job.pid) == "running"


def test_a_target_that_forks_and_execs_in_mid_step_ends_the_step(rig, route):
    on_signal = """
import os, signal, time
def replace_itself(*_):
    os.fork() or (os.read(0, 1), os._exit(0))
    os.execvp("sleep", ["sleep", "600"])
signal.signal(signal.SIGUSR1, replace_itself)
"""
    other, job = rig.start(), rig.start(wrapper=customised(on_signal))
    job.order("kernel", seconds=600)
    client = start_cli("freeze", other.pid, job.pid, "--timeout", "10m", "--driver", route)
    eventually(lambda: job.order("report")["steps"])
    os.kill(job.pid, signal.SIGUSR1)
    assert "exec" in client.communicate()[1] and client.returncode == 1
    assert state(other.pid) == "running"


def test_each_step_by_each_route(make_rig, route):
    job = make_rig(gpus=2).start()
    for step in DRIVER_STEPS:
        flags = ["--device-map", "0=1"] * (step is Step.RESTORE)
        assert (
            cli_json(step, job.pid, "--driver", route, *flags)["processes"][0]["state"]
            == step.after
        )
    assert job.order("report")["steps"] == list(DRIVER_STEPS)
    assert job.order("verify") and listed(job.pid)["gpus"] == [1]


def test_a_lock_carries_its_timeout(rig, route):
    job = rig.start()
    job.order("kernel", seconds=600)
    failure = cli("freeze", job.pid, "--timeout", "50ms", "--driver", route, code=1)
    assert "GPU work did not finish" in failure.stderr and "--timeout" in failure.stderr
    assert state(job.pid) == "running"


def test_clients_at_once_all_get_answers_and_leak_nothing(rig):
    job = rig.start()
    fds = count(job.pid, "fd")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(state, [job.pid] * 200)) == {"running"}
    eventually(lambda: count(job.pid, "fd") == fds)


def test_a_query_that_timed_out_is_finished_after_its_asker_has_gone(rig, route):
    job = rig.start()
    fds, target = count(job.pid, "fd"), target_of(job.pid)
    job.order("hang")
    # A hung stand-in looks idle until the first question reaches it.
    assert cli_json("list", "--driver", route)["processes"][0]["state"] is None
    with pytest.raises(NoAnswer, match="earlier question"):
        PipeDriver().state(target, deadline=0.05)
    job.order("resume")
    assert state(job.pid) == "running"
    eventually(lambda: count(job.pid, "fd") == fds)


def test_a_stopped_process_is_not_asked(rig):
    job = rig.start()
    target, fds = target_of(job.pid), count(job.pid, "fd")
    os.kill(job.pid, signal.SIGSTOP)
    eventually(lambda: procfs.service_thread(job.pid, target.service.tid).stopped)
    with pytest.raises(NoAnswer, match="stopped"):
        PipeDriver().state(target, deadline=5)
    os.kill(job.pid, signal.SIGCONT)
    assert job.order("report")["queries"] == 0 and count(job.pid, "fd") == fds


def test_a_reused_pid_is_not_spoken_to(rig):
    job = rig.start()
    now = target_of(job.pid)
    earlier = Target(ProcessId(job.pid, now.id.started - 1), now.service)
    with pytest.raises(ProcessGone):
        PipeDriver().perform(earlier, Step.LOCK, 1)
    assert job.order("report")["steps"] == []


@pytest.fixture
def imitate(tmp_path):
    victim = tmp_path / "victim"
    victim.write_text("precious")
    children = []

    def start(trick):
        spec = {"trick": trick, "victim": str(victim)}
        children.append(Child([sys.executable, ROOT / "tests/kit/imitator.py"], spec))
        return children[-1]

    yield start
    for child in children:
        assert child.order("anything") == "nothing but this"
        child.close()
    assert victim.read_text() == "precious"


@pytest.mark.parametrize("trick", ["file", "foreign pipe", "named pipe", "closed fd"])
def test_an_imitators_fds_are_never_written_to(imitate, route, trick):
    driver = PipeDriver() if route == "pipes" else ApiDriver()
    target = target_of(imitate(trick).pid)
    with pytest.raises(DriverError, match="not a pipe of its own"):
        driver.state(target, deadline=30)
    with pytest.raises(DriverError, match="not a pipe of its own"):
        driver.perform(target, Step.LOCK, 1)


@pytest.mark.parametrize(
    ("trick", "problem"),
    [
        ("offers a file", "not a pipe of its own"),
        ("nonsense", "not a pipe of its own"),
        ("half an answer", "answer"),
        ("unknown state", "state 77"),
    ],
)
def test_nonsense_is_listed_as_unknown_and_refused(imitate, trick, problem, monkeypatch):
    monkeypatch.delenv(SIMULATION_VARIABLE, raising=False)
    pid = imitate(trick).pid
    found = next(x for x in cli_json("list", "--driver", "pipes")["processes"] if x["pid"] == pid)
    assert found["state"] is None and problem in found["problem"]
    cli("freeze", pid, "--force", "--driver", "pipes", code=3)
