"""Images on disk, and groups that move together. Keep pytest's --basetemp on a disk."""

import pytest
from helpers import by_another_tool, cli, listed

from ckpttui.control.runner import run
from ckpttui.host import system
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal
from ckpttui.model.events import Outcome, Request
from ckpttui.monitor.wiring import open_host
from ckpttui.support.text import GIB, MIB

from .programs import workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600), pytest.mark.usefixtures("helper_built")]


def assert_on_disk(job, rss_while_running):
    seen = listed(job.pid)
    assert seen["image_disk_bytes"] >= GIB
    assert seen["rss_anon_bytes"] - rss_while_running < 256 * MIB


def test_another_tool_thaws_a_process_that_cannot_see_its_images_directory(disk, namespaces):
    hidden = ["unshare", "-m", "sh", "-c", f'mount -t tmpfs none {disk} && exec "$@"', "sh"]
    with workload(1, wrapper=hidden) as job:
        rss = listed(job.pid)["rss_anon_bytes"]
        cli("freeze", job.pid, "--disk", disk)
        assert_on_disk(job, rss)
        by_another_tool(job.pid, "restore", "unlock")
        assert job.order("verify")


def test_a_frozen_processs_image_moves_to_disk(disk):
    with workload(1) as job:
        rss = listed(job.pid)["rss_anon_bytes"]
        cli("freeze", job.pid)
        assert listed(job.pid)["image_ram_bytes"] >= GIB
        cli("freeze", job.pid, "--disk", disk)
        assert_on_disk(job, rss)
        cli("thaw", job.pid)
        assert job.order("verify")


def test_the_spill_directory_takes_what_does_not_fit(disk, monkeypatch):
    with workload(2) as job:
        monkeypatch.setattr(system, "memory", lambda: (1 << 40, 1536 * MIB))
        request = Request(Goal.FREEZE, (job.pid,), spill=str(disk))
        (standing,) = run(request, open_host(), lambda _: None).standings
        assert 0 < standing.image_ram_bytes < GIB
        assert standing.image_ram_bytes + standing.image_disk_bytes >= 2 * GIB
        cli("thaw", job.pid)
        assert job.order("verify")


def test_a_groups_members_move_at_the_same_time():
    with workload(2) as one, workload(2) as other:
        for goal in (Goal.FREEZE, Goal.THAW):
            events = []
            finished = run(Request(goal, (one.pid, other.pid)), open_host(), events.append)
            assert finished.outcome is Outcome.DONE
            first, second = (
                step_record
                for step_record in Timeline.of(events).step_records
                if step_record.copies
            )
            print(goal, first, second)
            assert second.started.at < first.ended_at
        assert one.order("verify") and other.order("verify")
