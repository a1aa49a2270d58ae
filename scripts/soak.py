"""Prints the screen's memory use over this many minutes, on stand-ins.

It refreshes twenty times as often as usual, and every few seconds a process comes, is frozen,
is thawed and goes.
"""

import os
import time
from contextlib import ExitStack

import click
from cost import CKPTTUI, Terminal

from ckpttui.demo import fleet
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.support.text import MIB


@click.command(help=__doc__)
@click.argument("minutes", default=30)
def main(minutes):
    with fleet.demo() as simulation, ExitStack() as cleanup:
        os.environ[SIMULATION_VARIABLE] = str(simulation.directory)
        config = simulation.directory / "config.toml"
        config.write_text('refresh = "0.1s"')
        terminal, cycles = Terminal([*CKPTTUI, "--config", config], cleanup), 0
        terminal.wait_for(b"checkpointed")
        for minute in range(1, minutes + 1):
            while time.monotonic() < terminal.began + 60 * minute:
                with fleet.start_stand_in(simulation, "stand-in", 64 * MIB) as job:
                    terminal.idle(0.3)
                    os.write(terminal.fd, f"/{job.pid}\r".encode())
                    for key, state in ((b"f", "checkpointed"), (b"r", "running")):
                        terminal.idle(0.5)
                        terminal.press(key, b"Takes about")
                        terminal.press(b"\r", f"{job.pid} {state}: ".encode())
                    os.write(terminal.fd, b"\x1b")
                terminal.idle(0.5)
                cycles += 1
            rss = terminal.process.memory_info().rss / MIB
            print(f"{minute} min, {cycles} cycles: {rss:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
