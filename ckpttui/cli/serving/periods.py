"""What `usage` and `log` share: the options for a period, and whose journal is read."""

import os
from collections.abc import Callable
from typing import TypeVar

import click

from ckpttui.cli import common
from ckpttui.journal.database import LATEST_TIME, Locations
from ckpttui.journal.reader import Reader
from ckpttui.records import rosters
from ckpttui.support.moments import EXAMPLES, local, parse_moment

F = TypeVar("F", bound=Callable[..., object])


def period_options(command: F) -> F:
    start, end = common.parsed_by(parse_moment), common.parsed_by(_parse_end)
    since = click.option(
        "--since",
        metavar="TIME",
        callback=start,
        is_eager=True,
        help=f"From this time on: {EXAMPLES}.",
    )
    until = click.option(
        "--until", metavar="TIME", callback=end, help="Before this time. A date means its start."
    )
    return since(until(command))


def _parse_end(text: str) -> float:
    return parse_moment(text, after=click.get_current_context().params.get("since"))


def period(since: float | None, until: float | None) -> tuple[float, float]:
    if since is not None and until is not None and since >= until:
        raise click.UsageError(
            f"--since ({local(since)}) must be earlier than --until ({local(until)})"
        )
    return since or 0, LATEST_TIME if until is None else until


def open_journal(options: common.Globals) -> Reader:
    if options.host.simulated:
        common.print_err(common.SIMULATED)
    live = [x for x in rosters.live(options.host.ledger.store) if x.author in (0, os.geteuid())]
    if os.geteuid() and any(each.author == 0 for each in live):
        common.print_err("This is your own part. With sudo, it shows every user's.")
    for roster in (each.content for each in live):
        if roster.settings and roster.settings.journal_problem:
            common.print_err(f"Sharer {roster.sharer.pid}: {roster.settings.journal_problem}.")
    return Reader(Locations.on(options.host))
