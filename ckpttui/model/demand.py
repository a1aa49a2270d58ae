"""What a process asks of its sharer. Times are on `time.monotonic`."""

from msgspec import Struct


class RoomRequest(Struct, frozen=True):
    """A CUDA call that waits for room on a GPU."""

    serial: int
    gpu_uuid: str
    bytes: int | None  # `None` for a new context, whose size only the driver knows
    attempts: int  # more than 1 if room that was granted has turned out to be too little
    began_at: float
    asked_at: float  # of this attempt
    granted: bool | None = None  # `None` until the sharer has answered


class Demand(Struct, frozen=True):
    request: RoomRequest | None = None
    figures_asked: int = 0  # not 0 once it has asked how much it could have
    figures_asked_at: float | None = None  # while that question has no answer
    awaits_sharer: bool = False  # it makes no context until a sharer has taken or declined it
    is_claimed: bool = False  # some sharer has given it terms
    signalled_at: float | None = None  # when SIGINT or SIGTERM last found it away or waiting

    def asked_after(self, moment: float) -> bool:
        """Whether it has a question from after that moment which has no answer yet."""
        request = self.request
        for_room = request.asked_at if request and request.granted is None else None
        return any(at >= moment for at in (for_room, self.figures_asked_at) if at is not None)
