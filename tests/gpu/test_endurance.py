import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest
from helpers import boosted, cli, eventually, start_cli, state, usage

from ckpttui.support.text import MIB

from .programs import assert_same_as_untouched, training, workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]
CYCLES = int(os.environ.get("CKPTTUI_TEST_CYCLES", 100))
GOALS = {"freeze": "checkpointed", "thaw": "running"}


@pytest.mark.parametrize("flags", [["--no-guard", "--no-boost"], []], ids=["stock", "boost"])
def test_clients_killed_at_random_moments_lose_nothing(flags):
    chance = random.Random(1)
    endings = Counter()
    with workload(0.0625) as job:
        usual_seconds = {goal: seconds_for(goal, job.pid, *flags) for goal in GOALS}
        for _ in range(CYCLES):
            for goal, wanted in GOALS.items():
                arguments = [goal, str(job.pid), *flags]
                client = start_cli(*arguments)
                time.sleep(chance.uniform(0, usual_seconds[goal]))
                if killed := client.poll() is None:
                    os.killpg(client.pid, chance.choice([signal.SIGKILL, signal.SIGHUP]))
                client.wait()
                outlived = await_worker(arguments) and killed
                client.communicate()
                if (now := state(job.pid)) == wanted:
                    endings["outlived its client" if outlived else "was over"] += 1
                else:
                    assert now in GOALS.values()
                    endings["was given up by its worker" if outlived else "had not begun"] += 1
                    cli(*arguments)
            assert job.order("verify")
    print(flags, "at the kill, the transition", dict(endings))
    assert endings["outlived its client"]


def seconds_for(*arguments):
    began = time.monotonic()
    cli(*arguments)
    return time.monotonic() - began


def await_worker(arguments):
    """Tells whether there was one. A forked worker keeps its client's command line."""

    def workers():
        return [
            each
            for each in psutil.process_iter(["cmdline"])
            if (each.info["cmdline"] or [])[-len(arguments) :] == arguments
        ]

    found = bool(workers())
    eventually(lambda: not workers())
    return found


def test_boosted_cycles_change_no_result_and_leak_nothing(pytorch):
    with training() as trainer:
        for cycle in range(CYCLES):
            assert boosted("freeze", trainer.pid, "--boost") and boosted("thaw", trainer.pid)
            if cycle == 4:
                early = usage(trainer.pid)
        late, steps = usage(trainer.pid), trainer.order("steps")["steps"]
        print("fds, threads, RssAnon after 5 cycles:", early, "after all:", late, "steps:", steps)
        assert steps > CYCLES
        assert_same_as_untouched(trainer)
        assert late[:2] == early[:2] and late[2] < early[2] + 16 * MIB
