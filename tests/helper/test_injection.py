"""`ckpttui run`: libcuda loads the helper, because CUDA_INJECTION64_PATH names it."""

import errno
import os
import signal
import subprocess
import sys

import pytest
from helpers import boosted, by_another_tool, cli, command, customised, listed, state

from ckpttui.helper import library
from ckpttui.helper.status import GuardState, StatusPage
from ckpttui.host import procfs

pytestmark = pytest.mark.usefixtures("helper_built")

RUN = command("run", "--")


def assert_guarded_against_any_tool(job):
    by_another_tool(job.pid, "lock", "checkpoint")
    assert listed(job.pid)["guarded"] and job.order("call", name="cuStreamQuery") == 0
    by_another_tool(job.pid, "restore", "unlock")
    assert job.order("verify")


def test_run_boosts_a_programs_children(rig):
    job = rig.start(wrapper=[*RUN, "sh", "-c", '"$@"; true', "sh"])
    assert listed(job.pid)["boosted"] and boosted("freeze", job.pid) and boosted("thaw", job.pid)
    assert job.order("verify")
    assert not any(
        "memfd:ckpttui-boost-" in x.path and "status" not in x.path
        for x in procfs.mappings(job.pid)
    )


def test_run_keeps_status_signals_and_preloads(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    script = 'echo "$LD_PRELOAD"; grep SigIgn /proc/self/status; exit 7'
    plain = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert cli("run", "sh", "-c", script, code=7).stdout == plain.stdout
    cli("run", "--", "sh", "-c", "kill -TERM $$", code=-signal.SIGTERM)
    assert "cannot run" in cli("run", "no-such-program", code=127).stderr


def test_run_makes_io_uring_unavailable_to_children_too_unless_it_is_allowed():
    code = (
        "import ctypes; libc = ctypes.CDLL(None, use_errno=True); "
        "print(libc.syscall(425, 1, ctypes.create_string_buffer(120)) >= 0, ctypes.get_errno(), "
        "libc.prctl(39, 0, 0, 0, 0))"  # whether setuid programs have lost their effect
    )
    program = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", code]
    plain = subprocess.check_output(program, text=True)
    assert cli("run", "--", *program).stdout.split()[:2] == ["False", str(errno.ENOSYS)]
    assert cli("run", "--allow-io-uring", "--", *program).stdout == plain


def test_a_child_that_has_lost_the_variables_can_still_be_attached_to(rig):
    job = rig.start(wrapper=[*RUN, "env", "--unset=CUDA_INJECTION64_PATH"])
    assert not listed(job.pid)["guarded"]
    assert boosted("freeze", job.pid) and boosted("thaw", job.pid) and job.order("verify")


def test_a_program_that_never_starts_cuda_holds_nothing_of_the_helper():
    """So its threads and forks cannot meet any code of ours."""
    program = "import threading; threading.Thread().start(); print(open('/proc/self/maps').read())"
    mappings = cli("run", "--", sys.executable, "-c", program).stdout
    assert "libc" in mappings and library.PATH.name not in mappings


def test_it_works_behind_a_library_that_wraps_dlsym(rig, compile_c):
    wrapper = compile_c("wraps_dlsym.c", "wraps_dlsym.so", "-shared", "-fPIC")
    job = rig.start(wrapper=RUN, environment=os.environ | {"LD_PRELOAD": str(wrapper)})
    assert_guarded_against_any_tool(job)


@pytest.mark.parametrize("runs", [1, 2])
def test_an_injection_that_was_set_already_is_started_once(rig, compile_c, tmp_path, runs):
    other, log = compile_c("other_injection.c", "other.so", "-shared", "-fPIC"), tmp_path / "log"
    theirs = {"CUDA_INJECTION64_PATH": str(other), "INJECTION_LOG": str(log)}
    job = rig.start(wrapper=RUN * runs, environment=os.environ | theirs)
    assert log.read_text() == "started\n"
    assert_guarded_against_any_tool(job)


@pytest.mark.parametrize("chained", ["missing", "the helper"])
def test_a_chain_that_leads_nowhere_or_back_does_no_harm(rig, tmp_path, chained):
    if chained == "the helper":
        (tmp_path / "other.so").symlink_to(library.PATH)
    theirs = {"CUDA_INJECTION64_PATH": str(tmp_path / "other.so")}
    assert_guarded_against_any_tool(rig.start(wrapper=RUN, environment=os.environ | theirs))


@pytest.mark.parametrize("parent_starts_cuda", [False, True])
def test_a_forked_child_that_starts_cuda_gets_a_helper_of_its_own(rig, parent_starts_cuda):
    forking = f"""
import ctypes, os
from ckpttui.demo.imitation import STAND_IN_LIBCUDA
libcuda = ctypes.CDLL(str(STAND_IN_LIBCUDA))
if {parent_starts_cuda}:
    libcuda.standin_init()
if os.fork():
    os._exit(os.wait()[1])
"""
    job = rig.start(wrapper=[*RUN, *customised(forking)])
    assert job.pid != job.process.pid
    assert_guarded_against_any_tool(job)
    if parent_starts_cuda:
        with StatusPage.find(job.process.pid) as parents:
            assert parents.read().bytes_to_host == 0


def test_an_attach_that_comes_just_before_the_injection_stays_the_only_helper(rig):
    late = """
import os, signal
from ckpttui.demo.imitation import Libcuda
initialize, path = Libcuda.initialize, os.environ.pop("CUDA_INJECTION64_PATH")
def without_injection(libcuda):
    initialize(libcuda)
    os.environ["CUDA_INJECTION64_PATH"] = path
    libcuda.call = lambda name, call=libcuda.call: initialize(libcuda) or call(name)
Libcuda.initialize = without_injection
"""
    job = rig.start(wrapper=[*RUN, *customised(late)])
    cli("prepare", job.pid)
    job.order("call", name="cuCtxGetCurrent")
    assert any(each.path == str(library.PATH) for each in procfs.mappings(job.pid))
    assert sum("status" in path for path in procfs.open_files(job.pid).values()) == 1
    assert_guarded_against_any_tool(job)


def test_it_is_not_guarded_until_it_has_understood_a_message(rig):
    job = rig.start(wrapper=RUN)
    with StatusPage.find(job.pid) as page:
        assert page.read_guard().state == GuardState.OFF
        state(job.pid)
        assert page.read_guard().state == GuardState.ON


def test_a_tiny_file_size_limit_keeps_the_helper_out_and_the_process_alive(rig):
    limiting = """
import resource, signal
from ckpttui.demo.imitation import Libcuda
initialize = Libcuda.initialize
def limited(libcuda):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
    initialize(libcuda)
Libcuda.initialize = limited
"""
    job = rig.start(wrapper=[*RUN, *customised(limiting)])
    assert listed(job.pid)["guarded"] is False
    assert "file size limit" in cli("freeze", job.pid, "--force").stderr
    cli("thaw", job.pid)
    assert job.order("verify")
