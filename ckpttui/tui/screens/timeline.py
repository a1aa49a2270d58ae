"""Browses the journal: a row for each process, and what happened under the cursor."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller

from textual import events
from textual.app import ComposeResult

from ckpttui.journal.database import Locations
from ckpttui.journal.reader import Reader
from ckpttui.records.host import Host
from ckpttui.support.moments import EXAMPLES, parse_moment
from ckpttui.tui import paint
from ckpttui.tui.base import in_background, in_order, palette_of
from ckpttui.tui.screens.page import Page
from ckpttui.tui.timeline import drawing
from ckpttui.tui.timeline.browser import Browser, View
from ckpttui.tui.timeline.drawing import HEADING_LINES, Margin
from ckpttui.tui.widgets.field import Field
from ckpttui.tui.widgets.lines import Lines

_FAR = 1 << 30
_LEAST_COLUMNS = 8

Command = Callable[[Browser], None]


class TimelineScreen(Page):
    """Commands run in their order, away from the thread that draws."""

    AUTO_FOCUS = ""
    BINDINGS = in_order(
        ("p", "do('go_to_wait', -1)", "previous wait"),
        ("n", "do('go_to_wait', 1)", "next"),
        ("w", "do('go_to_longest_wait')", "longest"),
        ("minus", "do('zoom', -1)", "zoom", "-+"),
        ("plus,equals_sign", "do('zoom', 1)"),
        ("left", "do('move', -1)"),
        ("right", "do('move', 1)"),
        ("less_than_sign,shift+left", "do('scroll', -1)", "scroll", "<>"),
        ("greater_than_sign,shift+right", "do('scroll', 1)"),
        ("g", "ask_for_time", "go to"),
        ("end", "do('go_to', 1e12)"),
        ("up", "do('select', -1)"),
        ("down", "do('select', 1)"),
        ("pageup", "do('page', -1)"),
        ("pagedown", "do('page', 1)"),
        ("home", f"do('select', {-_FAR})"),
        ("escape", "cancel"),
    )

    def __init__(self, host: Host, pid: int | None, refresh: float) -> None:
        super().__init__()
        self.view: View | None = None
        self._host, self._pid, self._refresh = host, pid, refresh
        self._browser: Browser | None = None
        self._commands: list[Command] = []
        self._is_busy, self._problem, self._remark = False, "", ""
        self._rows, self._legend, self._pane = Lines(), Lines(), Lines(classes="pane")
        self._rows.styles.height, self._legend.styles.height = "1fr", 1
        self._field = Field(self._go_to, placeholder=f"Go to a time: {EXAMPLES}")
        self._field.display = False

    @property
    def is_settled(self) -> bool:
        return bool(self.view or self._problem) and not self._is_busy

    def compose_body(self) -> ComposeResult:
        yield from (self._rows, self._legend, self._pane, self._field)

    def on_mount(self) -> None:
        self.set_interval(self._refresh, partial(self._run, Browser.renew))
        self.on_resize()

    def on_resize(self) -> None:
        self._pane.styles.height = self._pane_lines + 2
        self._run(methodcaller("resize", *self._room))

    def on_click(self, event: events.Click) -> None:
        column = event.screen_x - Margin.of(self.app.size.width).width
        if (row := event.screen_y - 1 - HEADING_LINES) < self._room[1]:
            self.action_do("point", column, row)

    def on_mouse_scroll_down(self) -> None:
        self.action_do("select", 1)

    def on_mouse_scroll_up(self) -> None:
        self.action_do("select", -1)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """While a time is typed, its keys are not commands."""
        return action == "cancel" or not self._field.display

    def action_do(self, command: str, *arguments: float) -> None:
        self._remark = ""
        self._run(methodcaller(command, *arguments))

    def action_ask_for_time(self) -> None:
        self._field.value, self._field.display = "", True
        self.set_focus(self._field)

    def action_cancel(self) -> None:
        if not self._field.display:
            return self.action_leave()
        self._field.display = False
        return self.set_focus(None)

    def redraw(self) -> None:
        palette, view, width = palette_of(self), self.view, self.app.size.width
        self.frame(drawing.title(view) if view else "Timeline", self._host.simulated)
        if view and not self._problem:
            view = view._replace(remark=self._remark)
            self._rows.show(drawing.lines(view, Margin.of(width), palette))
            self._legend.show([drawing.legend(view, palette)])
            name, lines = drawing.explanation(view, width - 4, self._pane_lines, palette)
            self._pane.entitle(name)
            self._pane.show(lines)
        elif self._problem:
            self._pane.show(paint.wrapped(self._problem, width - 4, palette.danger))

    @property
    def _pane_lines(self) -> int:
        return 6 if self.app.size.height < 40 else 8

    @property
    def _room(self) -> tuple[int, int]:
        """The columns of time, and the rows of processes."""
        width, height = self.app.size
        taken = 3 + HEADING_LINES + self._pane_lines + 2  # with the title, the legend and the keys
        return max(_LEAST_COLUMNS, width - Margin.of(width).width - 1), max(1, height - taken)

    def _go_to(self, answer: str) -> None:
        try:
            self.action_do("go_to", parse_moment(answer))
        except ValueError as error:
            self._remark = str(error)
            self.redraw()
        else:
            self.action_cancel()

    def _run(self, *commands: Command) -> None:
        self._commands += commands
        if self._commands and not self._is_busy:
            taken, self._commands, self._is_busy = self._commands, [], True
            in_background(self, partial(self._work, taken, self._room), self._show, self._fail)

    def _work(self, commands: list[Command], room: tuple[int, int]) -> View:
        if not self._browser:
            self._browser = Browser(Reader(Locations.on(self._host)), *room, self._pid)
        for command in commands:
            command(self._browser)
        return self._browser.view()

    def _show(self, view: View) -> None:
        self.view, self._remark, self._is_busy = view, view.remark or self._remark, False
        self._problem = ""
        self.redraw()
        self._run()

    def _fail(self, problem: str) -> None:
        self._problem, self._is_busy = problem, False
        self.redraw()
        self._run()
