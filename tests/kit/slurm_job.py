"""A stand-in as a Slurm task. It connects to the test, which then gives it orders."""

import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

from confinement import DROP_PRIVILEGES

from ckpttui.demo.gpu import Simulation
from ckpttui.host.system import name_this_thread
from ckpttui.monitor.wiring import SIMULATION_VARIABLE


def pretend_to_use_nccl():
    name_this_thread("pt_nccl_watchdg")
    time.sleep(3600)


def main(address, *options):
    simulation = Simulation(Path(address).parent / os.environ["SLURMD_NODENAME"] / "gpu")
    greeting = {
        "node": os.environ["SLURMD_NODENAME"],
        "gpu": int(os.environ["CUDA_VISIBLE_DEVICES"]),
        "free": [simulation.free_bytes(gpu.index) for gpu in simulation.gpus],
    }
    if "nccl" in options:
        threading.Thread(target=pretend_to_use_nccl, daemon=True).start()
    with socket.socket(socket.AF_UNIX) as test:
        test.connect(address)
        test.sendall(json.dumps(greeting).encode() + b"\n")
        os.dup2(test.fileno(), 0)
        os.dup2(test.fileno(), 1)
    # As on a real node, the hooks are root's and the task is not.
    os.environ[SIMULATION_VARIABLE] = str(simulation.directory)
    exec(DROP_PRIVILEGES, {})


if __name__ == "__main__":
    main(*sys.argv[1:])
