"""Plays a recording, or two of them together, from the same events as the live plot."""

import time

from rich.text import Text
from textual.app import ComposeResult
from textual.screen import Screen

from ckpttui.history import describe
from ckpttui.history.recording import Recording, up_to
from ckpttui.measure.timeline import Timeline
from ckpttui.settings.themes import Palette
from ckpttui.tui import paint
from ckpttui.tui.base import Appearance, BaseApp, Painted, in_order, palette_of
from ckpttui.tui.plots.plot import TransferPlot
from ckpttui.tui.screens.page import Page

_SPEEDS = (0.1, 0.25, 0.5, 1, 2, 4, 8, 16)
_FRAME = 0.1
_SEEK_SHARE = 0.05


class ReplayScreen(Page):
    BINDINGS = in_order(
        ("space", "pause", "play or pause"),
        ("left", "seek(-1)", "seek", "←→"),
        ("right", "seek(1)"),
        ("home", "seek(-100)"),
        ("end", "seek(100)"),
        ("plus,equals_sign,up", "speed(1)", "speed", "+-"),
        ("minus,down", "speed(-1)"),
    )

    def __init__(self, recordings: list[Recording]) -> None:
        super().__init__()
        self.moment, self.speed, self.playing = 0.0, 1.0, True
        self._recordings = recordings
        self._length = max(0.001, *(recording.seconds for recording in recordings))
        self._ticked_at = time.monotonic()

    def compose_body(self) -> ComposeResult:
        yield TransferPlot()
        yield Painted(id="account")

    def on_mount(self) -> None:
        self.set_interval(_FRAME, self._tick)

    def action_pause(self) -> None:
        self.playing = not self.playing
        self._move_to(0 if self.playing and self.moment >= self._length else self.moment)

    def action_seek(self, by: int) -> None:
        self._move_to(self.moment + by * _SEEK_SHARE * self._length)

    def action_speed(self, by: int) -> None:
        self.speed = _SPEEDS[max(0, min(_SPEEDS.index(self.speed) + by, len(_SPEEDS) - 1))]
        self.redraw()

    def redraw(self) -> None:
        recordings, palette = self._recordings, palette_of(self)
        simulated = any(recording.simulated for recording in recordings)
        clock = f"{self.moment:.2f} of {self._length:.2f} s at {self.speed:g}x"
        self.frame(f"Replay  {clock}{'' if self.playing else '  paused'}", simulated)
        timelines = [up_to(recording, self.moment) for recording in recordings]
        names = list(map(describe.name, recordings))
        self.query_one(TransferPlot).plot(timelines, names, simulated, self._length)
        self.query_one("#account", Painted).show(accounts(recordings, palette))

    def _tick(self) -> None:
        now, before = time.monotonic(), self._ticked_at
        self._ticked_at = now
        if self.playing:
            self._move_to(self.moment + (now - before) * self.speed)

    def _move_to(self, moment: float) -> None:
        self.moment = max(0, min(moment, self._length))
        self.playing &= self.moment < self._length
        self.redraw()


def accounts(recordings: list[Recording], palette: Palette) -> Text:
    """One recording in full; of two, each one's result and diagnosis."""
    lines: list[paint.Part] = []
    for recording in recordings:
        heading, account = (
            describe.heading(recording),
            describe.account(Timeline.of(recording.events)),
        )
        if len(recordings) > 1:
            lines += [(heading[1], "bold"), *account[-1:]]
        else:
            lines += [*account, *((each, palette.muted) for each in heading[::2])]
    return paint.block(lines)


class ReplayApp(BaseApp):
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, recordings: list[Recording], appearance: Appearance) -> None:
        super().__init__(appearance)
        self._recordings = recordings

    def get_default_screen(self) -> Screen[None]:
        return ReplayScreen(self._recordings)
