"""The real CRIU for tests, and a stand-in that can be saved and loaded."""

import ctypes
import json
import os
import signal
import socket
import sys
from contextlib import contextmanager, suppress

from helpers import ROOT, customised, lacking

from ckpttui.demo.gpu import FOLLOWS_LOADS
from ckpttui.saved import criu

_PR_SET_CHILD_SUBREAPER = 36

# The simulated GPU knows a process by its start time, which is new after a load. So this runs the
# real CRIU and then tells the GPU, and the stand-in below keeps what the GPU was told.
_TELLING_THE_GPU = """#!/bin/sh
{criu} "$@" || exit
[ "$1" = restore ] || exit 0
exec {python} -c '
from ckpttui.demo.gpu import Path, Simulation, procfs
simulation = Simulation(Path("{simulation}"))
for slot in simulation.slots():
    if procfs.is_process(slot.pid):
        simulation.write(slot._replace(started=procfs.stat(slot.pid).started))
'
"""
# It takes orders over TCP, since a load cuts its pipes.
LOADABLE = """
import json, os, socket
from ckpttui.demo import gpu, standin

write = gpu.Simulation.write

def write_keeping_the_start(simulation, slot):
    known = next((each for each in simulation.slots() if each.pid == slot.pid), slot)
    write(simulation, slot._replace(started=known.started))

gpu.Simulation.write = write_keeping_the_start
listener = socket.create_server(("127.0.0.1", 0))
obey = standin._carry_out

def serve(*state):
    while True:
        with listener.accept()[0] as client:
            order = json.loads(client.recv(4096))
            print("ordered to", order["do"], flush=True)
            answer = eval(order["code"]) if order["do"] == "eval" else obey(order, *state)
            client.sendall(json.dumps(answer).encode())

def leave_stdin(order, *state):
    print(listener.getsockname()[1], flush=True)
    serve(*state)

standin._carry_out = leave_stdin
"""


@contextmanager
def real_criu(monkeypatch):
    """Puts scripts/fetch-criu's copy on PATH, and makes loaded processes children of this one."""
    monkeypatch.setenv("PATH", f"{ROOT}/.criu/bin", prepend=os.pathsep)
    try:
        criu.find()
    except criu.Unusable as error:
        lacking(f"{error}: run scripts/fetch-criu")
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def tell_gpu_of_loads(rig, directory, monkeypatch):
    values = {"criu": criu.find().path, "simulation": rig.simulation.directory}
    (directory / "criu").write_text(_TELLING_THE_GPU.format(python=sys.executable, **values))
    (directory / "criu").chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    (rig.simulation.directory / FOLLOWS_LOADS).touch()


def end(pid):
    """Kills a child of this process, original or loaded, and frees its pid."""
    with suppress(ChildProcessError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


class Loadable:
    """`code` runs in the stand-in before it starts."""

    def __init__(self, rig, code="", **options):
        child = rig.start(wrapper=customised(LOADABLE + code), **options)
        self.pid, self._port = child.pid, child.order("listen")
        rig.cleanup.callback(end, self.pid)

    def order(self, do, **details):
        with socket.create_connection(("127.0.0.1", self._port), timeout=60) as client:
            client.sendall(json.dumps({"do": do, **details}).encode())
            return json.loads(client.makefile().read())
