"""The check on the tests' own signals. Every real signal here goes to a process started here."""

import os
import signal
import subprocess
from contextlib import contextmanager

import psutil
import pytest
from helpers import eventually
from own_processes import ForeignProcess, own, own_group

from ckpttui.control.signals import send_signal
from ckpttui.host import procfs

SENDERS = {
    "kill": lambda pid: os.kill(pid, signal.SIGKILL),
    "killpg": lambda pid: os.killpg(os.getpgid(pid), signal.SIGKILL),
    "psutil": lambda pid: psutil.Process(pid).kill(),
    "pidfd": lambda pid: send_signal(procfs.identify(pid), signal.SIGKILL),
}


@contextmanager
def orphan(environment):
    """Yields its pid, and a function that tells whether it still runs. It ends with its input."""
    pipe, script = subprocess.PIPE, "exec 3<&0; cat <&3 & echo $!"
    with subprocess.Popen(
        ["/bin/sh", "-c", script], stdin=pipe, stdout=pipe, env=environment, start_new_session=True
    ) as shell:
        pid = int(shell.stdout.readline())
        shell.wait()

        def echoes():
            os.write(shell.stdin.fileno(), b"\n")
            return shell.stdout.readline() == b"\n"

        assert echoes()
        yield pid, echoes


@pytest.mark.parametrize("way", SENDERS)
def test_a_process_that_looks_like_a_strangers_is_not_signalled(way):
    with orphan({"PATH": os.defpath}) as (pid, echoes):
        with pytest.raises(ForeignProcess):
            SENDERS[way](pid)
        assert echoes()


@pytest.mark.parametrize("way", SENDERS)
def test_an_orphan_that_a_test_started_is_signalled(way):
    with orphan(os.environ) as (pid, _):
        identity = procfs.identify(pid)
        SENDERS[way](pid)
        eventually(lambda: not procfs.is_alive(identity))


@pytest.mark.parametrize("check", [own, own_group])
@pytest.mark.parametrize("number", [-1, 0, 1])
def test_the_numbers_that_mean_init_or_everybody_are_refused(check, number):
    with pytest.raises(ForeignProcess):
        check(number)


def test_whoever_started_the_tests_is_refused():
    with pytest.raises(ForeignProcess):
        own(os.getppid())
