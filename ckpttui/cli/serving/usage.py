"""`ckpttui usage`."""

import csv
import os
import sys
import time

import click
from msgspec.structs import astuple

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.cli.serving import periods
from ckpttui.model import Process
from ckpttui.model.usage import GiveWay, UserUsage, with_waits_under_way
from ckpttui.records import rosters
from ckpttui.support import text

_TITLES = ("USER", "FREED GiB-HOURS", "SLEEPS", "WAKES", "WAITS", "MEDIAN WAIT", "LONGEST WAIT")
_FORMULA_STARTS = tuple("=+-@")


@click.command()
@periods.period_options
@common.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@common.pass_globals
def usage(
    options: common.Globals, since: float | None, until: float | None, as_json: bool, as_csv: bool
) -> None:
    """Show what sharing saved and who waited, for each user.

    It reads the journal that `ckpttui share` keeps. You see your own figures, and root sees
    everybody's.

    \b
    Examples:
      ckpttui usage --since 7d
      sudo ckpttui usage --since 2026-11-01 --until 2026-12-01 --csv
    """
    if as_json and as_csv:
        raise click.UsageError("Give only one of --json and --csv")
    period, journal = periods.period(since, until), periods.open_journal(options)
    users, give_ways = journal.users(*period), journal.give_ways(*period)
    if period[0] <= time.time() < period[1]:
        users = with_waits_under_way(users, _in_this_journal(options))
    if as_json:
        header = {"schema": schema.SCHEMA, "simulated": options.host.simulated}
        asked = {"since": since, "until": until}
        common.print_json({**header, **asked, "users": users, "gave_way": give_ways})
    elif as_csv:
        _print_csv(users)
    elif users or give_ways:
        _print_tables(users, give_ways)
    elif options.demo:
        common.print_err("Each demo starts with no usage. Press u in `ckpttui --demo share --all`.")
    else:
        common.print_err("No usage is recorded for this period. `ckpttui share` records it.")


def _in_this_journal(options: common.Globals) -> list[Process]:
    """The processes of this user's sharers, and this user's processes under root's."""
    uid, live = os.geteuid(), rosters.live(options.host.ledger.store)
    authors = {each.content.sharer: each.author for each in live if each.author in (0, uid)}
    return [
        each
        for each in (options.monitor().snapshot().processes if authors else ())
        if each.sharing and each.sharing.sharer in authors
        if uid in (authors[each.sharing.sharer], each.uid)
    ]


def _print_csv(users: list[UserUsage]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(UserUsage.__struct_fields__)
    for user, *figures in map(astuple, users):
        name = text.printable(user)
        # A spreadsheet would run such a name as a formula.
        writer.writerow(
            [f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name, *figures]
        )


def _print_tables(users: list[UserUsage], give_ways: list[GiveWay]) -> None:
    rows = [
        (
            each.user,
            f"{each.freed_gib_hours:.2f}",
            *map(str, (each.sleeps, each.wakes, each.waits)),
            *map(_seconds, (each.wait_seconds_median, each.wait_seconds_max)),
        )
        for each in users
    ]
    if rows:
        common.print_table([_TITLES, *rows], range(1, len(_TITLES)))
    if rows and give_ways:
        common.print_out()
    for each in give_ways:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.at))
        lasted = "" if each.seconds is None else f" for {text.duration(each.seconds)}"
        common.print_out(
            f"{when}  Job {each.job} ({each.user}, {text.size(each.gpu_bytes)}) gave way to "
            f"job {each.to_job} ({each.to_user}){lasted}"
        )


def _seconds(seconds: float | None) -> str:
    return "-" if seconds is None else text.duration(seconds)
