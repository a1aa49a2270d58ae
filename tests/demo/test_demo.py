"""The demo's host, and the load that stand-ins put on the simulated GPU."""

import os
import time

from helpers import by_another_tool, cli, eventually


def test_work_shows_as_utilisation_until_it_is_switched_off_or_frozen(rig):
    busy, idle = rig.start(), rig.start(zeros=0.5)
    nvml = rig.host.nvml
    nvml.gpus()

    def load():
        return nvml.activity(0), nvml.process_loads(0, time.time() - 0.5)

    def is_hot():
        hot, by_pid = load()
        warmer = hot.celsius > cold.celsius and hot.watts > cold.watts
        return by_pid.keys() == {busy.pid} and 70 < hot.utilization <= 80 and warmer

    cold, by_pid = load()
    assert (cold.utilization, by_pid) == (0, {})
    for stop in (
        lambda: busy.order("work", percent=0),
        lambda: by_another_tool(busy.pid, "lock", "checkpoint"),
    ):
        busy.order("work", percent=80)
        eventually(is_hot)
        stop()
        eventually(lambda: load() == (cold, {}))
    assert idle.order("verify")


def test_the_demo_has_several_gpus_and_leaves_nothing_behind(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    shown = cli("list", "--demo", env=os.environ | {"TMPDIR": str(scratch)}).stdout
    rows = [line for line in shown.splitlines() if "stand-in " in line]
    assert len(rows) == 5 and sum("checkpointed" in row for row in rows) == 1
    assert not list(scratch.iterdir())
