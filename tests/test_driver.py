"""Both ways to the driver, against stand-ins and against imitators."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, cli, cli_json, count, eventually, listed, state

from ckpttui.demo.child import Child
from ckpttui.demo.fleet import target_of
from ckpttui.driver import choose_driver
from ckpttui.driver.api import ApiDriver
from ckpttui.driver.peer import request_and_answer_fds
from ckpttui.driver.pipes import PipeDriver
from ckpttui.errors import DriverError, NoAnswer, ProcessGone
from ckpttui.host import procfs
from ckpttui.model import ProcessId, Route, Step, Target
from ckpttui.wiring import SIMULATION_VARIABLE


@pytest.fixture(params=["pipes", "api"])
def route(request, compile_c, monkeypatch):
    if request.param == "api":
        library = compile_c("libcuda_api.c", "libcuda.so.1", "-shared", "-fPIC")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    return request.param


def test_a_thread_name_spells_two_fds():
    assert request_and_answer_fds("cuda00001400006") == (5, 6)
    assert request_and_answer_fds("cuda0004c400132") == (305, 306)


@pytest.mark.parametrize(
    ("asked", "version", "chosen"),
    [
        ("auto", "580.178.04", "pipes"),
        ("auto", "570.86", "api"),
        ("auto", "590.44.01", "api"),
        ("api", "580.178.04", "api"),
        ("pipes", "590.44.01", "pipes"),
    ],
)
def test_the_pipes_are_chosen_only_on_the_known_branch(asked, version, chosen):
    assert choose_driver(Route(asked), version).route == chosen


def test_each_step_by_each_route(make_rig, route):
    job = make_rig(gpus=2).start()
    for step in Step:
        flags = ["--device-map", "0=1"] * (step is Step.RESTORE)
        assert (
            cli_json(step, job.pid, "--driver", route, *flags)["processes"][0]["state"]
            == step.after
        )
    assert job.order("report")["steps"] == list(Step)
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
        children.append(Child([sys.executable, ROOT / "tests/imitator.py"], spec))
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
