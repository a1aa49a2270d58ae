"""`ckpttui history`, `export` and `replay`."""

import os
import re
import sys
from pathlib import Path

import click
import msgspec

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.cli.investigating.inside import print_inside
from ckpttui.errors import BadFile, how_to_get_permission
from ckpttui.history import describe, recording
from ckpttui.history.recording import Recording
from ckpttui.history.store import History
from ckpttui.measure.timeline import Timeline
from ckpttui.monitor.wiring import open_host

_FORMATS = {".json": "json", ".csv": "csv", ".html": "html", ".htm": "html", ".svg": "svg"}
# An unknown suffix gets JSON, except for these, which clearly ask for another format.
_UNSUPPORTED = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf", ".xls", ".xlsx")


@click.command()
@click.argument("name", metavar="[ID]", required=False)
@click.option("--all-users", is_flag=True, help="Everybody's, as far as you may read them.")
@common.json_option
def history(name: str | None, all_users: bool, as_json: bool) -> None:
    """List your past transitions, or explain one.

    \b
    Examples:
      ckpttui history last
      ckpttui history stock               a recording that comes with ckpttui
      sudo ckpttui history --all-users    who froze what, when and why
    """
    if all_users:
        return _history_of_all_users(name, as_json)
    if name:
        return _explain(_recording(name, files_first=False), as_json)
    summaries, problems = History(open_host()).summaries()
    for problem in problems:
        common.print_err(f"Skipped: {problem}")
    if as_json:
        return common.print_json({"schema": schema.SCHEMA, "transitions": summaries})
    if problems and not summaries:
        return None
    if not summaries:
        return common.print_err(
            "You have made no transition yet. For a sample: ckpttui replay boosted"
        )
    return common.print_table([describe.TITLES, *map(describe.row, summaries)], right=(4, 5))


def _explain(found: Recording, as_json: bool) -> None:
    if as_json:
        return common.print_json(found)
    for line in describe.heading(found) + describe.account(Timeline.of(found.events)):
        common.print_out(line)
    return print_inside(Timeline.of(found.events))


def _history_of_all_users(name: str | None, as_json: bool) -> None:
    from ckpttui.history import all_users

    found = all_users.read(open_host())
    unreadable = list(map(str, found.unreadable_homes))
    for problem in found.problems:
        common.print_err(f"Skipped: {problem}")
    if unreadable:
        homes = ", ".join(unreadable)
        common.print_err(f"No permission to look in {homes}. {how_to_get_permission()}.")
    if name:
        matches = [each for each in found.entries if each.summary.id.startswith(name)]
        matches = found.entries[:1] if name == "last" else matches
        if len(matches) != 1:
            count = "Several transitions" if matches else "No transition"
            raise BadFile(f"{count} can be called {name!r}. See `ckpttui history --all-users`")
        loaded = matches[0].store.load(matches[0].summary.id)
        return _explain(msgspec.structs.replace(loaded, operator=matches[0].by), as_json)
    if as_json:
        listed = [msgspec.to_builtins(each.summary) | {"by": each.by} for each in found.entries]
        return common.print_json(
            {"schema": schema.SCHEMA, "transitions": listed, "unread": unreadable}
        )
    if not found.entries:
        return common.print_err("There is no transition in the histories that you may read.")
    rows = [
        (*describe.row(each.summary), each.by, each.summary.note or "") for each in found.entries
    ]
    return common.print_table([(*describe.TITLES, "BY", "NOTE"), *rows], right=(4, 5))


@click.command()
@click.argument("names", metavar="ID...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file, or - for stdout.",
)
@click.option(
    "--format",
    "kind",
    type=click.Choice(list(dict.fromkeys(_FORMATS.values()))),
    help="Default: as the file's name ends, else json.",
)
@click.option("--csv", "as_csv", is_flag=True, help="The same as --format csv.")
@click.option("--with-names", is_flag=True, help="Keep command lines, user and host names, notes.")
def export(
    names: tuple[str, ...], output: Path, kind: str | None, as_csv: bool, with_names: bool
) -> None:
    """Write a transition to a file that can be shared.

    An ID is one from `history`, `last`, an exported .json file, `stock` or `boosted`.

    \b
    Examples:
      ckpttui export last -o report.html           one page, with the plot and the diagnosis
      ckpttui export 3f2a last -o compared.html    several, side by side
      ckpttui export last -o plot.svg              the plot alone
      ckpttui export last -o slow-freeze.json      for `ckpttui replay`
      ckpttui export last -o samples.csv
    """
    from ckpttui.history import figure, report

    kind = "csv" if as_csv else kind or _format_of(output)
    if len(names) > 1 and kind not in ("html", "svg"):
        raise click.UsageError(f"A {kind} file holds one transition. To compare: -o compared.html")
    if len(names) > len(figure.COLOURS):
        raise click.UsageError(f"Name at most {len(figure.COLOURS)} transitions to compare.")
    found = [_recording(name, files_first=False) for name in names]
    if not with_names:
        found = list(map(recording.anonymous, found))
    data = {
        "html": lambda: report.page(found),
        "svg": lambda: figure.as_file(found),
        "csv": lambda: recording.samples_as_csv(found[0]).encode(),
        "json": lambda: recording.encode(found[0]),
    }[kind]()
    if str(output) == "-":
        sys.stdout.buffer.write(data)
    else:
        output.write_bytes(data)


def _format_of(output: Path) -> str:
    if output.suffix.lower() in _UNSUPPORTED:
        svg, html, csv = (output.with_suffix(suffix) for suffix in (".svg", ".html", ".csv"))
        raise click.UsageError(
            f"ckpttui writes no {output.suffix} files. Use -o {svg} for the plot, "
            f"-o {html} for a page, or -o {csv} for the samples."
        )
    return _FORMATS.get(output.suffix.lower(), "json")


@click.command()
@click.argument("names", metavar="ID|FILE [ID|FILE]", nargs=-1, required=True)
@common.pass_globals
def replay(options: common.Globals, names: tuple[str, ...]) -> None:
    """Play a transition, or overlay two. Needs no GPU.

    `stock` and `boosted` name real H100 recordings that come with ckpttui.

    \b
    Examples:
      ckpttui replay last
      ckpttui replay stock boosted
    """
    from ckpttui.cli.screen import appearance, check_terminal

    if len(names) > 2:
        raise click.UsageError("Name one recording, or two to compare.")
    recordings = [_recording(name, files_first=True) for name in names]
    check_terminal(options)

    from ckpttui.tui.screens.replay import ReplayApp

    app = ReplayApp(recordings, appearance(options))
    app.run()
    sys.exit(app.return_code)


def _recording(name: str, files_first: bool) -> Recording:
    """Loads by id or by path. `files_first` decides for a name like `last` that can be both."""
    paths = filter(os.path.exists, (Path(name), recording.SHIPPED / f"{name}.json"))
    path, could_be_id = next(paths, None), re.fullmatch(r"last|[0-9a-f]*", name)
    if path and (files_first or not could_be_id):
        return recording.load(path)
    if "." in name or "/" in name:
        raise BadFile(f"There is no file {name}. Make one with `ckpttui export`, or name `boosted`")
    return History(open_host()).load(name)
