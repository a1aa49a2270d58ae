"""Attaching boost to stand-ins, and what it does there."""

import ctypes
import os
import resource
import signal
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from confinement import ENOSYS, HARMLESS_RULES, KILL, filtering, seccomp_filter
from helpers import (
    boosted,
    by_another_tool,
    cli,
    cli_json,
    command,
    customised,
    eventually,
    listed,
    start_cli,
    state,
    usage,
    with_libcuda,
)
from own_processes import own

from ckpttui.control.runner import run
from ckpttui.errors import HelperUnavailable
from ckpttui.helper import library, ptrace, seccomp
from ckpttui.helper.attach import attach
from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.host.discovery import target_of
from ckpttui.model import Goal
from ckpttui.model.events import Outcome, Request, Sample
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")


def test_boost_can_come_at_a_thaw_and_then_stays(rig):
    job = rig.start(32)
    cli("freeze", job.pid, "--no-boost")
    assert not listed(job.pid)["boosted"]
    assert boosted("thaw", job.pid, "--boost")
    before = usage(job.pid, 8 * MIB)
    for flags in ((), ("--boost",)):
        steps = cli_json("freeze", job.pid, *flags)["steps"]
        assert [(x["step"], x["boosted"]) for x in steps] == [
            ("lock", True),
            ("checkpoint", True),
        ]
        by_another_tool(job.pid, "restore", "unlock")
        assert job.order("verify")
    eventually(lambda: usage(job.pid, 8 * MIB) == before)


def test_the_plot_gets_exact_bytes_whatever_else_is_on_the_link(paced_rig):
    job, neighbour, events = paced_rig.start(32), paced_rig.start(128), []
    noise = threading.Thread(target=by_another_tool, args=(neighbour.pid, "lock", "checkpoint"))
    noise.start()
    run(Request(Goal.FREEZE, (job.pid,), boost=True), paced_rig.host, events.append)
    noise.join()
    assert sum(each.to_host for each in events if isinstance(each, Sample)) == 32 * MIB


def test_a_kept_image_is_shown_reused_and_released(rig):
    job = rig.start(64)
    cli("freeze", job.pid, "--keep-image")
    cli("thaw", job.pid)
    assert listed(job.pid)["prepared_bytes"] >= 64 * MIB and "prepared" in cli("list").stdout
    assert "prepare" not in [each["step"] for each in cli_json("freeze", job.pid)["steps"]]
    cli("thaw", job.pid)
    cli("release", job.pid)
    eventually(lambda: listed(job.pid)["rss_anon_bytes"] < 40 * MIB)
    assert listed(job.pid)["prepared_bytes"] == 0 and job.order("verify")


def test_an_image_prepared_for_a_lock_that_fails_is_given_back(rig):
    job = rig.start(64)
    job.order("kernel", seconds=600)
    cli("freeze", job.pid, "--boost", "--timeout", "20ms", code=1)
    assert listed(job.pid)["prepared_bytes"] == 0
    cli("prepare", job.pid)
    assert listed(job.pid)["rss_anon_bytes"] > listed(job.pid)["prepared_bytes"] >= 64 * MIB


@pytest.mark.parametrize("flag", ["--boost", "--no-boost"])
def test_a_forced_restore_waits_for_room_with_nobody_watching(make_rig, flag):
    rig = make_rig(mib=64)
    job = rig.start(32)
    cli("freeze", job.pid, flag)
    hog = rig.start(40)
    client = start_cli("thaw", job.pid, "--force", flag)
    assert "waiting for 8 MiB more" in next(line for line in client.stderr if "is waiting" in line)
    os.killpg(client.pid, signal.SIGKILL)
    client.communicate()
    assert rig.seen(job).helper.waiting_bytes == 30 * MIB
    hog.close()
    assert job.order("verify")


@pytest.mark.parametrize(
    ("driver", "flags"),
    [("575.57", []), ("580.178", ["--no-boost"]), ("590.48", []), ("595.45", ["--no-boost"])],
)
def test_a_gpu_that_fills_after_the_last_check_only_delays_the_restore(make_rig, driver, flags):
    rig = make_rig(mib=64, driver=driver)
    job = rig.start(32)
    cli("freeze", job.pid, *flags)
    job.order("pause restore")
    client = start_cli("thaw", job.pid, *flags)
    eventually(lambda: "restore" in job.order("report")["steps"])
    with rig.start(40), StatusPage.find(job.pid) as page:
        job.order("continue restore")
        eventually(lambda: page.read().waiting_bytes or client.poll() is not None)
    assert client.wait() == 0, client.stderr.read()
    assert job.order("verify")


@pytest.mark.parametrize("helper_came", ["with the program", "while it was frozen"])
def test_another_tools_restore_waits_for_room_too(make_rig, helper_came):
    rig = make_rig(mib=64)
    preloaded = helper_came == "with the program"
    job = rig.start(32, wrapper=command("run", "--no-boost", "--") if preloaded else ())
    by_another_tool(job.pid, "lock", "checkpoint")
    if not preloaded:
        cli("freeze", job.pid, "--no-boost")
    with ThreadPoolExecutor() as pool, rig.start(40), StatusPage.find(job.pid) as page:
        thawed = pool.submit(by_another_tool, job.pid, "restore", "unlock")
        eventually(lambda: page.read().waiting_bytes or thawed.done())
    assert thawed.exception() is None and job.order("verify")


def test_under_a_cpu_time_limit_no_thread_spins(paced_rig):
    job, names = paced_rig.start(32), set()
    psutil.Process(job.pid).rlimit(resource.RLIMIT_CPU, (3600, 3600))

    def record(_):
        names.update(procfs.thread_names(job.pid).values())

    assert run(Request(Goal.FREEZE, (job.pid,)), paced_rig.host, record).outcome is Outcome.DONE
    assert listed(job.pid)["boosted"] and "ckpttui-boost" not in names


def test_attach_survives_a_storm_of_signals_and_an_earlier_stop(rig):
    job = rig.start(
        wrapper=customised("import signal; signal.signal(signal.SIGUSR1, lambda *_: 0)")
    )
    target = target_of(job.pid)
    os.kill(job.pid, signal.SIGSTOP)
    eventually(lambda: procfs.service_thread(job.pid, target.service.tid).stopped)
    os.kill(job.pid, signal.SIGCONT)
    storm = f"""
import ctypes, signal, time
print(flush=True)
while ctypes.CDLL(None).tgkill({own(job.pid)}, {target.service.tid}, signal.SIGUSR1.value) == 0:
    time.sleep(0.0005)
"""
    with subprocess.Popen([sys.executable, "-c", storm], stdout=subprocess.PIPE) as sender:
        sender.stdout.readline()
        try:
            attach(target).close()
        finally:
            sender.kill()
    assert boosted("freeze", job.pid) and boosted("thaw", job.pid) and job.order("verify")


# An attach makes three calls in the target, each of seven ptrace requests.
@pytest.mark.parametrize("fatal_request", [1, 2, 5, 6, 7, 9, 13, 14, 20])
def test_the_controller_may_die_at_any_point_of_an_attach(rig, fatal_request):
    job = rig.start()
    dying = f"""
import itertools, os
from ckpttui.helper import attach
from ckpttui.helper import ptrace
from ckpttui.host.discovery import target_of
real, numbers = ptrace.IdleThread._ptrace, itertools.count(1)
def counted(*arguments):
    result = real(*arguments)
    return os._exit(9) if next(numbers) == {fatal_request} else result
ptrace.IdleThread._ptrace = counted
attach.attach(target_of({job.pid}))
"""
    assert subprocess.run([sys.executable, "-c", dying]).returncode == 9
    assert state(job.pid) == "running"
    assert boosted("freeze", job.pid, "--boost") and boosted("thaw", job.pid)
    assert job.order("verify")


def extended_registers(tid):
    """The thread's XSAVE area, which holds PKRU and the vector registers."""
    libc = ctypes.CDLL(None)
    libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
    area = ctypes.create_string_buffer(1 << 16)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(area), len(area))
    for seize_then_interrupt in (0x4206, 0x4207):
        assert libc.ptrace(seize_then_interrupt, tid, 0, 0) == 0
    os.waitpid(tid, 0x40000000)
    assert libc.ptrace(0x4204, tid, 0x202, vector) == libc.ptrace(17, tid, 0, 0) == 0
    return area.raw[:464], area.raw[576:]  # between these lie only descriptions of the area


def test_attach_gives_the_thread_every_register_back(rig):
    job = rig.start(wrapper=customised("import ctypes; ctypes.CDLL(None).pkey_alloc(0, 2)"))
    target = target_of(job.pid)
    before = extended_registers(target.service.tid)
    attach(target).close()
    assert extended_registers(target.service.tid) == before


def test_another_version_of_boost_is_left_alone(rig):
    job = rig.start()
    with attach(target_of(job.pid)) as page:
        page.write(abi=2)
    assert "another version of the helper" in cli("freeze", job.pid, "--force").stderr
    assert sum("status" in path for path in procfs.open_files(job.pid).values()) == 1
    cli("thaw", job.pid)
    assert job.order("verify")


def test_a_forked_child_has_neither_boost_nor_the_image(rig):
    on_signal = """
import os, signal
signal.signal(signal.SIGUSR1, lambda *_: os.fork() or os._exit(len(os.read(0, 1))))
"""
    job = rig.start(64, wrapper=customised(on_signal))
    cli("freeze", job.pid, "--boost")
    os.kill(job.pid, signal.SIGUSR1)
    child = eventually(psutil.Process(job.pid).children)[0].pid
    assert procfs.status(child).number("RssAnon") < 40 * MIB and StatusPage.find(child) is None
    os.kill(child, signal.SIGKILL)
    assert boosted("thaw", job.pid) and job.order("verify")


def test_a_libcuda_without_writable_slots_means_the_stock_path(rig, tmp_path):
    job = rig.start(wrapper=with_libcuda(tmp_path, "-Wl,-z,now,-z,relro"))
    assert "relocation entries" in cli("freeze", job.pid, "--no-guard").stderr
    assert not boosted("thaw", job.pid) and job.order("verify")


def test_without_the_library_boost_says_why(rig, monkeypatch, tmp_path):
    job, events = rig.start(), []
    monkeypatch.setattr(library, "PATH", tmp_path / "missing.so")
    finished = run(Request(Goal.FREEZE, (job.pid,), guard=False), rig.host, events.append)
    assert finished.outcome is Outcome.DONE
    assert any("Install gcc" in check.text for check in events[0].checks)


def test_filters_are_judged_by_what_they_would_do():
    assert seccomp.first_obstacle([seccomp_filter({435: ENOSYS, 101: KILL})]) is None
    assert seccomp.first_obstacle([seccomp_filter({}), seccomp_filter({435: KILL})]) == "clone3"
    by_address = struct.pack("<HBBI", 0x20, 0, 0, 8) + seccomp_filter({})[8:]
    assert seccomp.first_obstacle([by_address]) == "read"


@pytest.mark.parametrize(("rules", "attaches"), [(HARMLESS_RULES, True), ({319: KILL}, False)])
def test_a_seccomp_filter_is_read_before_anything_is_risked(rig, root, rules, attaches):
    job = rig.start(wrapper=customised(filtering(rules)))
    errors = cli("freeze", job.pid, "--no-guard").stderr
    if "only root on the host" in errors:
        pytest.skip("cannot read seccomp filters here")
    assert listed(job.pid)["boosted"] == attaches and ("memfd_create" in errors) != attaches
    cli("thaw", job.pid)
    assert job.order("verify")


def test_with_ptrace_denied_the_reason_is_one_line(rig, monkeypatch):
    def deny(*_):
        raise PermissionError

    monkeypatch.setattr(ptrace.IdleThread, "_ptrace", deny)
    with pytest.raises(HelperUnavailable, match=r"ptrace is denied.*ckpttui run"):
        attach(target_of(rig.start().pid))
