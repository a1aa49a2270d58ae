"""`ckpttui doctor`."""

import click

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.doctor import Level, examine


@click.command()
@click.argument("pid", type=common.PID, required=False)
@common.json_option
@common.driver_option
@common.pass_globals
def doctor(options: common.Globals, pid: int | None, as_json: bool) -> None:
    """Find what would stop a transfer or slow it down.

    Changes nothing. Exits 1 if a freeze or thaw cannot work.

    \b
    Example:
      ckpttui doctor 4121
    """
    snapshot, findings = examine(options.monitor(), pid)
    if as_json:
        common.say_json(
            {"schema": schema.SCHEMA, "simulated": snapshot.simulated, "findings": findings}
        )
    else:
        if snapshot.simulated:
            common.say(common.SIMULATED)
        for finding in findings:
            common.say(f"{finding.level:<5} {finding.topic:<12} {finding.message}")
            if finding.fix:
                common.say(f"{'':<18} fix: {finding.fix}")
    raise SystemExit(common.FAILED if any(x.level is Level.FAIL for x in findings) else common.DONE)
