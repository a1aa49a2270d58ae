"""The tour as a full screen for a room: a key a stop."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widgets import Digits

from ckpttui.model import Process
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.tour.displays import Command, Highlight, Pause, Reading, Result, Sight, Transfers
from ckpttui.tour.stage import Stage
from ckpttui.tour.stops import STOPS
from ckpttui.tui import paint
from ckpttui.tui.base import Appearance, BaseApp, Painted, in_background, in_order, palette_of, post
from ckpttui.tui.plots.plot import TransferPlot

_GAUGE_TEXT_WIDTH = 36  # with the pane's border and padding
_LEAST_FOR_HIGHLIGHT = 27  # as in the CSS
_ROOMY_HEIGHT = 30


@dataclass
class _Scene:
    """All that one stop has shown, kept so that the speaker can go back to it."""

    before: Process | None = None
    now: Process | None = None
    lines: list[Command | Result] = field(default_factory=list)
    highlight: Highlight | None = None
    transfers: Transfers | None = None


class TourApp(BaseApp):
    ENABLE_COMMAND_PALETTE = False
    # A presenter's remote sends Page Up and Page Down.
    BINDINGS = in_order(
        ("space,enter,right,pagedown", "forward"),
        ("left,backspace,pageup", "look_back"),
        ("T", "theme"),
        ("q,escape", "quit"),
    )
    CSS = """
    #tour-words { height: auto; min-height: 2; padding: 0 2; text-style: bold; }
    #tour-figures { height: 6; }
    #tour-highlight { width: 2fr; min-width: 27; }
    #tour-number { text-align: center; text-style: bold; color: $accent; }
    #tour-caption { height: 1; text-align: center; }
    #tour-gauges { width: 5fr; height: 6; }
    #tour-lines { height: auto; padding: 0 2; }
    #tour-keys { dock: bottom; }
    .roomy #tour-words, .roomy #tour-lines { padding: 1 4; }
    .roomy #tour-words { min-height: 4; }
    """
    VERTICAL_BREAKPOINTS = [(0, "tight"), (_ROOMY_HEIGHT, "roomy")]  # noqa: RUF012

    def __init__(self, stage: Stage, appearance: Appearance) -> None:
        super().__init__(appearance)
        self.failure: str | None = None
        self.visiting = False
        self._stage = stage
        self._scenes: list[_Scene] = []
        self._at = 0
        self._paused: Iterator[Sight] | None = None  # what is left of the latest stop

    def compose(self) -> ComposeResult:
        yield Painted(id="tour-title", classes="bar")
        yield Painted(id="tour-words")
        with Horizontal(id="tour-figures"):
            with Vertical(id="tour-highlight", classes="pane"):
                yield Digits(id="tour-number")
                yield Painted(id="tour-caption")
            yield Painted(id="tour-gauges", classes="pane lines")
        yield Painted(id="tour-lines")
        yield TransferPlot()
        yield Painted(id="tour-keys", classes="bar")

    def on_mount(self) -> None:
        self.theme_changed_signal.subscribe(self, lambda _: self._redraw())
        self._go_on()

    def on_resize(self) -> None:
        self.call_after_refresh(self._redraw)

    def action_forward(self) -> None:
        if self._at < len(self._scenes) - 1:
            self._at += 1
            self._redraw()
        elif self._can_go_on:
            self._go_on()

    def action_look_back(self) -> None:
        self._at = max(0, self._at - 1)
        self._redraw()

    @property
    def _can_go_on(self) -> bool:
        more = self._paused is not None or len(self._scenes) < len(STOPS)
        return more and not (self.visiting or self.failure)

    def _go_on(self) -> None:
        if self._paused is None:
            self._at = len(self._scenes)
            self._scenes.append(_Scene(now=self._scenes[-1].now if self._scenes else None))
        sights, scene = self._paused or STOPS[self._at].visit(self._stage), self._scenes[-1]
        self.visiting = True

        def visit() -> Iterator[Sight] | None:
            for sight in sights:
                if isinstance(sight, Pause):
                    return sights
                post(self, self._add, scene, sight)
            return None

        in_background(self, visit, self._rest, lambda failure: self._rest(None, failure))
        self._redraw()

    def _rest(self, paused: Iterator[Sight] | None, failure: str | None = None) -> None:
        self.visiting, self._paused, self.failure = False, paused, failure
        self._redraw()

    def _add(self, scene: _Scene, sight: Sight) -> None:
        match sight:
            case Command() | Result():
                scene.lines.append(sight)
            case Highlight():
                scene.highlight = sight
            case Reading(process):
                scene.before, scene.now = scene.now, process
            case Transfers():
                scene.transfers = sight
                return self._plot()
        return self._redraw()

    def _redraw(self) -> None:
        if not self._scenes:
            return
        palette, stop, scene = palette_of(self), STOPS[self._at], self._scenes[self._at]
        word = stop.badge(self._stage.host.simulated)
        badge = [paint.badge(word, palette.locked)] if word else []
        place = f"{self._at + 1} of {len(STOPS)}  "
        self._show("title", paint.line(*badge, place, (stop.title, f"bold {palette.accent}")))
        self._show("words", paint.block([stop.words]))
        number, caption = scene.highlight or ("", "")
        self.query_one(Digits).update(number)
        self._show("caption", paint.line(caption))
        self._show_gauges(scene, palette)
        self.query_one("#tour-gauges").display = stop.about_the_counter
        room_for_number = bool(number) and self.size.height >= _ROOMY_HEIGHT
        self.query_one("#tour-figures").display = stop.about_the_counter or room_for_number
        lines: list[paint.Part] = [
            (f"$ {each.line}", f"bold {palette.frozen}")
            if isinstance(each, Command)
            else f"  {each.line}"
            for each in scene.lines
        ]
        latest = scene is self._scenes[-1]
        if self.failure and latest:
            lines.append((f"The tour cannot go on: {self.failure}", f"bold {palette.danger}"))
        self._show("lines", paint.block(lines))
        self._plot()
        keys = [("Space", "next")] if self._can_go_on or not latest else []
        if self._at > 0:
            keys.append(("←", "back"))
        hints = paint.hints([*keys, ("T", "theme"), ("q", "quit")], palette)
        self._show("keys", paint.line(("working…  " if self.visiting else ""), hints))

    def _show(self, name: str, content: Text) -> None:
        self.query_one(f"#tour-{name}", Painted).show(content)

    def _plot(self) -> None:
        plot, transfers = self.query_one(TransferPlot), self._scenes[self._at].transfers
        plot.display = transfers is not None
        if transfers:
            simulated = self._stage.host.simulated and not STOPS[self._at].replays_without_a_gpu
            plot.plot(transfers.timelines, transfers.names, simulated, transfers.span)

    def _show_gauges(self, scene: _Scene, palette: Palette) -> None:
        pane = self.query_one("#tour-gauges", Painted)
        if not (now := scene.now):
            return pane.show(paint.line())
        state = f"{now.state or 'unknown'}{', waiting' if now.waiting else ''}"
        pane.entitle(paint.line(f"counter {now.pid}: ", (state, paint.state_colour(now, palette))))
        seen = [_gauges(each.now) for each in self._scenes if each.now]
        most = {name: max(each[name] or 0 for each in seen) for name in seen[0]}
        # The two sizes share a scale, so that the memory is seen to move from one to the other.
        most["GPU memory"] = most["RssAnon"] = max(most["GPU memory"], most["RssAnon"])
        room = min(self.size.width * 5 // 7, self.size.width - _LEAST_FOR_HIGHLIGHT)
        width, rows = max(1, room - _GAUGE_TEXT_WIDTH), []
        for name, count in _gauges(now).items():
            show = text.figure if name.startswith("NVIDIA") else text.size
            old, new = show(_gauges(scene.before or now)[name]), show(count)
            colour = palette.staging if name == "RssAnon" else palette.running
            bar = paint.bar((count or 0) / (most[name] or 1), width, colour, palette)
            change = f"{old} → {new}" if old != new else new
            rows.append(paint.line(f"{name:<12}", bar, (f" {change}", "bold")))
        return pane.show(paint.block(rows))


def _gauges(process: Process) -> dict[str, int | None]:
    return {
        "GPU memory": process.gpu_bytes,
        "NVIDIA fds": process.usage.nvidia_fds,
        "NVIDIA VMAs": process.usage.nvidia_vmas,
        "RssAnon": process.usage.rss_anon_bytes,
    }
