"""`ckpttui image`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import click

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.errors import Refused
from ckpttui.image import edits, scan, summary, values
from ckpttui.image.locate import PAGE, Image, open_image
from ckpttui.support import text

_MAP_COLUMNS, _MAP_ROWS = 64, 16
_MAX_READ = text.MIB
_COLOURS = {
    scan.PageClass.SPARSE: "yellow",
    scan.PageClass.UNIFORM: "magenta",
    scan.PageClass.DENSE: "cyan",
}
_HELP = {
    "u32": "A number. Also --u8 --u16 --u64, --i8 to --i64, --f16 --bf16 --f32 --f64.",
    "text": "UTF-8 text.",
    "hex": "Bytes, such as 'de ad be ef'.",
    "words": "Little-endian hex words, such as a kernel's instructions from cuobjdump.",
}

_pid = click.argument("pid", type=common.PID)
_offset = click.argument("offset", callback=common.parsed_by(values.parse_offset))


def _value_options(function: Callable[..., None]) -> Callable[..., None]:
    for kind in reversed(values.KINDS):
        callback = common.parsed_by(partial(values.encode, kind))
        function = click.option(
            f"--{kind}",
            metavar="VALUE",
            callback=callback,
            help=_HELP.get(kind),
            hidden=kind not in _HELP,
        )(function)
    return function


def _single_value(given: dict[str, Any]) -> tuple[str, bytes]:
    chosen = [(kind, data) for kind, data in given.items() if data is not None]
    if len(chosen) != 1:
        raise click.UsageError("Give one value, such as --u32 103, --text hello or --hex 'de ad'.")
    return chosen[0]


def _with_caveats_printed(found: Image) -> Image:
    if found.simulated:
        common.print_err(common.SIMULATED)
    if found.doubt:
        common.print_err(found.doubt)
    return found


def _print_json(found: Image, **more: object) -> None:
    place = {"address": found.span.start, "image_bytes": found.size, "doubt": found.doubt}
    about = {"schema": schema.SCHEMA, "simulated": found.simulated, "pid": found.process.pid}
    common.print_json(about | place | more)


@contextmanager
def _progress() -> Iterator[scan.OnProgress]:
    line = common.StatusLine()
    try:
        yield lambda fraction: line.show("scanning", fraction, f"{fraction:.0%}")
    finally:
        line.clear()


@click.group()
def image() -> None:
    """Look inside a frozen process's image.

    \b
    Examples:
      ckpttui image map 4121
      ckpttui image find 4121 --u32 103
      ckpttui image read 4121 0x2a000 64
      ckpttui image write 4121 0x2a000 --u32 7
    """


@image.command("map")
@_pid
@common.json_option
@common.pass_globals
def map_command(options: common.Globals, pid: int, as_json: bool) -> None:
    """Class every page: zero, sparse, uniform or dense."""
    found = _with_caveats_printed(open_image(options.monitor(), options.host, pid))
    with _progress() as on_progress:
        classes = scan.classify(found, on_progress)
    counts = scan.totals(classes)
    if as_json:
        footprint = None if found.process.image_is_estimate else found.process.image_bytes
        pages = {kind.name.lower(): count for kind, count in counts.items()}
        return _print_json(found, gpu_bytes=footprint, page_bytes=PAGE, pages=pages)
    pages_per_cell = -(-len(classes) // (_MAP_COLUMNS * _MAP_ROWS))
    cells = summary.cells(classes, pages_per_cell)
    common.print_out(summary.headline(found))
    for start in range(0, len(cells), _MAP_COLUMNS):
        row = "".join(map(_mark, cells[start : start + _MAP_COLUMNS]))
        click.echo(f"{start * pages_per_cell * PAGE:010x}  {row}")
    click.echo("  ".join(f"{_mark(kind)} {summary.share(kind, counts)}" for kind in counts))
    return common.print_out(
        f"A cell is {text.size(pages_per_cell * PAGE)}, and is zero only if all of it is."
    )


def _mark(kind: scan.PageClass) -> str:
    mark = summary.MARKS[kind]
    return mark if os.environ.get("NO_COLOR") else click.style(mark, fg=_COLOURS.get(kind))


@image.command()
@_pid
@_value_options
@click.option(
    "--limit", default=scan.DEFAULT_HIT_LIMIT, type=click.IntRange(1, 100_000), help="Most hits."
)
@common.json_option
@common.pass_globals
def find(options: common.Globals, /, pid: int, limit: int, as_json: bool, **given: Any) -> None:
    """Print the offsets of a value, those alone in a zero page first."""
    _, needle = _single_value(given)
    found = _with_caveats_printed(open_image(options.monitor(), options.host, pid))
    with _progress() as on_progress:
        hits = scan.find(found, needle, limit, on_progress)
    if as_json:
        return _print_json(found, offsets=hits.offsets, alone=hits.alone, truncated=hits.truncated)
    for rank, offset in enumerate(hits.offsets):
        common.print_out(
            f"{offset:#x}  alone in a zero page" if rank < hits.alone else f"{offset:#x}"
        )
    more = ", and more: raise --limit" if hits.truncated else ""
    return common.print_err(f"{len(hits.offsets)} found{more}")


@image.command()
@_pid
@_offset
@click.argument("length", default="64", callback=common.parsed_by(values.parse_offset))
@common.json_option
@common.pass_globals
def read(options: common.Globals, pid: int, offset: int, length: int, as_json: bool) -> None:
    """Show LENGTH bytes in hex: 64, unless the image ends sooner."""
    if not 0 < length <= _MAX_READ:
        raise click.BadParameter(f"it must be from 1 to {_MAX_READ}", param_hint="LENGTH")
    found = _with_caveats_printed(open_image(options.monitor(), options.host, pid))
    data = found.read(offset, max(1, min(length, found.size - offset)))
    if as_json:
        return _print_json(found, offset=offset, hex=data.hex())
    for line in values.hex_lines(data, offset):
        common.print_out(line)
    return None


@image.command()
@_pid
@_offset
@_value_options
@click.option("--yes", is_flag=True, help="Do not ask.")
@click.option("--force", is_flag=True, help="Write although another mapping could be the image.")
@common.pass_globals
def write(
    options: common.Globals, /, pid: int, offset: int, yes: bool, force: bool, **given: Any
) -> None:
    """Change a value. It reaches the GPU at the thaw."""
    kind, new = _single_value(given)
    options.require_writable()
    monitor = options.monitor()
    found = _with_caveats_printed(open_image(monitor, options.host, pid))
    if found.ambiguous and not force:
        raise Refused("This may not be the image. Thaw it and freeze it with ckpttui, or --force")
    old = found.read(offset, len(new))
    change = f"{offset:#x}: {values.show(kind, old)} -> {values.show(kind, new)}"
    if not yes:
        common.print_err(change)
        if not (sys.stdin.isatty() and click.confirm("Write it?", err=True)):
            raise Refused("Nothing was written. Confirm it, or give --yes")
    edits.write(monitor, options.host, found, offset, old, new)
    common.print_out(change)
    common.print_err(f"Until the thaw, `ckpttui image undo {pid}` takes it back.")


@image.command()
@_pid
@common.pass_globals
def undo(options: common.Globals, pid: int) -> None:
    """Take back your latest write."""
    options.require_writable()
    monitor = options.monitor()
    edit = edits.undo(
        monitor, options.host, _with_caveats_printed(open_image(monitor, options.host, pid))
    )
    common.print_out(f"{edit.offset:#x}: {edit.new} -> {edit.old}")
