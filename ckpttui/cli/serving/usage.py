"""`ckpttui usage`."""

import csv
import os
import sys
import time

import click
from msgspec.structs import astuple

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.model import Process
from ckpttui.model.usage import GiveWay, UserUsage, with_waits_under_way
from ckpttui.records import rosters
from ckpttui.settings.config import positive_seconds
from ckpttui.support import text
from ckpttui.usage.account import Account

_TITLES = ("USER", "FREED GiB-HOURS", "SLEEPS", "WAKES", "WAITS", "MEDIAN WAIT", "LONGEST WAIT")
_FORMULA_STARTS = tuple("=+-@")


@click.command()
@click.option(
    "--since",
    metavar="TIME",
    callback=common.parsed_by(positive_seconds),
    help="Only this far back, such as 7d. Without it, all that is kept.",
)
@common.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@common.pass_globals
def usage(options: common.Globals, since: float | None, as_json: bool, as_csv: bool) -> None:
    """Show what sharing saved and who waited, for each user.

    It reads the account that your own `ckpttui share` keeps. For root's, use sudo.

    \b
    Example:
      sudo ckpttui usage --since 7d
    """
    if as_json and as_csv:
        raise click.UsageError("Give only one of --json and --csv")
    account, start = Account.of(options.host), time.time() - since if since else 0
    users, give_ways = account.users(start), account.give_ways(start)
    users = with_waits_under_way(users, _in_own_sharers(options))
    if options.host.simulated:
        common.print_err(common.SIMULATED)
    if os.geteuid() and any(x.author == 0 for x in rosters.live(options.host.ledger.store)):
        common.print_err("Root's sharer keeps an account of its own. Use sudo to see it.")
    if as_json:
        header = {"schema": schema.SCHEMA, "simulated": options.host.simulated}
        common.print_json({**header, "since": start or None, "users": users, "gave_way": give_ways})
    elif as_csv:
        _print_csv(users)
    elif users or give_ways:
        _print_tables(users, give_ways)
    elif options.demo:
        common.print_err("Each demo starts with no usage. Press u in `ckpttui --demo share --all`.")
    else:
        common.print_err("No usage is recorded for this period. `ckpttui share` records it.")


def _in_own_sharers(options: common.Globals) -> list[Process]:
    live = rosters.live(options.host.ledger.store)
    own = {each.content.sharer for each in live if each.author == os.geteuid()}
    processes = options.monitor().snapshot().processes if own else ()
    return [each for each in processes if each.sharing and each.sharing.sharer in own]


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
