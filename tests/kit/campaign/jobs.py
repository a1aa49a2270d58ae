"""The processes that a campaign acts on, and what can be asked of them without a monitor."""

import signal
import subprocess
import threading
from contextlib import suppress

from helpers import eventually, state

from ckpttui.control.signals import send_signal
from ckpttui.errors import ProcessGone
from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.model import State

TIMEOUT = 20
# Has the shell with pid $0 start the command on this process's input and output, and then ends.
# A subshell sends the line, since a redirection here would replace that output for a moment.
_START_UNDER_SHELL = """
line="{ kill $$; exec $(printf '%q ' "$@"); } </proc/$$/fd/0 >/proc/$$/fd/1 & disown"
(echo "$line" >/proc/$0/fd/0)
exec sleep 60
"""


class Violation(Exception):
    """An invariant does not hold."""


class Loss(Violation):
    """A process died, cannot be restored, or has wrong data."""


class Tree(list):
    """Jobs that are the children of one launcher, which uses no CUDA."""

    def __init__(self):
        self._launcher = subprocess.Popen(["bash"], stdin=subprocess.PIPE, start_new_session=True)
        self.pid = self._launcher.pid
        # A `Child` that is started with this wrapper becomes the launcher's.
        self.wrapper = ["bash", "-c", _START_UNDER_SHELL, str(self.pid)]

    def end_jobs(self):
        while self:
            self.pop().close()

    def close(self):
        self.end_jobs()
        self._launcher.communicate()


class Job:
    """A `busy` one queries and launches on threads all the time, so it dies if unguarded."""

    def __init__(self, child, busy):
        self.child, self.pid, self.busy = child, child.pid, busy
        self.id = procfs.identify(self.pid)
        self.state, self.guarded = State.RUNNING, False
        self.has_large_allocation = not busy
        self.can_be_parked = False  # as a monitor last showed it

    def check_alive(self):
        if not procfs.is_alive(self.id):
            raise Loss(f"{self.pid} died")

    def ask_driver(self):
        """The answer waits for a step that a killed worker left behind.

        The helper runs a command only after a message, so it takes a second one to wait for that.
        """
        state(self.pid)
        self.state = state(self.pid)
        if self.state is State.RUNNING and (page := StatusPage.find(self.pid)):
            with page:
                self.state = State.PARKED if page.read().park.parked_bytes else State.RUNNING

    def ask(self, order, **details):
        watchdog = threading.Timer(TIMEOUT, self.signal, [signal.SIGKILL])
        watchdog.start()
        try:
            return self.child.order(order, **details)
        finally:
            if watchdog.finished.is_set():
                raise Violation(f"{self.pid} is {self.state}, but held: no answer to {order}")
            watchdog.cancel()

    def check_data(self):
        if self.ask("verify") is not True:
            raise Loss(f"{self.pid} has wrong data")

    def change_data(self):
        """Makes a kept host copy out of date, where the job knows how. It is running."""

    def check_at_the_end(self):
        """For what can be checked only once. It is running."""

    def signal(self, number):
        with suppress(ProcessGone):
            send_signal(self.id, number)

    def close(self):
        self.signal(signal.SIGKILL)
        eventually(lambda: not procfs.is_alive(self.id))
        self.child.close()
