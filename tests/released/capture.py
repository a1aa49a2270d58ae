"""Wrote files/ by running release 0.1.0. What it wrote is never regenerated or edited.

Usage, in an unpacked release: PYTHONPATH=. python capture.py DIRECTORY
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import surface

from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation


def capture(output, scratch):
    simulation = Simulation.create(
        scratch, (fleet.simulated_gpu(0, 256 << 20, None),), "580.178.04"
    )
    os.environ["CKPTTUI_SIMULATION"] = str(scratch)
    os.environ["XDG_CONFIG_HOME"] = os.environ["XDG_STATE_HOME"] = str(scratch)

    def keep(pattern, name):
        (found,) = scratch.rglob(pattern)
        shutil.copyfile(found, output / name)

    with fleet.start_stand_in(simulation, "python train.py", 8 << 20) as job:
        surface.run("freeze", job.pid, "--note", "lent to the eval")
        keep(f"ckpttui-{job.pid}-*.json", "ledger.json")
        keep("history/*.json", "history.json")
        surface.run("export", "last", "-o", output / "export.json")
        surface.run("export", "last", "-o", output / "export.csv")
        surface.run("image", "write", job.pid, 4096, "--u32", 7, "--yes")
        keep("edits.jsonl", "edits.jsonl")
        surface.run("image", "undo", job.pid)
        surface.run("thaw", job.pid)
        keep("ckpttui-tally-*.json", "tally.json")
        keys, metrics = surface.outputs(job.pid)
    pinned = {"json": keys, "metrics": metrics, "flags": surface.flags(), "api": surface.api()}
    for name, lines in pinned.items():
        (output / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(lines)))
    # People write these two. They are the release's own examples.
    shutil.copyfile("themes/light.toml", output / "theme.toml")
    example = re.search(r"```toml\n(.*?)```", Path("docs/config.md").read_text(), re.S)[1]
    (output / "config.toml").write_text(example)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        capture(Path(sys.argv[1]).resolve(), Path(directory))
