"""Real programs lose the GPU, and get it back with no operator."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from helpers import cli, cli_json, command, eventually, state

from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.monitor.wiring import open_host

from .programs import calling, stepping

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]

JAX_HEARTBEAT = 5.0


def restore_began_at(ledger, pid):
    """From the events that the worker shares with monitors, which keep the monotonic clock."""
    for path in ledger.directory.glob("ckpttui-events-*.jsonl"):
        for event in map(json.loads, path.read_text().splitlines()[1:]):
            if (event["type"], event.get("step"), event.get("pid")) == (
                "StepStarted",
                "restore",
                pid,
            ):
                return event["at"]
    pytest.fail("no restore was announced")


def result_of_two_steps(program):
    with stepping(program, steps=2) as job:
        return job.order("finish")


@pytest.mark.parametrize(("program", "rest"), [("jax", JAX_HEARTBEAT + 1.5), ("torch", 1)])
def test_an_idle_program_sleeps_until_its_next_step(program, rest, capsys):
    pytest.importorskip(program)
    ledger = open_host().ledger
    with ThreadPoolExecutor() as pool, ExitStack() as cleanup:
        untouched = pool.submit(result_of_two_steps, program)
        job = cleanup.enter_context(stepping(program))
        expected = untouched.result()
        cli("freeze", job.pid, "--wake")
        sleeper = ledger.records_of([job.pid])[job.pid].wake.owner
        ticks = procfs.stat(sleeper.pid).work.cpu_ticks
        time.sleep(rest)
        spent = (procfs.stat(sleeper.pid).work.cpu_ticks - ticks) / procfs.TICKS_PER_SECOND
        assert state(job.pid) == "checkpointed"
        with StatusPage.find(job.pid) as page:
            stepped = pool.submit(job.order, "step")
            held_at = eventually(lambda: page.read_guard().waiting_since, timeout=10) / 1e9
        stepped.result(timeout=20)
        eventually(lambda: not procfs.is_alive(sleeper), timeout=20)
        assert job.order("finish") == expected
    latency = restore_began_at(ledger, job.pid) - held_at
    with capsys.disabled():
        print(f"\n{program}: {latency * 1000:.1f} ms from the held call to the restore")
        print(f"{program}: {spent * 1000:.0f} ms of CPU in {rest} s asleep")
    notes = {each["goal"]: each["note"] for each in cli_json("history")["transitions"]}
    assert notes["thaw"] == f"{job.pid} had work"
    assert latency > 0


def test_lend_frees_the_gpu_for_its_command_and_gives_it_back():
    with calling() as job:
        script = ("sh", "-c", '"$@"; exit 7', "sh", *command("list", "--json"))
        during = json.loads(cli("lend", job.pid, "--", *script, code=7).stdout)["processes"]
        (lent,) = (each for each in during if each["pid"] == job.pid)
        assert (lent["state"], lent["nvidia_fds"]) == ("checkpointed", 0) and lent["lent_to"]
        assert state(job.pid) == "running"
        job.order("call", name="cuLaunchKernel")
        eventually(lambda: job.order("results") == {"cuLaunchKernel": 0}, timeout=10)
