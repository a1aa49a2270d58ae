"""A forked child, such as a DataLoader worker, keeps the GPU memory of a parent that was killed."""

import os
import signal
from types import SimpleNamespace

import pytest
from faulty import monitor_with
from helpers import cli, customised, eventually

from ckpttui.control.plan import make_plan
from ckpttui.control.signals import send_signal
from ckpttui.errors import NoPermission
from ckpttui.helper import attach
from ckpttui.host import attribution, faults, procfs
from ckpttui.model import Goal, Selection, Share
from ckpttui.model.events import Request
from ckpttui.support.text import MIB
from ckpttui.tui.table.owners import other_owners

FORKING = """
import os, time
from ckpttui.demo import standin

def fork(*_):
    if pid := os.fork():
        return pid
    os.close(1)
    time.sleep(600)
    os._exit(0)

standin._carry_out = fork
"""


def with_a_loader(rig):
    trainer = rig.start(8, "python train.py", wrapper=customised(FORKING))
    loader = procfs.identify(trainer.order("fork"))
    rig.cleanup.callback(lambda: procfs.is_alive(loader) and send_signal(loader, signal.SIGKILL))
    return trainer, loader


def test_the_child_is_named_wherever_the_memory_is(rig):
    waiter = rig.start(64)
    cli("freeze", waiter.pid)
    (trainer, loader), (_, loader_of_a_live_one) = with_a_loader(rig), with_a_loader(rig)
    identity = procfs.identify(trainer.pid)
    os.kill(trainer.pid, signal.SIGKILL)
    eventually(lambda: not procfs.is_alive(identity))
    listed = [SimpleNamespace(pid=trainer.pid, usedGpuMemory=240 * MIB)]
    memory = SimpleNamespace(total=256 * MIB, used=240 * MIB, free=16 * MIB)
    monitor = monitor_with(
        rig,
        nvmlDeviceGetComputeRunningProcesses=lambda _: listed,
        nvmlDeviceGetMemoryInfo=lambda *_: memory,
    )

    snapshot = monitor.snapshot()
    (warning,) = snapshot.warnings
    assert f"{loader.pid} (python train.py" in warning and warning.endswith(f"kill {loader.pid}")
    assert "sudo" not in warning and str(loader_of_a_live_one.pid) not in warning
    assert [each.command for each in other_owners(snapshot)] == [f"probably kept by {loader.pid}"]
    plan = make_plan(Request(Goal.THAW, (waiter.pid,)), monitor.snapshot(Selection((waiter.pid,))))
    assert f"{trainer.pid} (probably kept by {loader.pid}) holds 240 MiB" in plan.refusals[0].text

    send_signal(loader, signal.SIGKILL)
    eventually(lambda: not procfs.is_alive(loader))
    assert "kill" not in monitor.snapshot().warnings[0]


@pytest.mark.parametrize("uid", [0, 1000])
def test_only_a_user_who_is_not_root_is_told_to_use_sudo(monkeypatch, uid):
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    unseen = attribution.describe_unmatched((Share(4121, "GPU-a", MIB),), ())
    refused = faults.read_failure_from(4121, PermissionError(13, "Permission denied")).remedy
    denied = attach._explain(PermissionError())
    for advice in (unseen, refused, denied, str(NoPermission())):
        assert ("sudo" in advice) == bool(uid)
