"""Against NVIDIA's own libraries. With no GPU their cuInit fails, but the service thread answers.

`scripts/fetch-libcuda` puts them in place.
"""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, cli, command, count, eventually, lacking, state

from ckpttui.driver import Driver
from ckpttui.driver.dialects import branch_of
from ckpttui.errors import DriverError
from ckpttui.helper.attach import attach
from ckpttui.helper.status import GuardState, Option, StatusPage
from ckpttui.host.discovery import target_of
from ckpttui.model import Route, Step
from ckpttui.workloads.child import Child

CONTROL_NODE = Path("/dev/nvidiactl")  # as root, the library creates it even with no driver
pytestmark = [pytest.mark.privileged] if os.geteuid() == 0 else []
BRANCHES = [575, 590, 595]
PROGRAM = """
import ctypes, json, os, sys
libcuda = ctypes.CDLL(json.loads(input()))
print(json.dumps({"pid": os.getpid(), "init": libcuda.cuInit(0)}), flush=True)
for line in sys.stdin:
    print(getattr(libcuda, json.loads(line)["do"])(0), flush=True)
"""


def library(branch):
    path = ROOT / f".libcuda/{branch}/cuda-compat/libcuda.so.1"
    if not path.exists():
        lacking("NVIDIA's libraries are missing: run scripts/fetch-libcuda")
    return path


@pytest.fixture
def start():
    def start(path, wrapper=()):
        job = cleanup.enter_context(Child([*wrapper, sys.executable, "-c", PROGRAM], str(path)))
        if job.greeting["init"] == 0:
            pytest.skip("these tests are for a host where cuInit fails")
        return job

    with ExitStack() as cleanup:
        if os.geteuid() == 0 and not CONTROL_NODE.exists():
            cleanup.callback(CONTROL_NODE.unlink, missing_ok=True)
        yield start


@pytest.mark.parametrize("theirs", BRANCHES)
@pytest.mark.parametrize("ours", BRANCHES)
def test_no_route_wedges_or_leaks_whichever_library_the_host_has(start, monkeypatch, theirs, ours):
    job = start(library(theirs))
    fds = count(job.pid, "fd")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library(ours).parent))
    for route in Route:
        understood = route is not Route.API or (theirs == 575) == (ours == 575)
        done = cli("--get-state", "--pid", job.pid, "--driver", route, code=int(not understood))
        assert done.stdout == "running\n" if understood else f"libcuda {theirs}" in done.stderr
    assert state(job.pid) == "running"
    eventually(lambda: count(job.pid, "fd") == fds)


@pytest.mark.parametrize("branch", BRANCHES)
def test_it_is_found_and_known_to_have_no_gpu(start, branch):
    job = start(library(branch))
    assert branch_of(target_of(job.pid)) == branch
    assert "no GPU" in cli("freeze", job.pid, "--force", code=3).stderr
    assert str(job.pid) not in cli("list").stdout


def test_a_copy_without_a_version_in_its_name_is_recognised(start, tmp_path):
    job = start(shutil.copy(library(575), tmp_path / "libcuda.so.1"))
    assert branch_of(target_of(job.pid)) == 575 and state(job.pid) == "running"


@pytest.mark.parametrize("branch", BRANCHES)
def test_clients_at_once_get_their_own_answers(start, branch):
    target, driver = target_of(start(library(branch)).pid), Driver(Route.AUTO)

    def ask(step):
        try:
            return driver.perform(target, step, 1) if step else driver.state(target, 30)
        except DriverError as error:
            return error.code

    with ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(ask, [None, Step.LOCK, Step.UNLOCK] * 30)) == ["running", 801, 401] * 30
        )


@pytest.mark.parametrize("branch", BRANCHES)
def test_the_guard_recognises_every_entry_point_and_follows_the_messages(
    start, helper_built, branch
):
    job = start(library(branch))
    target, unguarded = target_of(job.pid), job.order("cuCtxGetFlags")
    with attach(target) as page:
        page.write(options=Option.GUARD)
        state(job.pid)
        armed = page.read_guard()
        assert (armed.state, armed.gate) == (GuardState.ON, 0)
        with pytest.raises(DriverError, match="801"):
            Driver(Route.AUTO).perform(target, Step.LOCK, 1)
        # Only a call that went through the gate moves this clock.
        eventually(
            lambda: (
                job.order("cuCtxGetFlags") == unguarded
                and page.read_guard().last_work_at > armed.last_work_at
            )
        )


# It overwrites the start of each function with a jump, as comfy-aimdo does, and never calls them.
PATCHING_PROGRAM = """
import ctypes, json, os, re, struct, sys
path, jump = json.loads(input())
libcuda, slots = ctypes.CDLL(path), []
libcuda.cuInit(0)
with open("/proc/self/mem", "r+b", buffering=0) as memory:
    for name in ("cuMemAlloc_v2", "cuMemFree_v2", "cuMemAllocAsync", "cuMemFreeAsync_ptsz"):
        start = ctypes.cast(getattr(libcuda, name), ctypes.c_void_p).value
        pattern = rb"(?s)\\x00\\xba\\x1c\\x32.*?\\xff[\\x15\\x25](....)"
        call = re.search(pattern, ctypes.string_at(start, 128))
        slot = start + call.end() + struct.unpack("i", call[1])[0]
        slots.append(ctypes.c_uint64.from_address(slot))
        os.pwrite(memory.fileno(), bytes.fromhex(jump), start)
print(json.dumps({"pid": os.getpid()}), flush=True)
for line in sys.stdin:
    print([slot.value for slot in slots], flush=True)
"""


@pytest.mark.parametrize("jump", ["e978563412", "ff2500000000" + "11" * 8])
@pytest.mark.parametrize("branch", BRANCHES)
def test_the_guard_finds_the_slots_behind_another_librarys_jumps(start, helper_built, branch, jump):
    with Child([sys.executable, "-c", PATCHING_PROGRAM], [str(library(branch)), jump]) as job:
        before = job.order("slots")
        with attach(target_of(job.pid)) as page:
            page.write(options=Option.GUARD)
            state(job.pid)
            assert page.read_guard().state == GuardState.ON
        assert all(old != new for old, new in zip(before, job.order("slots"), strict=True))


@pytest.mark.parametrize("branch", BRANCHES)
def test_cuinit_starts_the_helper_which_guards_once_it_is_asked(start, helper_built, branch):
    job = start(library(branch), command("run", "--"))
    with StatusPage.find(job.pid) as page:
        assert page.read_guard().state == GuardState.OFF
        assert state(job.pid) == "running"
        assert page.read_guard().state == GuardState.ON
