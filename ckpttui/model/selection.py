"""Which processes."""

from msgspec import Struct

from ckpttui.model.process import (
    Process,
)


class Selection(Struct, frozen=True):
    """Which processes a request is about."""

    pids: tuple[int, ...]
    tree: bool = False  # their descendants too

    def covers(self, process: Process) -> bool:
        return process.pid in self.pids or (
            self.tree and not set(self.pids).isdisjoint(process.ancestors)
        )
