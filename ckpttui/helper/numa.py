"""Finds the CPUs that are on the same NUMA node as a GPU."""

from collections.abc import Iterable
from pathlib import Path

from ckpttui.model import Gpu

PCI_DEVICES = Path("/sys/bus/pci/devices")


def near_cpus(gpus: Iterable[Gpu]) -> int:
    """Returns a bit for each CPU. It is 0 if they are not known, and the kernel then chooses."""
    mask = 0
    for gpu in gpus:
        try:
            words = (PCI_DEVICES / (gpu.bus_id or "none") / "local_cpus").read_text()
            mask |= int(words.replace(",", ""), 16)
        except (OSError, ValueError):
            return 0
    return mask
