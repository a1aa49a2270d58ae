"""A process that a sharer has selected. The arbiter keeps track of where it is."""

import threading
from dataclasses import dataclass, field

from msgspec.structs import replace

from ckpttui.model import Process, Share, Terms


@dataclass(eq=False)
class Member:
    process: Process
    terms: Terms
    first_seen: Process  # since then it may have overwritten its command line
    is_provisional: bool = False  # it is selected by GPU, and is on none yet
    is_deselected: bool = False  # by a change of the config. It stays a member until it runs
    copied_at: float = float("-inf")  # in seconds since boot, like the next
    shrink_failed_at: float = float("-inf")  # of its host copy
    copy_lock: threading.Lock = field(default_factory=threading.Lock)  # for a change to that

    @property
    def past_names(self) -> list[Process]:
        """The process for selectors: under each command line, and on the GPU that it asks for."""
        process, first, request = self.process, self.first_seen, self.process.room_request
        if request and not process.gpu_uuids:
            process = replace(process, shares=(Share(process.pid, request.gpu_uuid, 0),))
        if process.command == first.command:
            return [process]
        return [process, replace(process, command=first.command, retitled=first.retitled)]

    @property
    def exemption(self) -> str | None:
        return "it is no longer selected" if self.is_deselected else self.terms.exemption

    @property
    def terms_in_force(self) -> Terms:
        return replace(self.terms, exemption=self.exemption) if self.is_deselected else self.terms
