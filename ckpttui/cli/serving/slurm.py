"""`ckpttui slurm prolog` and `epilog`."""

import os

import click

from ckpttui.cli import common
from ckpttui.errors import BadSettings, Refused
from ckpttui.model import Goal
from ckpttui.model.events import Request
from ckpttui.settings.config import Config
from ckpttui.support import log


@click.group()
def slurm() -> None:
    """Slurm's hooks: an urgent job borrows another job's GPU.

    A job gives way to one from a partition of a higher PriorityTier. It is frozen and suspended,
    and goes on afterwards. `ckpttui doctor` says what to change in Slurm's settings.

    \b
    Example, in the script that slurm.conf names as Prolog:
      ckpttui slurm prolog
    """


@slurm.command()
@common.pass_globals
def prolog(options: common.Globals) -> None:
    """Empty the GPUs of a job that is about to start.

    If they cannot be emptied, the job is requeued, or cancelled if it is interactive. The exit code
    is 0 then too, so that Slurm does not drain the node.

    \b
    Example:
      ckpttui slurm prolog
    """
    job, node = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURMD_NODENAME")
    if not (job and node):
        raise click.UsageError(
            "SLURM_JOB_ID and SLURMD_NODENAME must be set. Run this from Slurm's Prolog script"
        )
    _require_root(options)
    # A job with no GPU must not wait for Slurm's controller.
    if os.environ.get("SLURM_JOB_GPUS") or os.environ.get("CUDA_VISIBLE_DEVICES"):
        from ckpttui.slurm.prolog import Prolog

        Prolog(job, node, options.host, _freeze_options(options)).run()


@slurm.command()
@common.pass_globals
def epilog(options: common.Globals) -> None:
    """Resume and thaw the jobs whose GPUs are free again.

    It returns at once, and the work goes on in the background. It is safe to run by hand.

    \b
    Example:
      sudo ckpttui slurm epilog
    """
    from ckpttui.slurm.epilog import start_returner

    _require_root(options)
    if away := start_returner(options.host.ledger.store, _freeze_options(options)):
        jobs = ", ".join(f"job {each}" for each in away)
        common.print_err(f"Going on as soon as the GPU is free: {jobs}. See {log.path()}")
    else:
        common.print_err("No job has given way on this node.")


def _require_root(options: common.Globals) -> None:
    options.require_writable()
    if os.geteuid() != 0:
        raise Refused("Slurm's hooks act on every user's jobs. Run them as root")


def _freeze_options(options: common.Globals) -> Request:
    try:
        config = options.config
    except BadSettings as error:  # a typing error must neither drain nodes nor strand a job
        config, problem = Config(), f"The default settings are used: {error}"
        log.write(f"slurm: {problem}")
        common.print_err(problem)
    return Request(
        Goal.FREEZE,
        (),
        guard=config.guard,
        boost=config.boost,
        lock_timeout=config.lock_timeout,
        route=options.route,
        spill=config.spill_directory,
        automatic=True,
    )
