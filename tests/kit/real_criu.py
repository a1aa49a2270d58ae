"""The real CRIU for tests, and a stand-in that can be saved and loaded."""

import ctypes
import json
import os
import signal
import socket
from contextlib import contextmanager, suppress

import psutil
from helpers import ROOT, customised, lacking

from ckpttui.demo.gpu import IN_CONTAINERS, Simulation
from ckpttui.monitor.snapshots import Monitor
from ckpttui.saved import criu

_PR_SET_CHILD_SUBREAPER = 36

# It takes orders over TCP, since a load cuts its pipes.
LOADABLE = """
import json, os, socket
from ckpttui.demo import standin

listener = socket.create_server(("127.0.0.1", 0))
obey = standin._carry_out

def serve(*state):
    while True:
        with listener.accept()[0] as client:
            order = json.loads(client.recv(4096))
            print("ordered to", order["do"], flush=True)
            answer = eval(order["code"]) if order["do"] == "eval" else obey(order, *state)
            client.sendall(json.dumps(answer).encode() + b"\\n")

def leave_stdin(order, *state):
    print(listener.getsockname()[1], flush=True)
    serve(*state)

standin._carry_out = leave_stdin
"""


@contextmanager
def real_criu(monkeypatch):
    """Puts scripts/fetch-criu's copy on PATH, and makes loaded processes children of this one.

    Yields a function that ends all that has been started or loaded since. It also runs at the end.
    """

    def end_all():
        """Orphans become children of this process, a generation at a time."""
        while children := [x for x in psutil.Process().children() if x.pid not in earlier]:
            for child in children:
                end(child.pid)

    monkeypatch.setenv("PATH", f"{ROOT}/.criu/bin", prepend=os.pathsep)
    try:
        criu.find()
    except criu.Unusable as error:
        lacking(f"{error}: run scripts/fetch-criu")
    earlier, prctl = {each.pid for each in psutil.Process().children()}, ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield end_all
    finally:
        end_all()
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def follow_loads(rig):
    """The simulated GPU then knows a stand-in by a lock, which a load brings back."""
    (rig.simulation.directory / IN_CONTAINERS).touch()
    rig.simulation = Simulation(rig.simulation.directory)
    rig.host = rig.simulation.host()
    rig.monitor = Monitor(rig.host)


def flip_a_bit(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


def end(pid):
    """Kills a child of this process, original or loaded, and frees its pid."""
    with suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


class Loadable:
    """`code` runs in the stand-in before it starts."""

    def __init__(self, rig, code="", launcher=(), **options):
        child = rig.start(wrapper=[*launcher, *customised(LOADABLE + code)], **options)
        self.pid, self._port = child.pid, child.order("listen")
        rig.cleanup.callback(end, self.pid)

    def order(self, do, **details):
        with socket.create_connection(("127.0.0.1", self._port), timeout=60) as client:
            client.sendall(json.dumps({"do": do, **details}).encode())
            return json.loads(client.makefile().readline())
