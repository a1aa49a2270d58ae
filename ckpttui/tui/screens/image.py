"""Inside a frozen process's image: from the map down to the bytes, with find and write."""

from collections.abc import Callable
from functools import partial

from rich.text import Text
from textual.app import ComposeResult

from ckpttui.errors import CkpttuiError
from ckpttui.image import edits, scan, summary, values
from ckpttui.image.locate import PAGE, Image, open_image
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.support import text
from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_background, in_order, palette_of, post
from ckpttui.tui.screens.dialogs import TextDialog
from ckpttui.tui.screens.page import Page
from ckpttui.tui.widgets import image_map
from ckpttui.tui.widgets.field import Field

_ROW = 16


class ImageScreen(Page):
    AUTO_FOCUS = ""
    BINDINGS = in_order(
        ("left", "move(-1, 0)", "move", "←↑↓→"),
        ("right", "move(1, 0)"),
        ("up", "move(0, -1)"),
        ("down", "move(0, 1)"),
        ("plus,equals_sign,enter", "zoom(1)", "zoom", "+-"),
        ("minus", "zoom(-1)"),
        ("pageup", "scroll_hex(-1)"),
        ("pagedown", "scroll_hex(1)"),
        ("slash", "ask('find')", "find"),
        ("g", "ask('go')", "go"),
        ("w", "ask('write')", "write"),
        ("n", "next_hit(1)", "next"),
        ("N", "next_hit(-1)"),
        ("u", "undo", "undo"),
    )

    def __init__(self, pid: int, monitor: Monitor, host: Host, readonly: bool) -> None:
        super().__init__()
        self._host = host
        self.map: image_map.ImageMap | None = None
        self.status = "Finding the image…"
        self._pid, self._monitor, self._readonly = pid, monitor, readonly
        self._image: Image | None = None
        self._totals: dict[scan.PageClass, int] = {}
        self._bytes, self._bytes_at, self._highlight = b"", 0, 1
        self._hits, self._hit = scan.Hits([], 0, False), 0
        self._scan: object | None = None  # a scan stops when it is no longer the one here
        self._on_answer: Callable[[str], None] = self._find
        self._field = Field(self._answered)
        self._field.display = False

    def compose_body(self) -> ComposeResult:
        yield Painted(id="map", classes="pane lines")
        yield Painted(id="legend", classes="bar")
        yield Painted(id="hex", classes="pane lines")
        yield from (Painted(id="account"), self._field)

    def on_mount(self) -> None:
        in_background(
            self,
            partial(open_image, self._monitor, self._host, self._pid),
            self._opened,
            self._show_status,
        )

    def on_unmount(self) -> None:
        self._scan = None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        writes = action == "undo" or parameters == ("write",)
        busy = self.map is None or self._field.display
        return action == "leave" or not (busy or (writes and self._readonly))

    def action_leave(self) -> None:
        if self._field.display:
            self._close_field()
        elif self._scan and self.map:
            self._scan = None
        else:
            super().action_leave()

    def action_move(self, columns: int, rows: int) -> None:
        if self.map:
            self.map.move(columns, rows)
            self._go_to(self.map.offset, skip_zeros=True)

    def action_zoom(self, levels: int) -> None:
        if self.map:
            self.map.zoom_by(levels)
            self.redraw()

    def action_scroll_hex(self, direction: int) -> None:
        if self.map:
            lines = max(1, self.query_one("#hex").content_size.height)
            self._go_to(self.map.offset + direction * lines * _ROW)

    def action_next_hit(self, by: int) -> None:
        if offsets := self._hits.offsets:
            self._hit = (self._hit + by) % len(offsets)
            alone = ", alone in a zero page" if self._hit < self._hits.alone else ""
            self.status = (
                f"Hit {self._hit + 1} of {len(offsets)}{'+' if self._hits.truncated else ''}{alone}"
            )
            self._go_to(offsets[self._hit])

    def action_ask(self, what: str) -> None:
        examples = "u32 103, f32 0.5, hex de ad, text hello"
        self._on_answer, self._field.placeholder = {
            "find": (self._find, f"Find: {examples}"),
            "write": (self._propose, f"Write at the cursor: {examples}"),
            "go": (lambda answer: self._go_to(values.parse_offset(answer)), "Go to: 0x2a000"),
        }[what]
        self._field.value, self._field.display = "", True
        self.set_focus(self._field)

    def action_undo(self) -> None:
        if self._image:
            work = partial(edits.undo, self._monitor, self._host, self._image)
            in_background(
                self, work, lambda edit: self._changed(edit.offset, "Undone."), self._show_status
            )

    def _answered(self, answer: str) -> None:
        self._close_field()
        try:
            self._on_answer(answer)
        except ValueError as error:
            self._show_status(str(error))

    def redraw(self) -> None:
        palette, image = palette_of(self), self._image
        self.frame(summary.headline(image) if image else "Image", self._host.simulated)
        doubt = [(image.doubt, palette.locked)] if image and image.doubt else []
        self.query_one("#account", Painted).show(paint.block([*doubt, self.status]))
        if self.map is None:
            return
        pane = self.query_one("#map", Painted)
        self.map.fit(*pane.content_size)
        pane.entitle(paint.line(f"a cell is {text.size(self.map.pages_per_cell * PAGE)}"))
        pane.show(self.map.draw(palette))
        legend = (
            paint.line(
                (summary.MARKS[kind], image_map.colour(kind, palette)),
                f" {summary.share(kind, self._totals)}",
            )
            for kind, pages in self._totals.items()
            if pages
        )
        self.query_one("#legend", Painted).show(Text("  ").join(legend))
        self._draw_bytes(self.map.offset)

    def _draw_bytes(self, offset: int) -> None:
        palette, pane = palette_of(self), self.query_one("#hex", Painted)
        shown = self._bytes[: _ROW * pane.content_size.height]
        lines = [paint.line(each) for each in values.hex_lines(shown, self._bytes_at)]
        for index, byte in enumerate(shown):
            at = values.HEX_COLUMN + 3 * (index % _ROW)
            if 0 <= self._bytes_at + index - offset < self._highlight:
                lines[index // _ROW].stylize(f"bold reverse {palette.accent}", at, at + 2)
            elif byte == 0:
                lines[index // _ROW].stylize(palette.muted, at, at + 2)
        word = self._bytes[max(0, offset - self._bytes_at) :][:4]
        readings = (
            f"{kind} {values.number(kind, word):.10g}" for kind in ("u32", "f32") if len(word) == 4
        )
        pane.entitle(paint.line("  ".join((f"{offset:#x}", *readings))))
        pane.show(paint.block(lines))

    def _show_status(self, status: str) -> None:
        self.status = status
        self.redraw()

    def _close_field(self) -> None:
        self._field.display = False
        self.set_focus(None)

    def _start_scan(self, doing: str) -> scan.OnProgress:
        this = self._scan = object()
        last = [-1]

        def on_progress(fraction: float) -> None:
            if self._scan is not this:
                raise CkpttuiError("Cancelled.")
            if (percent := int(fraction * 100)) != last[0]:
                last[0] = percent
                post(self, self._show_status, f"{doing}: {percent}%. Esc cancels.")

        return on_progress

    def _opened(self, image: Image) -> None:
        self._image = image
        work = partial(scan.classify, image, self._start_scan("Reading the image"))
        in_background(self, work, self._classified, self._show_status)

    def _classified(self, classes: scan.Bytes) -> None:
        self.map, self._totals, self._scan = image_map.ImageMap(classes), scan.totals(classes), None
        self.status = "A cell is zero on the map only if all of its bytes are."
        self.refresh_bindings()
        self._go_to(0, skip_zeros=True)

    def _go_to(self, offset: int, skip_zeros: bool = False) -> None:
        image, picture = self._image, self.map
        if not (image and picture):
            return
        picture.offset = offset = max(0, min(offset, image.size - 1))

        def show(data: bytes) -> None:
            if picture.offset == offset:
                skipped = (len(data) - len(data.lstrip(b"\0"))) % PAGE // 4 * 4 if skip_zeros else 0
                picture.offset = min(offset + skipped, image.size - 1)
                self._bytes_at = picture.offset // _ROW * _ROW
                self._bytes = data[self._bytes_at - start :]
                self.redraw()

        start = offset // _ROW * _ROW
        in_background(
            self, partial(image.read, start, min(PAGE, image.size - start)), show, self._show_status
        )

    def _find(self, phrase: str) -> None:
        def found(hits: scan.Hits) -> None:
            self._hits, self._hit, self._highlight, self._scan = hits, 0, len(needle), None
            self._show_status("Not found.")
            self.action_next_hit(0)

        _, needle = values.parse(phrase)
        if self._image:
            on_progress = self._start_scan("Searching")
            work = partial(scan.find, self._image, needle, scan.DEFAULT_HIT_LIMIT, on_progress)
            in_background(self, work, found, self._show_status)

    def _propose(self, phrase: str) -> None:
        kind, new = values.parse(phrase)
        image, offset = self._image, self.map.offset if self.map else 0
        if image is None or image.ambiguous:
            raise ValueError("This may not be the image. Thaw it, and freeze it with ckpttui.")

        def confirm(old: bytes) -> None:
            def write(confirmed: bool | None) -> None:
                if confirmed:
                    work = partial(edits.write, self._monitor, self._host, image, offset, old, new)
                    done = "Written. u takes it back until the thaw."
                    in_background(
                        self, work, lambda _: self._changed(offset, done), self._show_status
                    )

            lines = [f"old  {values.show(kind, old)}", f"new  {values.show(kind, new)}"]
            title = f"Write at {offset:#x} in the image of {self._pid}"
            self.app.push_screen(TextDialog(title, paint.block(lines), "write"), write)

        self._highlight = len(new)
        in_background(self, partial(image.read, offset, len(new)), confirm, self._show_status)

    def _changed(self, offset: int, status: str) -> None:
        self.status = status
        self._go_to(offset)
