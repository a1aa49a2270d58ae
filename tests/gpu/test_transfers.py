import asyncio
import sys
from contextlib import asynccontextmanager

import psutil
import pytest
from confinement import HARMLESS_RULES, becoming, filtering
from helpers import (
    ROOT,
    boosted,
    by_another_tool,
    cli,
    cli_json,
    command,
    count,
    eventually,
    listed,
    plotted,
    state,
)
from pictures import until
from screens import confirm, headless

from ckpttui.host import procfs
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import open_host
from ckpttui.settings.config import Config
from ckpttui.support.text import GIB, MIB
from ckpttui.tui.app import MonitorApp
from ckpttui.tui.base import Appearance

from .programs import assert_same_as_untouched, training, workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]


def plotted_share(timeline):
    (step_record,) = (step_record for step_record in timeline.step_records if step_record.copies)
    direction = "to_gpu" if step_record.step == "restore" else "to_host"
    return plotted(timeline, direction, 0.02) / step_record.started.image_bytes


@asynccontextmanager
async def selecting(pid, config):
    host = open_host()
    async with MonitorApp(Monitor(host), host, config, Appearance()).run_test(
        size=(120, 32)
    ) as pilot:
        await until(pilot, str(pid))
        await pilot.press("slash", *str(pid), "enter")
        await until(pilot, lambda: pilot.app.main.overview.selected.pid == pid)
        yield pilot


@headless
async def test_the_tui_freezes_and_thaws_a_training_loop_stock_and_boosted(pytorch):
    async def act(key, boost, wanted):
        def arrived():
            return pilot.app.main.overview.selected.state == wanted and not memory.running

        await pilot.press(key, *["b"] * (not boost))
        await confirm(pilot, after=arrived)
        timeline = memory.timeline_for(trainer.pid)
        print(wanted, boost, *timeline.step_records, f"plotted {plotted_share(timeline):.3f}")
        assert timeline.boosted == boost
        assert 0.85 < plotted_share(timeline) < 1.15

    def await_a_training_step():
        before = trainer.order("steps")["steps"]
        eventually(lambda: trainer.order("steps")["steps"] > before)

    with training(ballast_gib=4) as trainer:
        async with selecting(trainer.pid, Config()) as pilot:
            memory = pilot.app.memory
            for boost in (False, True):
                await act("f", boost, "checkpointed")
                await act("r", boost, "running")
                await_a_training_step()
        assert_same_as_untouched(trainer, ballast_gib=4)


@headless
async def test_another_tools_transfers_are_plotted_and_idle_processes_left_alone():
    with workload(4) as job:
        async with selecting(job.pid, Config(refresh=0.2)) as pilot:
            app = pilot.app
            tid = app.main.overview.selected.service.tid
            await asyncio.sleep(0.5)
            woken = procfs.status(job.pid, tid).number("voluntary_ctxt_switches")
            await asyncio.sleep(1.5)
            assert procfs.status(job.pid, tid).number("voluntary_ctxt_switches") == woken
            for steps, wanted in (
                (("lock", "checkpoint"), "frozen"),
                (("restore", "unlock"), "thawed"),
            ):
                await asyncio.to_thread(by_another_tool, job.pid, *steps)
                await until(pilot, f"was {wanted} by another tool")
                await until(pilot, lambda: not app.memory.running)
                timeline = app.memory.timeline_for(job.pid)
                print(*timeline.step_records, f"plotted {plotted_share(timeline):.3f}")
                assert timeline.step_records[0].step in steps
                assert 0.7 < plotted_share(timeline) < 1.15
        assert job.order("verify")


@pytest.mark.parametrize("route", ["pipes", "api"])
def test_single_steps_by_either_route(route, nvml):
    with workload(0.25) as job:
        fds = count(job.pid, "fd")
        for _ in range(3):
            assert cli("--get-state", "--pid", job.pid, "--driver", route).stdout == "running\n"
        eventually(lambda: count(job.pid, "fd") == fds)
        for step in ("lock", "checkpoint"):
            cli(step, job.pid, "--driver", route)
        frozen = listed(job.pid)
        assert (frozen["state"], frozen["nvidia_fds"], frozen["nvidia_vmas"]) == (
            "checkpointed",
            0,
            0,
        )
        assert frozen["frozen_by"] and not frozen["frozen_bytes_estimated"] and not frozen["alarm"]
        identity = ["--device-map", "0=0"] * (len(nvml.gpus()) == 1)
        cli("restore", job.pid, "--driver", route, *identity)
        assert listed(job.pid)["alarm"] == "left locked"
        cli("--action", "unlock", "--pid", job.pid, "--driver", route)
        assert job.order("verify")


def test_the_verifier_notices_one_wrong_word():
    with workload(0.25) as job:
        job.order("spoil", offset=100 * MIB + 4)
        assert not job.order("verify")


def test_boost_and_other_tools_take_over_from_each_other():
    with workload(2) as job:
        by_another_tool(job.pid, "lock", "checkpoint")
        estimate = listed(job.pid)
        assert estimate["frozen_bytes_estimated"] and 2 * GIB < estimate["frozen_bytes"] < 3 * GIB
        inferred = cli_json("image", "map", job.pid)
        assert inferred["doubt"] and inferred["pages"]["dense"] * 4096 >= 2 * GIB - MIB
        assert boosted("thaw", job.pid, "--boost")
        assert job.order("verify")
        cli("freeze", job.pid, "--keep-image")
        exact = cli_json("image", "map", job.pid)
        print("inferred", inferred["image_bytes"], "exact", exact["image_bytes"])
        assert not exact["doubt"] and abs(inferred["image_bytes"] - exact["image_bytes"]) < 32 * MIB
        by_another_tool(job.pid, "restore", "unlock")
        assert job.order("verify")
        assert listed(job.pid)["prepared_bytes"] > 2 * GIB
        assert "prepare" not in [step["step"] for step in cli_json("freeze", job.pid)["steps"]]
        cli("thaw", job.pid)
        assert job.order("verify")
        cli("release", job.pid)
        eventually(lambda: listed(job.pid)["rss_anon_bytes"] < 256 * MIB)


def test_a_record_outlasts_polling_but_not_another_tools_cycle():
    with workload(0.0625) as job:
        cli("freeze", job.pid, "--keep-image")
        tid = listed(job.pid)["service_tid"]
        work = [procfs.stat(job.pid, tid).work]
        for _ in range(5000):
            state(job.pid)
        work.append(procfs.stat(job.pid, tid).work)
        polled = listed(job.pid)
        by_another_tool(job.pid, "restore", "unlock", "lock", "checkpoint")
        print("frozen, polled, cycled:", *work, procfs.stat(job.pid, tid).work)
        assert polled["frozen_by"] and not listed(job.pid)["frozen_by"]


def test_run_puts_boost_in_a_programs_children():
    with workload(1, wrapper=[*command("run", "--"), "sh", "-c", '"$@"; true', "sh"]) as job:
        assert listed(job.pid)["boosted"]
        assert boosted("freeze", job.pid)
        cli("thaw", job.pid)
        assert job.order("verify")


def test_boost_reaches_a_confined_process_of_another_user(namespaces):
    confined = f"""
import ctypes, subprocess
from ckpttui.workloads import pattern
ctypes.CDLL("libcuda.so.1")
subprocess.run(["mount", "-t", "tmpfs", "none", "{ROOT / "ckpttui"}"], check=True)
{filtering(HARMLESS_RULES)}
{becoming(54321)}
pattern.main()
"""
    apart = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    with workload(1, wrapper=[*apart, sys.executable, "-c", confined]) as job:
        (inside,) = psutil.Process(job.process.pid).children()
        try:
            seen = listed(inside.pid)
            assert (job.pid, seen["user"], seen["state"]) == (1, "54321", "running")
            assert seen["gpu_bytes"] > GIB
            assert boosted("freeze", inside.pid, "--boost") and boosted("thaw", inside.pid)
            assert job.order("verify")
        finally:
            inside.kill()  # a change of user cancels --kill-child


def test_tracing_counts_the_drivers_ioctls_without_boosting():
    with workload(0.25) as job:
        for goal in ("freeze", "thaw"):
            output = cli(goal, job.pid, "--trace", "--no-boost").stdout
            print(output)
            assert all(
                name in output for name in ("RM_CONTROL", "RM_ALLOC", "UVM", "NV_ESC", "image m")
            )
        assert not listed(job.pid)["boosted"]
        assert job.order("verify")
        print(cli("doctor", job.pid).stdout)


def test_the_tour():
    output = cli("tour", "--no-pause").stdout
    print(output)
    assert "SIMULATED" not in output and "NVIDIA fds 0, NVIDIA VMAs 0" in output
    assert "The counter holds 424243" in output and "The ping woke it" in output
    assert "success, running" in output and "CUresult 600" in output and "RM_CONTROL" in output
    assert "Nothing has changed, so the second copies" in output
