"""The guard, on stand-ins whose libcuda kills a checkpointed process as the real one does."""

import errno
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import (
    boosted,
    by_another_tool,
    cli,
    command,
    customised,
    eventually,
    listed,
    start_cli,
    state,
    toggle,
    with_libcuda,
)

import ckpttui
from ckpttui.control.runner import run
from ckpttui.driver.pipes import PipeDriver
from ckpttui.errors import DriverError
from ckpttui.helper import library
from ckpttui.helper.attach import attach
from ckpttui.helper.status import Option
from ckpttui.host import procfs
from ckpttui.host.discovery import target_of
from ckpttui.model import DRIVER_STEPS, Goal, Step
from ckpttui.model.events import Outcome, Request, Verdict

pytestmark = pytest.mark.usefixtures("helper_built")

HEARTBEAT = ["cuCtxSetCurrent", "cuStreamIsCapturing", "cuStreamQuery"]
LIBCUDA = """
import ctypes, os, signal, threading
from ckpttui.demo.imitation import STAND_IN_LIBCUDA
libcuda = ctypes.CDLL(str(STAND_IN_LIBCUDA))
"""


def on_signal(code):
    """A wrapper whose stand-in evaluates `code` on its main thread when it gets SIGUSR1."""
    return customised(f"{LIBCUDA}\nsignal.signal(signal.SIGUSR1, lambda *_: {code})")


def guard(pid):
    with attach(target_of(pid)) as page:
        page.write(options=Option.GUARD)
    state(pid)


def calls_made(job, name):
    return sum(job.order("results").get(name, {}).values())


def await_more_calls(job, name):
    before = calls_made(job, name)
    eventually(lambda: calls_made(job, name) > before + 1)


def has_helper(pid):
    return any("ckpttui-boost" in each.path for each in procfs.mappings(pid))


@pytest.fixture
def jax(tmp_path):
    """A wrapper that makes a stand-in look like a JAX process."""
    plugin = tmp_path / "xla_cuda_plugin.so"
    plugin.write_bytes(b"x")
    return customised(
        f"import mmap; file = open('{plugin}'); plugin = mmap.mmap(file.fileno(), 0, prot=1)"
    )


def test_without_the_guard_a_heartbeat_kills_and_ckpttui_says_why(rig):
    job = rig.start()
    assert cli("freeze", job.pid, "--no-guard").stderr.count("warning:") == 1
    assert listed(job.pid)["guarded"] is False
    print(json.dumps({"do": "call", "name": "cuStreamQuery"}), file=job.process.stdin, flush=True)
    assert job.process.wait() == -signal.SIGSEGV
    for told in (cli("thaw", job.pid, code=3).stderr, cli("list").stderr):
        assert f"{job.pid} died while frozen" in told and "without the guard" in told


def test_a_guarded_process_that_dies_is_not_blamed_on_a_cuda_call(rig):
    job = rig.start()
    cli("freeze", job.pid)
    job.close()
    told = cli("list").stderr
    assert "died while frozen" in told and "killed" in told and "CUDA call" not in told


def test_a_heartbeat_is_answered_and_is_not_waiting(rig):
    job = rig.start()
    job.order("keep calling", names=HEARTBEAT, interval=0.001)
    assert boosted("freeze", job.pid)
    await_more_calls(job, "cuStreamQuery")
    seen = listed(job.pid)
    assert (seen["guarded"], seen["waiting"], seen["waiting_seconds"]) == (True, False, None)
    cli("thaw", job.pid)
    assert {name: list(codes) for name, codes in job.order("results").items()} == {
        name: ["0"] for name in HEARTBEAT
    }


@pytest.mark.parametrize(
    "name",
    [
        "cuLaunchKernel",
        "cuParamSetf",
        "cuMemGetInfo_v2",
        "cuEventElapsedTime",
        "cuInventedNextYear",
    ],
)
def test_other_calls_wait_in_sight_and_then_go_on_with_their_arguments(rig, name):
    job = rig.start()
    cli("freeze", job.pid)
    job.order("keep calling", names=[name], interval=0.01)
    first = eventually(lambda: listed(job.pid)["waiting_seconds"])
    assert first < listed(job.pid)["waiting_seconds"] < 100 and not calls_made(job, name)
    cli("thaw", job.pid)
    await_more_calls(job, name)
    assert list(job.order("results")[name]) == ["0"] and listed(job.pid)["waiting"] is False


def test_waiting_shows_in_the_list_and_the_metrics(rig):
    job = rig.start()
    job.order("keep calling", names=["cuLaunchKernel"], interval=0.001)
    cli("freeze", job.pid)
    assert " waiting " in cli("list").stdout
    metrics = cli("metrics", "--once").stdout
    assert f'ckpttui_process_waiting_seconds{{pid="{job.pid}"' in metrics
    assert (
        f'ckpttui_process_guarded{{pid="{job.pid}",user="{listed(job.pid)["user"]}"}} 1.0'
        in metrics
    )


def test_an_unguarded_wait_is_read_from_proc_or_is_unknown(rig, monkeypatch):
    job = rig.start()
    by_another_tool(job.pid, "lock", "checkpoint")
    assert listed(job.pid)["waiting"] is False
    job.order("keep calling", names=["cuLaunchKernel"], interval=1)
    eventually(lambda: listed(job.pid)["waiting"])
    readable = procfs.read

    def read(pid, name, *more):
        if name.endswith("/syscall"):
            raise PermissionError
        return readable(pid, name, *more)

    monkeypatch.setattr(procfs, "read", read)
    assert rig.seen(job).waiting is None


@pytest.mark.parametrize("driver", ["580.178.04", "575.57.08"])
def test_once_in_it_follows_any_tool_through_tight_loops(make_rig, driver):
    job = make_rig(driver=driver).start(2)
    loops = [["cuStreamQuery"], ["cuCtxSynchronize"], ["cuLaunchKernel", "cuEventElapsedTime"]]
    for names in loops:
        job.order("keep calling", names=names, interval=0)
    guard(job.pid)
    for _ in range(10):
        by_another_tool(job.pid, *DRIVER_STEPS)
        if driver.startswith("580"):
            assert [toggle(job.pid), toggle(job.pid)] == ["checkpointed", "running"]
    await_more_calls(job, "cuLaunchKernel")
    assert all(list(codes) == ["0"] for codes in job.order("results").values())


@pytest.mark.parametrize("step", ["lock", "checkpoint"])
def test_a_failed_step_leaves_no_call_held(rig, step):
    job = rig.start()
    job.order("keep calling", names=["cuLaunchKernel"], interval=0.001)
    job.order("fail", step=step, code=999)
    cli("freeze", job.pid, code=1)
    await_more_calls(job, "cuLaunchKernel")


def test_a_killed_runner_leaves_no_call_held_once_its_lock_times_out(rig):
    job = rig.start()
    job.order("keep calling", names=["cuLaunchKernel"], interval=0.001)
    job.order("kernel", seconds=600)
    client = start_cli("freeze", job.pid, "--timeout", "2s")
    eventually(lambda: job.order("report")["steps"])
    os.kill(rig.seen(job).ledger.record.runner.pid, signal.SIGKILL)
    client.communicate()
    await_more_calls(job, "cuLaunchKernel")


def test_a_lock_is_called_off_while_work_is_still_inside_the_driver(rig):
    job = rig.start()
    guard(job.pid)
    job.order("kernel", seconds=600)
    job.order("keep calling", names=["cuLaunchKernel", "cuMemcpyDtoH_v2"], interval=0)
    eventually(lambda: calls_made(job, "cuLaunchKernel"))
    with pytest.raises(DriverError, match="lock timed out"):
        PipeDriver().perform(target_of(job.pid), Step.LOCK, 0.05)
    assert job.order("report")["steps"] == [] and job.order("call", name="cuLaunchKernel") == 0


@pytest.mark.parametrize("attached", ["before", "after"])
def test_a_checkpoint_waits_for_a_synchronisation_that_sleeps_in_the_driver(rig, attached):
    slow = f"{LIBCUDA}\nlibcuda.standin_set_wakes_after(ctypes.c_uint64(200_000_000))"
    job = rig.start(1, wrapper=customised(slow))
    if attached == "before":
        guard(job.pid)
    # It ends just after the caller's third look, so the caller sleeps through most of the freeze.
    job.order("kernel", seconds=0.45)
    job.order("keep calling", names=["cuCtxSetCurrent", "cuCtxSynchronize"], interval=0)
    eventually(lambda: calls_made(job, "cuCtxSetCurrent"))
    guard(job.pid)
    by_another_tool(job.pid, "lock", "checkpoint")
    await_more_calls(job, "cuCtxSynchronize")


def test_freezing_what_another_tool_froze_adds_the_guard(rig):
    job = rig.start()
    by_another_tool(job.pid, "lock", "checkpoint")
    cli("freeze", job.pid)
    assert listed(job.pid)["guarded"] and job.order("call", name="cuStreamQuery") == 0


def test_a_frozen_process_that_is_loading_a_library_is_thawed_without_the_helper(rig, compile_c):
    plugin = compile_c("calls_on_load.c", "plugin.so", "-shared", "-fPIC")
    load = f"threading.Thread(target=ctypes.CDLL(None).dlopen, args=(b'{plugin}', 2)).start()"
    job = rig.start(wrapper=on_signal(f"(ctypes.CDLL(libcuda._name, os.RTLD_GLOBAL), {load})"))
    by_another_tool(job.pid, "lock", "checkpoint")
    os.kill(job.pid, signal.SIGUSR1)
    eventually(lambda: listed(job.pid)["waiting"])
    assert "loading a library" in cli("thaw", job.pid).stderr
    assert job.order("verify")


def test_a_forked_child_is_not_held(rig):
    job = rig.start(wrapper=on_signal("os.fork() or os._exit(libcuda.cuMemcpyDtoH_v2())"))
    cli("freeze", job.pid)
    os.kill(job.pid, signal.SIGUSR1)
    (child,) = eventually(psutil.Process(job.pid).children)
    eventually(lambda: child.status() == psutil.STATUS_ZOMBIE)
    assert listed(job.pid)["waiting"] is False


def test_a_held_call_sits_out_handled_signals_and_ends_with_its_process(rig):
    job = rig.start(wrapper=on_signal("None"))
    cli("freeze", job.pid)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(job.order, "call", name="cuInventedNextYear")
        eventually(lambda: listed(job.pid)["waiting"])
        os.kill(job.pid, signal.SIGUSR1)
        cli("thaw", job.pid)
        assert answer.result() == 0
    job.order("keep calling", names=["cuLaunchKernel"], interval=0)
    cli("freeze", job.pid)
    job.process.stdin.close()
    assert job.process.wait() == 0


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_profiler_in_the_same_slot_keeps_working_and_stays_safe(rig, when, tmp_path):
    profiler = f"""{LIBCUDA}
Entry = ctypes.CFUNCTYPE(ctypes.c_int)
slot = ctypes.POINTER(ctypes.c_void_p).in_dll(libcuda, "standin_slot_cuStreamQuery")
def install(*_):
    global wrapper
    wrapped = Entry(slot[0])
    wrapper = Entry(lambda: wrapped() + 7)
    slot[0] = ctypes.cast(wrapper, ctypes.c_void_p)
signal.signal(signal.SIGUSR1, install)
"""
    job = rig.start(wrapper=customised(profiler))
    if when == "after":
        guard(job.pid)
    os.kill(job.pid, signal.SIGUSR1)
    eventually(lambda: job.order("call", name="cuStreamQuery") == 7)
    cli("freeze", job.pid)
    assert job.order("call", name="cuStreamQuery") == 0
    cli("thaw", job.pid)
    assert job.order("call", name="cuStreamQuery") == 7


def test_a_status_page_that_asks_about_the_pool_is_no_work(rig):
    job = rig.start(wrapper=command("run", "--"))
    job.order("record events")
    figure = job.order("pool figure")
    cli("freeze", job.pid)
    assert job.order("pool figure") == figure
    assert (listed(job.pid)["waiting"], listed(job.pid)["last_work_call"]) == (
        False,
        "cuLaunchKernel",
    )


def test_a_libcuda_of_another_shape_is_left_untouched_and_shown_as_unguarded(rig, tmp_path):
    job = rig.start(wrapper=with_libcuda(tmp_path, "-DSTANDIN_ODD_ENTRY"))
    assert "entry points" in cli("freeze", job.pid, code=3).stderr
    assert cli("freeze", job.pid, "--force").stderr.count("cannot be guarded") == 1
    assert listed(job.pid)["guarded"] is False and listed(job.pid)["boosted"]
    print(json.dumps({"do": "call", "name": "cuStreamQuery"}), file=job.process.stdin, flush=True)
    assert job.process.wait() == -signal.SIGSEGV


@pytest.mark.parametrize(
    ("flags", "config", "guarded", "sped_up"),
    [
        ([], "", True, True),
        (["--no-boost"], "", True, False),
        (["--no-guard"], "", False, True),
        ([], "boost = false", True, False),
        ([], "boost = false\nguard = false", False, False),
        (["--guard"], "boost = false\nguard = false", True, False),
    ],
)
def test_each_can_be_switched_off(rig, tmp_path, flags, config, guarded, sped_up):
    job = rig.start()
    (tmp_path / "config.toml").write_text(config)
    assert boosted("--config", tmp_path / "config.toml", "freeze", job.pid, *flags) == sped_up
    assert (listed(job.pid)["guarded"], has_helper(job.pid)) == (guarded, guarded or sped_up)


def test_the_api_and_nvidias_flags_have_both_on(rig):
    first, second, third = rig.start(), rig.start(), rig.start()
    assert all(step.boosted for step in ckpttui.freeze(first.pid).steps)
    cli("--toggle", "--pid", second.pid)
    with ckpttui.frozen(third.pid, guard=False, boost=False):
        found = {each.pid: (each.guarded, each.boosted) for each in ckpttui.list_processes()}
    assert found == {first.pid: (True, True), second.pid: (True, True), third.pid: (False, False)}
    assert not has_helper(third.pid)


def test_no_boost_means_no_speed_ups_even_where_boost_is_in(rig):
    job = rig.start()
    assert boosted("freeze", job.pid) and not boosted("thaw", job.pid, "--no-boost")


@pytest.mark.parametrize(("flags", "guarded"), [([], True), (["--no-guard"], False)])
def test_run_guards_from_the_start(rig, flags, guarded):
    job = rig.start(wrapper=command("run", *flags, "--"))
    by_another_tool(job.pid, "lock", "checkpoint")
    assert listed(job.pid)["guarded"] is guarded
    assert not guarded or job.order("call", name="cuStreamQuery") == 0


def test_where_nothing_can_be_attached_the_refusal_names_the_risk(rig, monkeypatch, tmp_path):
    job, events = rig.start(), []
    monkeypatch.setattr(library, "PATH", tmp_path / "missing.so")
    assert run(Request(Goal.FREEZE, (job.pid,)), rig.host, events.append).outcome is Outcome.REFUSED
    (refusal,) = (each.text for each in events[0].checks if each.verdict is Verdict.REFUSE)
    assert "kill" in refusal and "Install gcc" in refusal


def test_a_passing_shortage_refuses_the_freeze_instead_of_dropping_the_guard(rig, monkeypatch):
    def short(*_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    job = rig.start()
    monkeypatch.setattr("ckpttui.helper.attach._load", short)
    finished = run(Request(Goal.FREEZE, (job.pid,)), rig.host, lambda _: None)
    assert finished.outcome is Outcome.REFUSED and "Too many open files" in finished.error


def test_a_sleeper_is_woken_by_held_work_and_not_by_a_heartbeat(rig):
    job = rig.start()
    job.order("keep calling", names=HEARTBEAT, interval=0.001)
    cli("freeze", job.pid)
    with attach(target_of(job.pid)) as page, ThreadPoolExecutor() as pool:
        assert not page.await_work(0.2)
        woken = pool.submit(page.await_work, 100)
        job.order("keep calling", names=["cuLaunchKernel"], interval=1)
        assert woken.result(timeout=30)


def test_jax_is_refused_without_the_guard_unless_forced(rig, jax, monkeypatch, tmp_path):
    job = rig.start(wrapper=jax)
    assert "JAX" in cli("freeze", job.pid, "--no-guard", code=3).stderr
    with monkeypatch.context() as patch:
        patch.setattr(library, "PATH", tmp_path / "missing.so")
        finished = run(Request(Goal.FREEZE, (job.pid,)), rig.host, lambda _: None)
    assert finished.outcome is Outcome.REFUSED and job.order("report")["steps"] == []
    cli("freeze", job.pid, "--no-guard", "--force")


def test_jax_is_refused_when_the_guard_fails_only_at_the_attach(rig, jax, tmp_path):
    odd = with_libcuda(tmp_path, "-DSTANDIN_ODD_ENTRY")
    job = rig.start(wrapper=customised(f"{jax[-1].splitlines()[0]}\n{odd[-1]}"))
    assert "JAX" in cli("freeze", job.pid, code=3).stderr
    assert job.order("report")["steps"] == []


def test_a_lookup_waits_while_a_restore_is_under_way(rig):
    job = rig.start()
    cli("freeze", job.pid)
    assert job.order("call", name="cuCtxSetCurrent") == 0
    job.order("pause restore")
    client = start_cli("thaw", job.pid)
    eventually(lambda: "restore" in job.order("report")["steps"])
    job.order("keep calling", names=["cuCtxGetCurrent", "cuCtxSetCurrent"], interval=0)
    eventually(lambda: calls_made(job, "cuCtxGetCurrent"))
    job.order("keep calling", names=["cuStreamQuery"], interval=0.01)
    await_more_calls(job, "cuStreamQuery")
    assert not calls_made(job, "cuCtxSetCurrent")
    job.order("continue restore")
    assert client.wait() == 0
    await_more_calls(job, "cuCtxSetCurrent")


def test_a_call_from_within_a_call_passes_a_closing_gate(rig, tmp_path):
    entered, go_on = tmp_path / "entered", tmp_path / "go on"
    profiler = f"""{LIBCUDA}
import pathlib, time
@ctypes.CFUNCTYPE(ctypes.c_int)
def wrapper():
    pathlib.Path("{entered}").touch()
    while not os.path.exists("{go_on}"):
        time.sleep(0.001)
    return libcuda.cuParamSetf(ctypes.c_uint64(1), ctypes.c_float(0.5))
slot = ctypes.POINTER(ctypes.c_void_p).in_dll(libcuda, "standin_slot_cuEventElapsedTime")
slot[0] = ctypes.cast(wrapper, ctypes.c_void_p)
"""
    job = rig.start(wrapper=customised(profiler))
    guard(job.pid)
    job.order("time events")
    eventually(entered.exists)
    with ThreadPoolExecutor() as pool, attach(target_of(job.pid)) as page:
        locked = pool.submit(by_another_tool, job.pid, "lock")
        eventually(lambda: page.read_guard().gate)
        go_on.touch()
        locked.result()
        assert not page.read_guard().waiting_since
    eventually(lambda: job.order("results") == {"cuEventElapsedTime": {"0": 1}}, timeout=10)
