"""`ckpttui doctor`."""

import click

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.doctor import Level, examine, examine_sharing, examine_slurm, examine_spill_directory
from ckpttui.errors import BadSettings


@click.command()
@click.argument("pid", type=common.PID, required=False)
@common.json_option
@common.driver_option
@common.pass_globals
def doctor(options: common.Globals, pid: int | None, as_json: bool) -> None:
    """Find what would stop a transfer or slow it down.

    Changes nothing. Exits 1 if a freeze or thaw cannot work. On a Slurm node, it also says
    what `ckpttui slurm` needs changed.

    \b
    Example:
      ckpttui doctor 4121
    """
    snapshot, findings = examine(options.monitor(), pid)
    spill_directory = _spill_directory(options)
    findings += examine_spill_directory(spill_directory)
    findings += examine_sharing(options.monitor().snapshot())
    if not (pid or options.demo):
        findings += examine_slurm(snapshot, options.host.ledger.store, spill_directory)
    if as_json:
        common.print_json(
            {"schema": schema.SCHEMA, "simulated": snapshot.simulated, "findings": findings}
        )
    else:
        if snapshot.simulated:
            common.print_out(common.SIMULATED)
        for finding in findings:
            common.print_out(f"{finding.level:<5} {finding.topic:<12} {finding.message}")
            if finding.fix:
                common.print_out(f"{'':<18} fix: {finding.fix}")
    raise SystemExit(common.FAILED if any(x.level is Level.FAIL for x in findings) else common.DONE)


def _spill_directory(options: common.Globals) -> str | None:
    """As Slurm's hooks would find it. They use the defaults in place of a bad config."""
    try:
        return options.config.spill_directory
    except BadSettings as error:
        common.print_err(f"ckpttui: {error}")
        return None
