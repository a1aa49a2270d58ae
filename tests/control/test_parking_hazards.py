"""What could lose a parked process or its data: other users of its memory, and limits."""

import resource
from pathlib import Path

import psutil
import pytest
from helpers import cli, cli_json, command, count, customised, listed, state
from sharers import parkable

from ckpttui.host import gpu_users
from ckpttui.model import State
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")


def holding(path, mapped):
    """A wrapper for a stand-in that has the file open, or mapped."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(bytes(4096))
    keep = "import mmap; kept = mmap.mmap(file.fileno(), 0); file.close()" if mapped else ""
    return customised(f"file = open('{path}', 'r+b')\n{keep}")


@pytest.mark.parametrize(
    ("name", "user"),
    [
        ("infiniband/uverbs0", "a NIC"),
        ("gdrdrv", "a NIC or another device"),
        ("libnvidia-encode.so.580.1", "a video codec"),
        ("libnvcuvid.so.580.1", "a video codec"),
        ("libnvoptix.so.580.1", "OptiX"),
        ("libnvidia-eglcore.so.580.1", "a graphics API"),
    ],
)
def test_memory_that_something_ungated_may_use_is_not_parked(rig, name, user):
    if "uverbs" in name and Path("/sys/module/nvidia").exists():
        pytest.skip("this host can tell whether its NICs reach GPU memory")
    path = Path(rig.simulation.device_prefix).parent / name
    job = parkable(rig.start(22, wrapper=holding(path, mapped=".so" in name)))
    assert user in cli("park", job.pid).stderr and state(job.pid) is State.CHECKPOINTED


def test_an_rdma_device_counts_only_where_it_can_reach_gpu_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_users, "_MODULES", tmp_path)
    files = ["/dev/infiniband/uverbs3"]
    (tmp_path / "nvidia").mkdir()
    assert gpu_users.unguarded_user(files, [], "/dev") is None
    (tmp_path / "nvidia_peermem").mkdir()
    assert gpu_users.unguarded_user(files, [], "/dev")
    assert gpu_users.unguarded_user(["/dev/infiniband/rdma_cm"], [], "/dev") is None


def test_one_rank_of_nccl_with_a_wiped_environment_is_parked_and_frozen(rig):
    code = (
        "import setproctitle, threading\n"
        "from ckpttui.host.system import name_this_thread\n"
        "setproctitle.setproctitle('VLLM::EngineCore')\n"
        "def wait(): name_this_thread('pt_nccl_watchdg'); threading.Event().wait()\n"
        "threading.Thread(target=wait, daemon=True).start()"
    )
    jobs = [rig.start(22, wrapper=customised(code)) for _ in range(2)]
    assert all(rig.seen(job).usage.uses_nccl for job in jobs)
    assert "warning" not in cli("freeze", jobs[0].pid).stderr
    cli("thaw", jobs[0].pid)
    assert cli_json("park", jobs[0].pid)["processes"][0]["parked"]


def test_the_way_back_needs_no_new_thread(rig, compile_c, tmp_path, monkeypatch):
    """The library makes pthread_create fail while the file exists, as pids.max does."""
    monkeypatch.setenv(
        "LD_PRELOAD", str(compile_c("no_more_threads.c", "limit.so", "-shared", "-fPIC"))
    )
    monkeypatch.setenv("NO_MORE_THREADS", str(limit := tmp_path / "at-the-limit"))
    job, late = (rig.start(4, wrapper=command("run", "--")) for _ in range(2))
    monkeypatch.delenv("LD_PRELOAD")
    assert job.order("allocate", mib=40) == late.order("allocate", mib=40) == 0
    cli("park", job.pid)
    limit.touch()
    threads = count(job.pid, "task")
    cli("thaw", job.pid)
    assert job.order("verify") and count(job.pid, "task") == threads
    assert "cannot start another thread" in cli("park", late.pid).stderr
    assert not listed(late.pid)["parked"]


def test_the_way_back_needs_no_new_addresses(rig):
    job = parkable(rig.start(66))
    cli("park", job.pid)
    used = psutil.Process(job.pid).memory_info().vms
    psutil.Process(job.pid).rlimit(
        resource.RLIMIT_AS, (used + MIB, used + MIB)
    )  # for the stand-in's Python
    cli("thaw", job.pid)
    assert job.order("verify")
