import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from helpers import ROOT, by_another_tool, cli, cli_json, eventually, listed, start_cli, state

from ckpttui.host import procfs
from ckpttui.support.text import GIB, MIB
from ckpttui.workloads.child import Child

from .programs import HERE, workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]


def fill_card(nvml, leaving):
    """Two processes, because the size of a context is known only once there is one."""
    free = nvml.gpus()[0].free_bytes
    with workload(1):
        context = free - nvml.gpus()[0].free_bytes - GIB
    eventually(lambda: nvml.gpus()[0].free_bytes >= free)
    return workload((free - context - leaving) / GIB)


def test_a_thaw_onto_a_full_card_is_refused_and_later_succeeds(nvml, empty_card):
    with workload(4) as job:
        cli("freeze", job.pid)
        with fill_card(nvml, leaving=3 * GIB) as hog:
            assert f"{hog.pid} (" in cli("thaw", job.pid, code=3).stderr
            assert listed(job.pid)["nvidia_fds"] == 0
            waiter = start_cli("thaw", job.pid, "--wait")
            assert "Waiting" in waiter.stderr.readline()
        assert waiter.wait() == 0
        assert job.order("verify")


def test_a_thaw_that_only_just_passes_the_check_succeeds(nvml, empty_card):
    with workload(1) as job:
        footprint = listed(job.pid)["gpu_bytes"]
        cli("freeze", job.pid)
        with fill_card(nvml, leaving=footprint + 10 * MIB):
            print("free beyond the footprint:", nvml.gpus()[0].free_bytes - footprint)
            cli("thaw", job.pid)
            assert job.order("verify")


@pytest.mark.parametrize("free_mib", [2500, 4])
def test_a_boosted_restore_outlasts_a_full_card(nvml, empty_card, free_mib):
    with workload(4) as first, workload(4) as second:
        cli("freeze", first.pid, second.pid, "--boost")
        with fill_card(nvml, leaving=free_mib * MIB):
            print("free:", nvml.gpus()[0].free_bytes)
            watcher = start_cli("thaw", first.pid, "--force")
            print(next(line for line in watcher.stderr if "waiting for" in line))
            queued = start_cli("thaw", second.pid, "--force")
            assert "Another restore" in queued.stderr.readline()
            os.killpg(watcher.pid, signal.SIGKILL)
            time.sleep(float(os.environ.get("CKPTTUI_TEST_WAIT", 2)))
            assert listed(first.pid)["step"] == "restore"
        assert queued.wait() == 0
        assert first.order("verify") and second.order("verify")


def test_a_pair_that_shares_a_tensor_is_refused(pytorch):
    with Child([sys.executable, HERE / "shared_tensor.py"], None) as pair:
        importer = pair.greeting["importer"]
        try:
            for named in ([pair.pid], [importer], [pair.pid, "--tree"]):
                assert "shares GPU memory" in cli("freeze", *named, code=3).stderr
            assert pair.order("sum") == 1024
        finally:
            os.kill(importer, signal.SIGKILL)


def test_one_nccl_rank_comes_back_and_two_siblings_are_refused(pytorch):
    with Child([sys.executable, HERE / "nccl_rank.py"], None) as rank:
        cli("freeze", rank.pid, "--boost")
        cli("thaw", rank.pid)
        assert rank.order("sum") == 1024
        with Child([sys.executable, HERE / "nccl_rank.py"], None):
            assert "uses NCCL" in cli("freeze", rank.pid, code=3).stderr


def test_a_death_in_mid_checkpoint_is_reported_and_the_others_go_back():
    with workload(0.25) as other, workload(8) as doomed:
        client = start_cli("freeze", other.pid, doomed.pid)
        eventually(lambda: procfs.status(doomed.pid).number("RssAnon") > GIB)
        os.kill(doomed.pid, signal.SIGKILL)
        output, errors = client.communicate()
        print(output, errors)
        assert client.returncode == 1 and "has exited" in errors
        assert f"{other.pid} running, as before" in output and other.order("verify")


def test_a_tree_with_data_loader_workers_comes_back(pytorch, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/kit"), prepend=os.pathsep)
    launcher = subprocess.Popen(
        [sys.executable, HERE / "launcher.py"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        trainers = json.loads(launcher.stdout.readline())
        assert len(psutil.Process(launcher.pid).children(recursive=True)) >= 6
        frozen = cli_json("freeze", launcher.pid, "--tree")
        assert [step["step"] for step in frozen["steps"]] == ["lock"] * 2 + ["checkpoint"] * 2
        assert {each["pid"]: each["state"] for each in frozen["processes"]} == dict.fromkeys(
            trainers, "checkpointed"
        )
        cli("thaw", launcher.pid, "--tree", "--boost")
        assert launcher.communicate(b"\n")[0].strip() == b"same weights"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)


def test_two_large_processes_swap(empty_card):
    if psutil.virtual_memory().available < 100 * GIB:
        pytest.skip("needs 100 GiB of host memory")
    with workload(45) as first:
        cli("freeze", first.pid, "--boost")
        with workload(45) as second:
            cli("thaw", first.pid, code=3)
            for out, into in ((second, first), (first, second)):
                eventually(lambda: psutil.virtual_memory().available > 60 * GIB)
                print(cli("swap", out.pid, into.pid, "--boost").stdout)
                assert (state(out.pid), state(into.pid)) == ("checkpointed", "running")
                assert into.order("verify")


def test_a_stranded_process_is_flagged(nvml, empty_card):
    with workload(2) as job:
        by_another_tool(job.pid, "lock", "checkpoint")
        with fill_card(nvml, leaving=GIB):
            assert (
                "out of memory"
                in cli("thaw", job.pid, "--force", "--no-guard", "--no-boost", code=1).stderr
            )
        assert listed(job.pid)["alarm"] == "stranded"
