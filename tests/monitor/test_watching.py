"""What an open monitor is told of the transitions that others run."""

import os
import signal

import pytest
from helpers import by_another_tool, cli, eventually

from ckpttui.errors import DriverError
from ckpttui.host import procfs
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Process, State
from ckpttui.model.events import Finished, Outcome, Phase, Plan, Sample, StepStarted, Task
from ckpttui.monitor.listener import Listener
from ckpttui.monitor.watcher import Watcher
from ckpttui.records import broadcast
from ckpttui.records.broadcast import Broadcaster
from ckpttui.records.store import Store
from ckpttui.support.text import MIB


def watching(rig, on_event=lambda _: None):
    """Starts a watcher. The function that it returns waits for the next whole transition."""
    snapshots, events = [], []

    def note(_, event):
        events.append(event)
        on_event(event)

    watcher = Watcher(rig.monitor, rig.host, 1, snapshots.append, note, print)
    watcher.start()
    rig.cleanup.callback(watcher.stop)
    eventually(lambda: len(snapshots) > 1)

    def next_transition():
        eventually(lambda: events and isinstance(events[-1], Finished))
        timeline = Timeline.of(events)
        events.clear()
        return timeline

    return next_transition


def test_every_monitor_shows_another_ckpttuis_transfer_from_its_own_events(paced_rig):
    job = paced_rig.start(96, "secret-name")
    monitors = [watching(paced_rig), watching(paced_rig)]
    cli("freeze", job.pid)
    for timeline in (next_transition() for next_transition in monitors):
        assert [member.command for member in timeline.plan.members] == ["secret-name"]
        assert [step_record.step for step_record in timeline.step_records][-2:] == [
            Task.LOCK,
            Task.CHECKPOINT,
        ]
        assert not any(step_record.started.observed for step_record in timeline.step_records)
        assert timeline.step_records[-1].copied_bytes == pytest.approx(96 * MIB, rel=0.15)
        assert timeline.finished.standings[0].state is State.CHECKPOINTED
    (published,) = paced_rig.host.ledger.directory.glob(f"{broadcast.PREFIX}*")
    assert b"secret-name" not in published.read_bytes()


def test_another_tools_step_is_done_only_if_the_state_says_so(make_rig):
    rig = make_rig(paced=True, mib=512)
    job = rig.start(128)
    next_transition = watching(rig)
    by_another_tool(job.pid, "lock", "checkpoint")
    seen = next_transition()
    assert seen.step_records[0].started.observed and seen.finished.outcome is Outcome.DONE

    job = rig.start(160)
    next_transition = watching(rig, lambda _: os.kill(job.pid, signal.SIGKILL))
    with pytest.raises(DriverError):
        by_another_tool(job.pid, "lock", "checkpoint")
    seen = next_transition()
    assert seen.finished.outcome is Outcome.FAILED and seen.step_records[0].finished is None


@pytest.fixture
def ledger(tmp_path):
    return Store(tmp_path)


def begun(ledger, client=1, pid=None):
    """A broadcast about this process, in the middle of a step."""
    sender, own = Broadcaster(ledger, client), procfs.identify(os.getpid())
    sender.send(Plan((Process(own, "ml", "train"),), (), ()))
    sender.send(StepStarted(pid or own.pid, Task.CHECKPOINT, 0))
    return sender


def kinds(listener):
    return [type(event) for _, event in listener.poll({})]


def test_a_late_monitor_joins_what_runs_and_is_told_if_its_worker_dies(ledger):
    begun(ledger).send(Finished(Outcome.DONE))
    sender, listener = begun(ledger), Listener(ledger)
    assert (kinds(listener), listener.pids) == ([Plan, StepStarted], {os.getpid()})
    sender._file.close()
    ((_, end),) = listener.poll({})
    assert end.outcome is Outcome.FAILED and not listener.pids


@pytest.mark.parametrize("fault", ["own", "stranger's", "about another", "garbage"])
def test_what_is_known_already_or_cannot_be_believed_is_not_shown(ledger, root, fault):
    listener = Listener(ledger)
    sender = begun(ledger, os.getpid() if fault == "own" else 1, fault == "about another" and 1)
    (path,) = ledger.directory.glob(f"{broadcast.PREFIX}*")
    if fault == "stranger's":
        os.chown(path, 12345, -1)
    elif fault == "garbage":
        path.write_bytes(b"\xff[\n")
    assert StepStarted not in kinds(listener) and not listener.pids
    sender.send(Finished(Outcome.DONE))


def test_a_long_step_keeps_its_bytes_in_a_small_file_that_is_later_removed(ledger):
    sender, listener = begun(ledger), Listener(ledger)
    for tick in range(1, 4001):
        sender.send(Sample(os.getpid(), tick * 0.015, 0.015, MIB, 0, 0, Phase.COPY))
    events = listener.poll({})
    sender.send(Finished(Outcome.DONE))
    samples = [event for _, event in events + listener.poll({}) if isinstance(event, Sample)]
    assert sum(sample.to_host for sample in samples) == 4000 * MIB and len(samples) < 500
    (path,) = ledger.directory.glob(f"{broadcast.PREFIX}*")
    os.utime(path, (0, 0))
    another_workers = Store(ledger.directory)
    begun(another_workers).send(Finished(Outcome.DONE))
    assert not path.exists()
