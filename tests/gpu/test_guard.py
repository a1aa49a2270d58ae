"""Real programs, frozen at ckpttui's defaults while they go on calling CUDA."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from helpers import (
    boosted,
    by_another_tool,
    cli,
    cli_json,
    eventually,
    listed,
    side_by_side,
    state,
    toggle,
)

from ckpttui.control.runner import run
from ckpttui.helper.attach import attach
from ckpttui.helper.status import Option
from ckpttui.host import procfs
from ckpttui.host.discovery import read_threads, target_of
from ckpttui.model import Goal
from ckpttui.model.events import Request
from ckpttui.monitor.wiring import open_host
from ckpttui.workloads.child import Child

from .programs import (
    HERE,
    assert_holds_little_more_than_its_data,
    assert_same_as_untouched,
    assert_same_steps_as_untouched,
    calling,
    serving,
    stepping,
    training,
)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

ANSWERED = """cuCtxSynchronize cuStreamSynchronize cuStreamQuery cuEventQuery cuEventSynchronize
    cuCtxSetCurrent cuCtxGetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuCtxGetDevice
    cuDeviceGetCount cuDevicePrimaryCtxGetState cuPointerGetAttribute cuStreamIsCapturing
    cuStreamGetCaptureInfo_v2 cuStreamWaitEvent cuThreadExchangeStreamCaptureMode
    cuDriverGetVersion cuGetErrorName cuGetErrorString cuGetProcAddress_v2"""
HELD = """cuEventElapsedTime cuMemGetInfo_v2 cuDeviceGetAttribute cuDeviceGetName cuLaunchKernel
    cuMemcpyDtoH_v2 cuMemAlloc_v2 cuMemFree_v2 cuStreamCreate cuStreamDestroy_v2 cuEventCreate
    cuEventDestroy_v2 cuEventRecord"""
TIGHT_LOOPS = [
    ["cuLaunchKernel", "cuEventRecord", "cuEventSynchronize"],
    ["cuLaunchKernel", "cuStreamSynchronize"],
    ["cuCtxSynchronize"],
    ["cuStreamQuery", "cuEventQuery"],
    ["cuCtxSetCurrent", "cuStreamIsCapturing", "cuPointerGetAttribute", "cuCtxGetDevice"],
]


@contextmanager
def frozen(pid):
    assert boosted("freeze", pid) and listed(pid)["guarded"]
    yield
    assert boosted("thaw", pid, "--wait")


def await_waiting(pid):
    eventually(lambda: listed(pid)["waiting_seconds"] is not None)


def test_every_call_is_answered_or_held_while_frozen():
    with calling() as job:
        with frozen(job.pid):
            for name in ANSWERED.split():
                job.order("call", name=name)
            eventually(lambda: job.order("results") == dict.fromkeys(ANSWERED.split(), 0))
            assert listed(job.pid)["waiting"] is False
            for name in HELD.split():
                job.order("call", name=name)
            await_waiting(job.pid)
            assert set(job.order("results")) == set(ANSWERED.split())
        eventually(lambda: job.order("results") == dict.fromkeys(f"{ANSWERED} {HELD}".split(), 0))


def test_without_the_guard_a_launch_shows_as_waiting_and_a_query_kills():
    with calling() as job:
        assert "guard" in cli("freeze", job.pid, "--no-guard", "--no-boost").stderr
        assert listed(job.pid)["waiting"] is False
        job.order("call", name="cuLaunchKernel")
        await_waiting(job.pid)
        print('{"do": "call", "name": "cuStreamQuery"}', file=job.process.stdin, flush=True)
        assert job.process.wait() == -signal.SIGSEGV
        assert "died while frozen" in cli("thaw", job.pid, code=3).stderr


def test_a_process_that_another_tool_froze_can_still_be_guarded():
    with calling() as job:
        by_another_tool(job.pid, "lock", "checkpoint")
        job.order("call", name="cuLaunchKernel")
        cli("freeze", job.pid)
        job.order("call", name="cuStreamQuery")
        eventually(lambda: job.order("results") == {"cuStreamQuery": 0})
        assert listed(job.pid)["guarded"] and listed(job.pid)["waiting"]
        toggle(job.pid)
        assert job.order("finish")["kernels run"] == 1


def test_ten_jax_processes_outlive_long_freezes():
    pytest.importorskip("jax")

    def try_one(number):
        busy = number % 2 == 1
        with stepping("jax", busy=busy) as job:
            assert "JAX" in cli("freeze", job.pid, "--no-guard", code=3).stderr
            with frozen(job.pid):
                time.sleep(12 + number)
                assert listed(job.pid)["waiting"] is busy
            job.order("step") if not busy else time.sleep(0.5)
            assert_same_steps_as_untouched(job, "jax")

    side_by_side(try_one, range(10))


def test_a_thousand_cycles_under_tight_loops():
    """Each program is attached afresh. Then other tools drive, which the guard must follow."""
    cycles, lanes = 25, 5

    def try_one(number):
        with calling(loops=TIGHT_LOOPS) as job:
            with attach(target_of(job.pid)) as page:
                page.write(options=Option.GUARD | Option.ALL_SPEEDUPS, cpu_limit=2)
            state(job.pid)
            for cycle in range(cycles):
                if (number + cycle) % 3:
                    by_another_tool(job.pid, "lock", "checkpoint", "restore", "unlock")
                else:
                    assert [toggle(job.pid), toggle(job.pid)] == ["checkpointed", "running"]
                time.sleep(0.005)
            result = job.order("finish")
        assert set(result["calls"]) == {name for loop in TIGHT_LOOPS for name in loop}
        assert result["kernels run"] == result["calls"]["cuLaunchKernel"]
        print(f"program {number}: {cycles} cycles, {sum(result['calls'].values())} calls")

    total = int(os.environ.get("CKPTTUI_TEST_CYCLES", 1000))
    with ThreadPoolExecutor(lanes) as pool:
        list(pool.map(try_one, range(total // cycles)))


@pytest.mark.parametrize("program", ["torch", "graph", "cupy"])
def test_a_busy_program_gets_the_result_of_an_untouched_run(program):
    pytest.importorskip("cupy" if program == "cupy" else "torch")
    with stepping(program, busy=True) as job:
        for _ in range(5):
            with frozen(job.pid):
                await_waiting(job.pid)
        assert_same_steps_as_untouched(job, program)


def test_training_with_a_pinned_data_loader(pytorch):
    with training(workers=2) as trainer:
        for _ in range(5):
            with frozen(trainer.pid):
                await_waiting(trainer.pid)
        assert_same_as_untouched(trainer, workers=2)


def test_an_all_reduce_that_comes_while_frozen(pytorch):
    with Child([sys.executable, HERE / "nccl_rank.py"], None) as rank, ThreadPoolExecutor() as pool:
        with frozen(rank.pid):
            time.sleep(2)
            assert listed(rank.pid)["waiting"] is False
            answer = pool.submit(rank.order, "sum")
            await_waiting(rank.pid)
        assert answer.result() == 1024


def test_a_notebook_cell_that_comes_while_frozen(pytorch):
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel()
    with ExitStack() as cleanup:
        cleanup.callback(manager.shutdown_kernel, now=True)
        cleanup.callback(client.stop_channels)
        client.execute("import torch; x = torch.arange(1000, device='cuda')", reply=True)
        pid = manager.provisioner.pid
        with frozen(pid):
            assert client.execute("y = 1", reply=True)["content"]["status"] == "ok"
            assert listed(pid)["waiting"] is False
            client.execute("torch.cuda.synchronize(); assert x.sum().item() == 499500")
            await_waiting(pid)
        assert client.get_shell_msg(timeout=60)["content"]["status"] == "ok"


def test_a_request_that_reaches_a_frozen_server(pytorch, tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("uvicorn")
    with serving(tmp_path / "model") as (pid, ask), ThreadPoolExecutor() as pool:
        untouched = ask("w5 w6 w7")
        with frozen(pid):
            assert listed(pid)["waiting"] is False
            answer = pool.submit(ask, "w5 w6 w7")
            await_waiting(pid)
        assert untouched and answer.result() == untouched
        with frozen(pid):
            assert_holds_little_more_than_its_data(pid, "transformers serve")


def test_a_profiler_started_while_frozen_waits_and_then_works(pytorch):
    with stepping("torch") as job, ThreadPoolExecutor() as pool:
        with frozen(job.pid):
            started = pool.submit(job.order, "profile")
            await_waiting(job.pid)
        started.result()
        job.order("step")
        assert "profiler" in cli("freeze", job.pid, code=1).stderr
        job.order("step")
        assert job.order("end profile")["launches"] > 0
        assert_same_steps_as_untouched(job, "torch")


@contextmanager
def python(code, **environment):
    script = f"import ctypes\n{code}\nprint(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | environment, **pipes
    ) as job:
        try:
            job.stdout.readline()
            yield job
        finally:
            job.kill()


INIT = "ctypes.CDLL('libcuda.so.1').cuInit(0)"


@pytest.mark.parametrize("before", ["", "import pynvml; pynvml.nvmlInit(); "])
def test_a_process_whose_init_failed_gets_no_step(before):
    with python(before + INIT, CUDA_VISIBLE_DEVICES="") as job:
        assert "no GPU" in cli("freeze", job.pid, "--force", code=3).stderr
        cli("--action", "lock", "--pid", job.pid, code=1)
        assert job.pid not in [each["pid"] for each in cli_json("list")["processes"]]
        assert job.poll() is None


def test_a_monitor_that_polls_nvml_is_not_taken_for_a_cuda_process():
    polls = "from pynvml import *; nvmlInit(); gpu = nvmlDeviceGetHandleByIndex(0); "
    polls += "nvmlDeviceGetUtilizationRates(gpu), nvmlDeviceGetPowerUsage(gpu), "
    with python(polls + "nvmlDeviceGetTemperature(gpu, 0)") as job:
        print([each for each in procfs.mappings(job.pid) if each.path.startswith("/dev/nvidia")])
        assert job.pid not in [each["pid"] for each in cli_json("list")["processes"]]
        assert "no GPU" in cli("freeze", job.pid, "--force", code=3).stderr


def test_a_heap_is_not_taken_for_an_image():
    with python(f"heap = b'x' * (600 << 20); {INIT}") as job:
        by_another_tool(job.pid, "lock", "checkpoint")
        assert listed(job.pid)["frozen_bytes"] == 0
        assert "no image" in cli("image", "map", job.pid, code=3).stderr
        assert "MiB" not in cli("thaw", job.pid).stdout


def test_programs_that_are_just_starting(pytorch):
    """From the moment that each has a service thread, which is early in its cuInit."""

    def try_one(delay):
        script = "import torch; print(torch.ones(9, device='cuda').sum().item()); input()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        host, outcomes = open_host(), Counter()
        with subprocess.Popen([sys.executable, "-uc", script], **pipes) as job:
            try:
                eventually(lambda: read_threads(job.pid).service_tid)
                time.sleep(delay)
                while outcomes["done"] < 3 and job.poll() is None:
                    frozen = run(Request(Goal.FREEZE, (job.pid,)), host, lambda _: None)
                    outcomes[frozen.outcome.value] += 1
                    run(Request(Goal.THAW, (job.pid,), wait=True), host, lambda _: None)
                assert job.stdout.readline() == "9.0\n"
                return dict(outcomes)
            finally:
                job.kill()

    print(side_by_side(try_one, [0, 0, 0.05, 0.1, 0.2, 0.4]))
