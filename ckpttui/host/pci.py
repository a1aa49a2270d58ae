"""Reads from sysfs how a GPU is connected to the host."""

from contextlib import suppress
from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")
_WIDTHS = range(1, 33)  # virtual bridges report 0 or 255


def slot_width(bus_id: str) -> int | None:
    """The lanes of the narrowest port above the device: its slot, or a switch's uplink."""
    widths = []
    for port in (DEVICES / bus_id).resolve().parents:
        with suppress(OSError, ValueError):
            widths.append(int((port / "max_link_width").read_text()))
    return min((width for width in widths if width in _WIDTHS), default=None)
