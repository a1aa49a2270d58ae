"""A GPU, as NVML tells of it."""

from msgspec import Struct

from ckpttui.support.py310 import StrEnum
from ckpttui.support.text import figure


class Share(Struct, frozen=True):
    """The memory that one process holds on one GPU."""

    pid: int
    gpu_uuid: str
    bytes: int | None


class Chip(Struct, frozen=True):
    """What NVML tells of a GPU's silicon."""

    pci_device_id: int | None = None
    architecture: int | None = None
    compute_capability: tuple[int, int] | None = None


# A checkpoint failed with 25 MiB free on the GPU, and succeeded with 27 MiB.
CHECKPOINT_ROOM = 26 << 20
# The same in whole pages, and one more. It is the helper's own figure, and the size of a reserve.
LEAST_FREE = 28 << 20


class ComputeMode(StrEnum):
    """How many processes may have a context on a GPU."""

    DEFAULT = "default"  # any number
    EXCLUSIVE = "exclusive-process"  # one
    PROHIBITED = "prohibited"  # none


class Gpu(Struct, frozen=True):
    index: int
    uuid: str
    name: str
    total_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    utilization: int | None = None
    link_generation: int | None = None
    link_width: int | None = None
    best_link: tuple[int, int] | None = None  # the card's own generation and width
    bus_id: str | None = None
    persistent: bool | None = None
    mig: bool | None = None
    shares: tuple[Share, ...] | None = None
    mps_pids: tuple[int, ...] = ()
    problem: str | None = None
    other_shares: tuple[Share, ...] = ()  # of graphics programs and MPS clients
    unified: bool = False  # it has no memory of its own, and uses the host's
    chip: Chip = Chip()
    minor: int | None = None  # the N of /dev/nvidiaN
    compute_mode: ComputeMode | None = None
    # Only for the screen.
    celsius: int | None = None
    watts: float | None = None
    to_host_rate: float | None = None
    to_gpu_rate: float | None = None

    @property
    def identified(self) -> bool:
        """Whether `uuid` is its own, and not a placeholder for one that NVML did not give."""
        return self.uuid.startswith("GPU-")

    @property
    def unlisted_bytes(self) -> int:
        """Memory in use for which NVML names no process."""
        listed = sum(share.bytes or 0 for share in (*(self.shares or ()), *self.other_shares))
        return max(0, (self.used_bytes or 0) - listed)

    @property
    def link(self) -> str:
        return f"PCIe {figure(self.link_generation)} x{figure(self.link_width)}"

    @property
    def link_bytes_per_second(self) -> float | None:
        """The link's signalling rate in one direction, before packet overhead."""
        if not self.link_generation or not self.link_width:
            return None
        if self.link_generation < 3:
            return 250e6 * self.link_generation * self.link_width
        return 1e9 * 128 / 130 * (1 << (self.link_generation - 3)) * self.link_width


def total_bytes(shares: tuple[Share, ...] | None) -> int | None:
    if shares is None or any(share.bytes is None for share in shares):
        return None
    return sum(share.bytes or 0 for share in shares)
