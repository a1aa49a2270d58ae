"""Sets up frozen stand-ins, and thaws that have to wait."""

from helpers import cli, start_cli


def frozen_jobs(rig, *sizes):
    """Each is frozen before the next starts, so together they need not fit."""
    jobs = []
    for size in sizes:
        jobs.append(rig.start(size))
        cli("freeze", jobs[-1].pid)
    return jobs


def crowded_out(make_rig):
    """A rig, a frozen job, and the job that has taken its room."""
    rig = make_rig(mib=64)
    (job,) = frozen_jobs(rig, 32)
    return rig, job, rig.start(38, "hog")


def queue(*arguments):
    """Starts a command, and returns it once it has said that it waits."""
    client = start_cli(*arguments)
    assert "Waiting" in client.stderr.readline()
    return client
