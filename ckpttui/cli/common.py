"""What the commands share: exit codes, options and output."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckpttui.errors import Refused
from ckpttui.model import Route
from ckpttui.support.text import parse_device_map, printable

if TYPE_CHECKING:
    from ckpttui.monitor.snapshots import Monitor
    from ckpttui.records.host import Host
    from ckpttui.settings.config import Config

DONE, FAILED, USAGE, REFUSED = 0, 1, 2, 3
PID = click.IntRange(1, (1 << 31) - 1)
SIMULATED = "SIMULATED: these are stand-ins, and no figure is a measurement of a GPU."


@dataclass
class Globals:
    """The options that every command takes, before or after its name."""

    demo: bool = False
    readonly: bool = False
    route: Route = Route.AUTO
    config_path: Path | None = None
    theme: str | None = None
    guard: bool | None = None
    boost: bool | None = None
    command: str | None = None
    _acts: bool = False

    @functools.cached_property
    def config(self) -> "Config":
        return self.read_config()

    def read_config(self, path: Path | None = None) -> "Config":
        from ckpttui.settings.config import load_config

        config = load_config(path or self.config_path)
        guard = config.guard if self.guard is None else self.guard
        return replace(
            config, guard=guard, boost=config.boost if self.boost is None else self.boost
        )

    @functools.cached_property
    def host(self) -> "Host":
        from ckpttui.host.system import OWN_PROCESS_NAME, name_this_thread
        from ckpttui.monitor.wiring import open_host

        name_this_thread(OWN_PROCESS_NAME)
        return open_host()

    def monitor(self) -> "Monitor":
        from ckpttui.monitor.snapshots import Monitor

        return Monitor(self.host, self.route)

    @property
    def arguments(self) -> list[str]:
        """The words that give another ckpttui the same config, switches and route."""
        words = ["--config", str(self.config_path.absolute())] if self.config_path else []
        for name in ("guard", "boost"):
            if (is_on := getattr(self, name)) is not None:
                words.append(f"--{name}" if is_on else f"--no-{name}")
        return words if self.route is Route.AUTO else [*words, "--driver", self.route.value]

    @property
    def may_have_acted(self) -> bool:
        """On the operator's processes. The benchmark and the tour have only their own."""
        return self._acts and self.command not in ("bench", "tour")

    @property
    def output_is_the_result(self) -> bool:
        """If not, the exit code tells of an action, whatever became of the report."""
        return not self.may_have_acted

    def require_writable(self) -> None:
        """Every command calls this before it changes a process."""
        self._acts = True
        if self.readonly:
            raise Refused("This is read-only mode. Leave out --readonly to act")


pass_globals = click.make_pass_decorator(Globals, ensure=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
guard_option = click.option(
    "--guard/--no-guard", default=None, help="Keep CUDA calls safe while frozen. On by default."
)
boost_option = click.option(
    "--boost/--no-boost", default=None, help="Speed the transfer up. On by default."
)


def _set_route(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value:
        context.ensure_object(Globals).route = Route(value)


driver_option = click.option(
    "--driver",
    type=click.Choice([route.value for route in Route]),
    callback=_set_route,
    expose_value=False,
    help="Send steps through the process's pipes, or libcuda's API. auto chooses for each process.",
)


def parsed_by(parse: Callable[[str], object]) -> Callable[..., object]:
    """An option callback that turns the parser's `ValueError` into a usage error."""

    def callback(_context: click.Context, _parameter: click.Parameter, value: Any) -> object:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise click.BadParameter(printable(str(error))) from None

    return callback


device_map_callback = parsed_by(lambda maps: parse_device_map(",".join(maps)) if maps else None)


def print_out(line: str = "") -> None:
    """A result. Everything that is printed as text passes through here or `print_err`."""
    print(printable(line), flush=True)


def print_err(line: str) -> None:
    """Progress, or an error."""
    print(printable(line), file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(document), indent=2), flush=True)


def print_table(rows: Sequence[Sequence[str]], right: Iterable[int] = ()) -> None:
    """The first row holds the titles. `right` numbers the columns that are set flush right."""
    flush_right = set(right)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(width) if index in flush_right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print_out("  ".join(cells).rstrip())


class StatusLine:
    """One line on stderr that is drawn over and over; nothing unless that is a terminal."""

    _BAR_WIDTH = 20

    def __init__(self) -> None:
        self._enabled = sys.stderr.isatty()
        self._shown = ""

    def show(self, before: str, fraction: float | None, after: str) -> None:
        if not self._enabled:
            return
        import shutil

        filled = round((fraction or 0) * self._BAR_WIDTH)
        line = f"{before} [{'#' * filled:.<{self._BAR_WIDTH}}] {after}"
        self._draw(printable(line)[: shutil.get_terminal_size().columns - 1])

    def clear(self) -> None:
        self._draw("")

    def _draw(self, line: str) -> None:
        if line != self._shown:
            self._shown = line
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
