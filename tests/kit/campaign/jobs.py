"""A process that the campaign acts on, and what can be asked of it without ckpttui's monitor."""

import threading

from helpers import state

from ckpttui.model import State

PATIENCE = 20


class Violation(Exception):
    """ckpttui broke a promise."""


class Loss(Violation):
    """A process died, cannot be restored, or has wrong data."""


class Job:
    """A `busy` one queries and launches on threads all the time, so it dies if unguarded."""

    def __init__(self, child, busy):
        self.child, self.pid, self.busy = child, child.pid, busy
        self.state, self.guarded = State.RUNNING, False

    def check_alive(self):
        if (code := self.child.process.poll()) is not None:
            raise Loss(f"{self.pid} died with status {code}")

    def ask_driver(self):
        """The answer waits for a step that a killed worker left behind."""
        self.state = state(self.pid)

    def ask(self, order, **details):
        watchdog = threading.Timer(PATIENCE, self.child.process.kill)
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

    def check_at_the_end(self):
        """For what can be checked only once. It is running."""

    def close(self):
        self.child.close()
