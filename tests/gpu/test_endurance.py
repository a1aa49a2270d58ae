import os
import random
import signal
import time

import psutil
import pytest
from helpers import cli, count, eventually, start_cli, state

from ckpttui.host import procfs
from ckpttui.text import MIB

from .programs import assert_same_as_untouched, training, workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
CYCLES = 100


def test_clients_killed_at_random_moments_lose_nothing():
    chance = random.Random(1)
    overtaken = 0
    with workload(0.0625) as job:
        for _ in range(CYCLES):
            for goal, wanted in (("freeze", "checkpointed"), ("thaw", "running")):
                client = start_cli(goal, job.pid)
                time.sleep(chance.uniform(0.03, 0.5))
                killed = client.poll() is None
                if killed:
                    os.killpg(client.pid, chance.choice([signal.SIGKILL, signal.SIGHUP]))
                client.communicate()
                if client_left_a_worker(job.pid, goal):
                    overtaken += killed
                if state(job.pid) != wanted:
                    assert state(job.pid) != "locked"
                    cli(goal, job.pid)
            assert job.order("verify")
    print(f"{overtaken} of {2 * CYCLES} transitions outlived their client")
    assert overtaken


def client_left_a_worker(pid, goal):
    """Waits for it, if so. A forked worker keeps its client's command line."""

    def workers():
        return [
            each
            for each in psutil.process_iter(["cmdline"])
            if (each.info["cmdline"] or [])[-2:] == [goal, str(pid)]
        ]

    found = bool(workers())
    eventually(lambda: not workers())
    return found


def test_boosted_cycles_change_no_result_and_leak_nothing(pytorch):
    def usage():
        eventually(lambda: "ckpttui-boost" not in procfs.thread_names(pid).values())
        return count(pid, "fd"), count(pid, "task"), procfs.status(pid).number("RssAnon")

    with training() as trainer:
        pid = trainer.pid
        for cycle in range(CYCLES):
            cli("freeze", pid, "--boost")
            cli("thaw", pid)
            if cycle == 4:
                early = usage()
        late = usage()
        print("fds, threads, RssAnon after 5 cycles:", early, "after all:", late)
        assert late[:2] == early[:2] and late[2] < early[2] + 16 * MIB
        assert_same_as_untouched(trainer)
