"""Measures the image commands' speed and peak memory, on a frozen process of this many GiB."""

import os
import subprocess
import tempfile
import time

import click

from ckpttui.support.text import GIB
from ckpttui.workloads.pattern import start_cuda_workload

SCANS = (["map"], ["find", "--u32", "103"], ["find", "--text", "no such words"])


@click.command(help=__doc__)
@click.argument("gib", default=64)
def main(gib):
    with tempfile.TemporaryDirectory() as scratch, start_cuda_workload(gib * GIB) as job:
        os.environ.update(XDG_STATE_HOME=scratch)
        subprocess.run(["ckpttui", "freeze", str(job.pid), "--boost"], check=True)
        for name, *flags in SCANS:
            began = time.monotonic()
            command = ["ckpttui", "image", name, str(job.pid), *flags, "--json"]
            scan = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(scan.pid, 0)
            assert status == 0
            speed = gib / (time.monotonic() - began)
            print(name, *flags, f"{speed:.1f} GiB/s, {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
