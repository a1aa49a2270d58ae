"""Two seeded campaigns under faults, on stand-ins or on a real GPU.

`rounds` makes random requests, and injects faults into their workers. `sharing` gives work to more
jobs than fit, while it disturbs their sharer.

CKPTTUI_CAMPAIGN_CYCLES and CKPTTUI_CAMPAIGN_SEED choose the length and the seed. A seed fixes
the requests and faults but not the scheduling of threads, so a replay may need a few tries.
"""

import os

from helpers import ROOT

CYCLES_VARIABLE, SEED_VARIABLE = "CKPTTUI_CAMPAIGN_CYCLES", "CKPTTUI_CAMPAIGN_SEED"
# A round of the sharing campaign takes about as long as this many cycles.
CYCLES_PER_SHARING_ROUND = 10


def cycles_wanted(default):
    return int(os.environ.get(CYCLES_VARIABLE, default))


def seed_wanted():
    return int(os.environ.get(SEED_VARIABLE, 1))


def environment_with_kit():
    """For a process that imports this package."""
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = os.pathsep.join(map(str, (ROOT, ROOT / "tests" / "kit", *inherited)))
    return os.environ | {"PYTHONPATH": path}


def print_counts(counts):
    for name, counter in counts.items():
        figures = ", ".join(f"{key} {count}" for key, count in counter.most_common())
        print(f"  {name}: {figures}", flush=True)
