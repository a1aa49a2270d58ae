"""Names the ioctls that boost counted."""

from typing import NamedTuple

from ckpttui.model.events import Inside, Ioctl
from ckpttui.support import text

_NVIDIA, _UVM = ord("F"), 0
_RM_CONTROL, _RM_ALLOC = 0x2A, 0x2B
_OVERFLOW_KEY = (1 << 64) - 1

# The numbers are those of NVIDIA's open kernel modules.
_ESCAPES = {
    0x27: "RM_ALLOC_MEMORY",
    0x29: "RM_FREE",
    0x34: "RM_DUP_OBJECT",
    0x4A: "RM_VID_HEAP_CONTROL",
    0x4E: "RM_MAP_MEMORY",
    0x4F: "RM_UNMAP_MEMORY",
    0x57: "RM_MAP_MEMORY_DMA",
    0x58: "RM_UNMAP_MEMORY_DMA",
    0x5E: "RM_UPDATE_DEVICE_MAPPING_INFO",
    0xC8: "CARD_INFO",
    0xC9: "REGISTER_FD",
    0xCE: "ALLOC_OS_EVENT",
    0xCF: "FREE_OS_EVENT",
    0xD2: "CHECK_VERSION_STR",
    0xD6: "SYS_PARAMS",
    0xD7: "NUMA_INFO",
}
_CLASSES = {
    0x003E: "system memory",
    0x0040: "video memory",
    0x0041: "client",
    0x0079: "OS event",
    0x0080: "device",
    0x2080: "subdevice",
    0x50A0: "virtual memory",
    0x9067: "context share",
    0x90F1: "address space",
    0xA06C: "channel group",
}


class Row(NamedTuple):
    label: str
    calls: int | None
    seconds: float

    @property
    def cells(self) -> tuple[str, str, str]:
        time = f"{self.seconds * 1000:.1f} ms"
        return self.label, "" if self.calls is None else str(self.calls), time


def describe(inside: Inside, most_parts: int | None = None) -> list[Row]:
    """Lists the calls made on the image, and then each kind of ioctl with its details."""
    rows = [
        Row("image mmap", 1, inside.mmap_seconds),
        Row(f"memcpy of {text.size(inside.copied_bytes)}", None, inside.memcpy_seconds),
        Row("image munmap", 1, inside.munmap_seconds),
    ]
    rows = [row for row in rows if row.seconds]
    kinds: dict[str, list[Ioctl]] = {}
    for ioctl in inside.ioctls:
        kinds.setdefault(ioctl.kind, []).append(ioctl)
    for kind, parts in kinds.items():
        rows.append(Row(kind, sum(x.calls for x in parts), sum(x.seconds for x in parts)))
        rows += [Row(f"  {x.detail}", x.calls, x.seconds) for x in parts[:most_parts] if x.detail]
    return rows


def histogram(
    before: dict[int, tuple[int, int]], after: dict[int, tuple[int, int]]
) -> tuple[Ioctl, ...]:
    """What was added between two readings of boost's table, slowest first."""
    rows = []
    for key, (calls, nanoseconds) in after.items():
        earlier_calls, earlier_nanoseconds = before.get(key, (0, 0))
        if calls > earlier_calls:
            seconds = max(0, nanoseconds - earlier_nanoseconds) / 1e9
            rows.append(Ioctl(*_name(key), calls - earlier_calls, seconds))
    return tuple(sorted(rows, key=lambda row: -row.seconds))


def _name(key: int) -> tuple[str, str]:
    kind, number, allocated = key >> 40 & 0xFF, key >> 32 & 0xFF, key & 0xFFFFFFFF
    if key == _OVERFLOW_KEY:
        return "other", "too many kinds to list"
    if kind == _UVM:
        return "UVM", str(number)
    if kind != _NVIDIA:
        return "other", f"{kind:#04x} {number:#04x}"
    if number == _RM_CONTROL:
        return "RM_CONTROL", ""
    if number == _RM_ALLOC:
        return "RM_ALLOC", f"{allocated:#06x} {_CLASSES.get(allocated, '')}".rstrip()
    return "NV_ESC", _ESCAPES.get(number, f"{number:#04x}")
