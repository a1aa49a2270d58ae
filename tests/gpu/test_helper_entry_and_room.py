"""The helper gets in through libcuda's injection, and a restore waits for room on a full card."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import by_another_tool, cli, command, eventually, listed

from ckpttui.helper import library
from ckpttui.helper.status import GuardState, StatusPage
from ckpttui.host import procfs
from ckpttui.support.text import GIB, MIB
from ckpttui.workloads.child import Child
from ckpttui.workloads.pattern import start_cuda_workload

from .programs import HERE, workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]

FORKS_FIRST = """
import ctypes, os
from ckpttui.workloads import pattern
ctypes.CDLL("libcuda.so.1")
os._exit(os.wait()[1]) if os.fork() else pattern.main()
"""


def test_libcuda_starts_the_helper_and_the_library_that_it_chains(compile_c, tmp_path):
    """In a forked child, and behind a library that wraps dlsym."""
    shared, log = ("-shared", "-fPIC"), tmp_path / "log"
    environment = os.environ | {
        "CUDA_INJECTION64_PATH": str(compile_c("other_injection.c", "other.so", *shared)),
        "INJECTION_LOG": str(log),
        "LD_PRELOAD": str(compile_c("wraps_dlsym.c", "wraps_dlsym.so", *shared)),
    }
    wrapper = [*command("run", "--"), sys.executable, "-c", FORKS_FIRST]
    with start_cuda_workload(GIB, wrapper=wrapper, environment=environment) as job:
        assert job.pid != job.process.pid and log.read_text() == "started\n"
        assert str(library.PATH) in {each.path for each in procfs.mappings(job.pid)}
        with ThreadPoolExecutor() as pool, StatusPage.find(job.pid) as page:
            assert page.read_guard().state == GuardState.OFF
            by_another_tool(job.pid, "lock", "checkpoint")
            try:
                assert page.read_guard().state == GuardState.ON and page.read().bytes_to_host >= GIB
                verified = pool.submit(job.order, "verify")
                assert page.await_work(20), "the call did not pass through the gate"
            finally:
                by_another_tool(job.pid, "restore", "unlock")
            assert verified.result()


@pytest.mark.parametrize("thawed_by", ["ckpttui", "another tool"])
def test_with_the_guard_alone_a_restore_waits_for_room(empty_card, thawed_by):
    def thaw():
        if thawed_by == "ckpttui":
            cli("thaw", job.pid, "--force", "--no-boost")
        else:
            by_another_tool(job.pid, "restore", "unlock")

    with ThreadPoolExecutor() as pool, workload(2) as job:
        cli("freeze", job.pid, "--no-boost")
        assert listed(job.pid)["guarded"] and not listed(job.pid)["boosted"]
        with (
            Child([sys.executable, HERE / "hog.py"], None) as hog,
            StatusPage.find(job.pid) as page,
        ):
            assert hog.order("fill", leave=GIB) < 2 * GIB
            thawed = pool.submit(thaw)
            eventually(lambda: page.read().waiting_bytes or thawed.done(), timeout=20)
            assert not thawed.done(), thawed.exception()
            hog.order("fill", leave=None)
            thawed.result(timeout=30)
        assert job.order("verify")


def test_a_checkpoint_is_refused_with_too_little_free_and_works_with_enough(nvml, empty_card):
    with workload(1) as job, Child([sys.executable, HERE / "hog.py"], None) as hog:
        hog.order("fill", leave=20 * MIB)
        assert "the driver needs 26 MiB" in cli("freeze", job.pid, code=3).stderr
        print("free for CUDA:", hog.order("fill", leave=26 * MIB) / MIB)
        print("free for NVML:", nvml.gpus()[0].free_bytes / MIB)
        cli("freeze", job.pid)
        hog.order("fill", leave=None)
        cli("thaw", job.pid)
        assert job.order("verify")


def test_a_forced_checkpoint_on_a_full_card_fails_for_the_true_reason(empty_card):
    """It has a process of its own, since a later checkpoint of that process may fail too."""
    with workload(1) as job, Child([sys.executable, HERE / "hog.py"], None) as hog:
        hog.order("fill", leave=4 * MIB)  # an H200 has made a checkpoint with 22 MiB free
        assert "26 MiB free on the GPU" in cli("freeze", job.pid, "--force", code=1).stderr
        assert listed(job.pid)["state"] == "running"
