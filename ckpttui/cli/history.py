"""`ckpttui history`, `export` and `replay`."""

import os
import sys
from pathlib import Path

import click

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.cli.inside import say_inside
from ckpttui.errors import BadFile
from ckpttui.history import recording, story
from ckpttui.history.store import History
from ckpttui.measure.timeline import Timeline
from ckpttui.monitor.wiring import open_host


@click.command()
@click.argument("name", metavar="[ID]", required=False)
@common.json_option
def history(name: str | None, as_json: bool) -> None:
    """List your past transitions, or explain one.

    \b
    Example:
      ckpttui history last
    """
    store = History(open_host())
    if name:
        found = store.load(name)
        if as_json:
            return common.say_json(found)
        for line in story.heading(found) + story.account(Timeline.of(found.events)):
            common.say(line)
        return say_inside(Timeline.of(found.events))
    summaries, problems = store.summaries()
    for problem in problems:
        common.tell(f"Skipped: {problem}")
    if as_json:
        return common.say_json({"schema": schema.SCHEMA, "transitions": summaries})
    if problems and not summaries:
        return None
    if not summaries:
        return common.tell("You have made no transition yet. For a sample: ckpttui replay boosted")
    return common.say_table([story.TITLES, *map(story.row, summaries)], right=(4, 5))


@click.command()
@click.argument("name", metavar="ID")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file, or - for stdout.",
)
@click.option(
    "--csv", "as_csv", is_flag=True, help="Write the samples as CSV, as a .csv name does."
)
@click.option("--with-names", is_flag=True, help="Keep command lines, user and host names, notes.")
def export(name: str, output: Path, as_csv: bool, with_names: bool) -> None:
    """Write a transition to a file that can be shared.

    \b
    Example:
      ckpttui export last -o slow-freeze.json
    """
    found = History(open_host()).load(name)
    if as_csv or output.suffix.lower() == ".csv":
        data = recording.samples_as_csv(found).encode()
    else:
        data = recording.encode(found if with_names else recording.anonymous(found))
    if str(output) == "-":
        sys.stdout.buffer.write(data)
    else:
        output.write_bytes(data)


@click.command()
@click.argument("names", metavar="FILE [FILE]", nargs=-1, required=True)
@common.pass_globals
def replay(options: common.Globals, names: tuple[str, ...]) -> None:
    """Play a recording, or overlay two. Needs no GPU.

    `stock` and `boosted` name real H100 recordings that come with ckpttui.

    \b
    Example:
      ckpttui replay stock boosted
    """
    from ckpttui.cli.screen import check_terminal, look

    if len(names) > 2:
        raise click.UsageError("Name one recording, or two to compare.")
    recordings = [recording.load(_find(name)) for name in names]
    check_terminal(options)

    from ckpttui.tui.replay import ReplayApp

    app = ReplayApp(recordings, look(options))
    app.run()
    sys.exit(app.return_code)


def _find(name: str) -> Path:
    for path in (Path(name), recording.SHIPPED / f"{name}.json"):
        if os.path.exists(path):
            return path
    raise BadFile(f"There is no file {name}. Make one with `ckpttui export`, or name `boosted`")
