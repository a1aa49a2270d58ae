"""A message on a service thread's pipes."""

from msgspec import Struct

from ckpttui.support.text import printable

_BYTES_IN_A_LINE = 12
HOW_TO_READ = "→ goes to it, ← is its answer, and … is the rest of a 2064-byte message."


class PipeMessage(Struct, frozen=True):
    pid: int
    is_answer: bool
    fd: int  # the process's own number for the pipe
    size: int
    start: bytes  # all that ckpttui filled in. The rest is zeros
    meaning: str

    @property
    def route(self) -> str:
        return f"{'←' if self.is_answer else '→'} fd {self.fd:<3}"

    @property
    def hex(self) -> str:
        """Its first bytes, in groups of four and always in the same width."""
        shown = self.start[:_BYTES_IN_A_LINE]
        words = " ".join(shown[at : at + 4].hex() for at in range(0, len(shown), 4))
        return f"{words}{' …' if self.size > len(shown) else ''}".ljust(
            _BYTES_IN_A_LINE // 4 * 9 + 1
        )

    def __str__(self) -> str:
        return f"{self.route} {self.hex}  {printable(self.meaning)}"
