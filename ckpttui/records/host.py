"""The host that ckpttui looks at: its GPUs, its processes and its ledger."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ckpttui.host import procfs
from ckpttui.host.nvml import Nvml
from ckpttui.records.ledger import Ledger


@dataclass(frozen=True)
class Host:
    """The demo replaces these and nothing else."""

    nvml: Nvml
    ledger: Ledger
    device_prefix: str = "/dev/nvidia"
    pids: Callable[[], Iterable[int]] = procfs.pids
    simulated: bool = False
    history_directory: Path | None = None  # if not the user's own
    cannot_save: Callable[[], str | None] = lambda: None  # why nothing can be saved or loaded
