"""`ckpttui log`."""

import json
import os
from collections.abc import Iterable

import click

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.cli.serving import periods
from ckpttui.errors import BadSelection, Refused
from ckpttui.host.system import uid_of, user_name
from ckpttui.journal import wording
from ckpttui.journal.reader import Reader
from ckpttui.model.journal import Event, Subject
from ckpttui.support import moments


@click.command()
@periods.period_options
@click.option("--user", "users", metavar="USER", multiple=True, help="Only this user's processes.")
@click.option("--pid", "pids", type=common.PID, multiple=True, help="Only this process.")
@common.json_option
@common.pass_globals
def log(
    options: common.Globals,
    since: float | None,
    until: float | None,
    users: tuple[str, ...],
    pids: tuple[int, ...],
    as_json: bool,
) -> None:
    """Show every sleep, wake, wait and refusal, with its cause.

    It reads the journal that `ckpttui share` keeps. You see your own processes, and root sees
    everybody's.

    \b
    Examples:
      ckpttui log --since 10m
      sudo ckpttui log --user ana --since 'yesterday 14:55' --until 'yesterday 15:05'
    """
    period, journal = periods.period(since, until), periods.open_journal(options)
    events = journal.events(*period, [_known_user(each, journal) for each in users], pids)
    if as_json:
        header = {"schema": schema.SCHEMA, "simulated": options.host.simulated}
        return _print_json(header | {"since": since, "until": until}, events)
    is_empty = True
    for event in events:
        who, is_empty = f"{event.subject.user}  {wording.label(event.subject)}", False
        common.print_out(f"{moments.local(event.at)}  {who} {wording.sentence(event)}")
    if is_empty and options.demo:
        common.print_err(
            "Each demo starts with no events. Press l in `ckpttui --demo share --all`."
        )
    elif is_empty:
        common.print_err("No such event is recorded. `ckpttui share` records them.")
    return None


def _known_user(given: str, journal: Reader) -> str:
    """One who has left the host is still known to the journal."""
    uid = uid_of(given)
    name = given if uid is None else user_name(uid)
    if os.geteuid() and uid not in (None, os.geteuid()):
        raise Refused(f"Only root may read the events of {name}. Use sudo")
    if uid is None and all(each.user != name for each in journal.users()):
        raise BadSelection(f"There is no user {given!r}. Give a login name or a uid")
    return name


def _print_json(header: dict[str, object], events: Iterable[Event]) -> None:
    """An event on each line, as it is read. There may be millions."""
    print(f'{json.dumps(header)[:-1]}, "events": [', end="")
    for index, event in enumerate(events):
        fields = {
            "time": event.at,
            "kind": event.kind.value,
            **_process_fields(event.subject),
            "gpus": event.subject.gpus,
            "reason": wording.reason(event),
            "wait_seconds": event.wait_seconds,
            "gpu_bytes": event.gpu_bytes,
            "parked": event.parked,
            "others": [*map(_process_fields, event.others)],
        }
        print(f"{',' * bool(index)}\n  {json.dumps(fields)}", end="", flush=True)
    print("\n]}", flush=True)


def _process_fields(subject: Subject) -> dict[str, object]:
    return {name: getattr(subject, name) for name in ("pid", "user", "title", "command")}
