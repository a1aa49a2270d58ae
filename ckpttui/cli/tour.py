"""`ckpttui tour`: the mechanism, one step at a time, on a process of its own."""

import os
import sys
import textwrap
from contextlib import ExitStack

import click

from ckpttui.cli import common
from ckpttui.cli.follow import follow
from ckpttui.demo import fleet
from ckpttui.errors import CkpttuiError, Failed
from ckpttui.image import edits, scan, summary, values
from ckpttui.image.locate import open_image
from ckpttui.model import Goal, Selection
from ckpttui.model.events import Outcome, Request
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.support import text
from ckpttui.support.spawn import python_module
from ckpttui.workloads import counter
from ckpttui.workloads.child import Child

_PLANTED = 424242


@click.command()
@click.option(
    "--pause/--no-pause", default=True, help="On a terminal, wait for Enter at each stop."
)
@common.pass_globals
def tour(options: common.Globals, pause: bool) -> None:
    """Freeze a counter, change it inside its image, and thaw it.

    Uses the real GPU where there is one, else a stand-in. It touches only a process of its own.
    """
    options.require_writable()
    with ExitStack() as cleanup:
        if options.host.nvml.gpus() and not options.host.simulated:
            child = Child(python_module("ckpttui.workloads.counter"), spec=None)
        else:
            simulation = cleanup.enter_context(fleet.empty_simulation())
            os.environ[SIMULATION_VARIABLE] = str(simulation.directory)
            options.host = simulation.host()
            child = fleet.start_stand_in(
                simulation, "counter", 64 * text.MIB, counter=True, tidy=True
            )
        cleanup.enter_context(child)
        _Tour(child, options, pause and sys.stdin.isatty()).run()


class _Tour:
    def __init__(self, child: Child, options: common.Globals, pause: bool):
        self._monitor, self._host = options.monitor(), options.host
        self._route, self._pause = options.route, pause
        self._pid, self._port = child.pid, child.greeting["port"]
        self._stops = 0

    def run(self) -> None:
        pid = self._pid
        self._stop(f"Process {pid} keeps a counter on the GPU and nowhere else. A ping adds one.")
        count = self._ping()
        self._show_figures()

        self._stop("Lock: GPU work finishes, and the next CUDA call waits. Nothing moves yet.")
        self._act(Goal.LOCK)

        self._stop(
            "Checkpoint: the driver copies the GPU's state into the process's own memory, and "
            "lets go of the device. The fds and VMAs fall to 0, and RssAnon jumps."
        )
        self._act(Goal.CHECKPOINT)

        self._stop(f"That image is ordinary memory, so the {count} must be in it.")
        image, needle = open_image(self._monitor, self._host, pid), values.encode("u32", str(count))
        counts = scan.totals(scan.classify(image, lambda _: None))
        self._result(summary.headline(image))
        self._result(", ".join(summary.share(kind, counts) for kind in counts))
        self._command(f"ckpttui image find {pid} --u32 {count}")
        hits = scan.find(image, needle, scan.DEFAULT_HIT_LIMIT, lambda _: None)
        if hits.alone != 1:
            raise CkpttuiError(f"{hits.alone} places could be the counter, so none is changed")
        offset = hits.offsets[0]
        found = f"{len(hits.offsets)}{'+' * hits.truncated} found"
        self._result(f"{found}; one stands alone in a zero page, at {offset:#x}")

        self._stop(f"Write {_PLANTED} there.")
        self._command(f"ckpttui image write {pid} {offset:#x} --u32 {_PLANTED} --yes")
        edits.write(
            self._monitor, self._host, image, offset, needle, values.encode("u32", str(_PLANTED))
        )

        self._stop("Thaw: the driver rebuilds the context, copies the image back and unlocks.")
        self._act(Goal.THAW)

        self._stop("The program has noticed nothing. It adds one to whatever the GPU holds.")
        if (answer := self._ping()) != _PLANTED + 1:
            raise Failed(f"The counter answered {answer}, not {_PLANTED + 1}")

    def _stop(self, words: str) -> None:
        if self._stops and self._pause:
            click.prompt("\nPress Enter", default="", show_default=False, prompt_suffix=" ")
        self._stops += 1
        common.say()
        label = "[SIMULATED] " * self._host.simulated
        for line in textwrap.wrap(f"{self._stops}. {label}{words}", 78, subsequent_indent="   "):
            common.say(line)

    def _command(self, line: str) -> None:
        common.say(f"   $ {line}")

    def _result(self, line: str) -> None:
        common.say(f"     {line}")

    def _ping(self) -> int:
        self._command(f"echo ping | nc -u -w1 127.0.0.1 {self._port}")
        answer = counter.ping(self._port)
        self._result(str(answer))
        return answer

    def _act(self, goal: Goal) -> None:
        self._command(f"ckpttui {goal} {self._pid}")
        timeline = follow(Request(goal, (self._pid,), route=self._route), quiet=True)
        if not timeline.finished or timeline.finished.outcome is not Outcome.DONE:
            raise Failed(". ".join(timeline.reasons()) or "The tour was interrupted")
        self._result(", ".join(map(str, timeline.legs)))
        self._show_figures()

    def _show_figures(self) -> None:
        if now := self._monitor.snapshot(Selection((self._pid,))).process(self._pid):
            usage = now.usage
            self._result(
                f"{now.state}: GPU {text.size(now.gpu_bytes)}, NVIDIA fds {usage.nvidia_fds}, "
                f"NVIDIA VMAs {usage.nvidia_vmas}, RssAnon {text.size(usage.rss_anon_bytes)}"
            )
