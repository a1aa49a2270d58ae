"""Which CPUs are on the same NUMA node as a GPU."""

from collections.abc import Iterable
from pathlib import Path

from ckpttui.model import Gpu

PCI_DEVICES = Path("/sys/bus/pci/devices")


def near_cpus(gpus: Iterable[Gpu]) -> int:
    """A bit for each CPU. 0 where that is not known, which leaves the choice to the kernel."""
    mask = 0
    for gpu in gpus:
        try:
            words = (PCI_DEVICES / (gpu.bus_id or "none") / "local_cpus").read_text()
            mask |= int(words.replace(",", ""), 16)
        except (OSError, ValueError):
            return 0
    return mask
