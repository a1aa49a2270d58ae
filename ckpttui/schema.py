"""What programs see, through `--json` and the Python API. Fields are added, never removed."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from ckpttui.measure.timeline import StepRecord, Timeline
from ckpttui.model import Goal, Gpu, Pending, Process, Selection, Snapshot, State, Terms, WakeRule
from ckpttui.model.events import Finished, Standing
from ckpttui.model.sharers import SharerInfo
from ckpttui.model.terms import Key
from ckpttui.room import obstacles

SCHEMA = 1
_TERM_KEYS: dict[Key, str] = {
    "exempt": "exempt",
    "priority": "priority",
    "idle": "idle_limit_seconds",
    "max_memory": "max_memory_bytes",
}


@dataclass(frozen=True)
class ProcessInfo:
    """One CUDA process. `None` means unknown."""

    pid: int
    user: str
    command: str
    state: str | None
    problem: str | None
    step: str | None
    alarm: str | None
    service_tid: int | None
    service_name: str | None
    service_busy: bool | None
    nvidia_fds: int | None
    nvidia_vmas: int | None
    rss_anon_bytes: int | None
    gpu_bytes: int | None
    gpus: tuple[int, ...] | None
    frozen_bytes: int | None
    frozen_bytes_estimated: bool
    frozen_by: str | None
    frozen_at: float | None
    frozen_seconds: float | None
    note: str | None
    boosted: bool
    prepared_bytes: int
    container: str | None
    queued_goal: str | None = None  # the five are None while no request is queued for it
    queued_by: str | None = None
    queued_at: float | None = None
    queued_seconds: float | None = None
    queued_reason: str | None = None
    guarded: bool | None = None
    waiting: bool | None = None
    waiting_seconds: float | None = None  # also None while it is not waiting
    image_ram_bytes: int | None = None
    image_disk_bytes: int | None = None
    idle_seconds: float | None = None
    idle_is_lower_bound: bool = False  # its last work was not seen, and may be much longer ago
    title: str | None = None
    container_name: str | None = None
    job: str | None = None
    started_at: float | None = None
    thaws_on_work: bool = False  # this and the next two: how its freeze ends by itself
    thaws_at: float | None = None
    lent_to: int | None = None
    sharing: str | None = None  # how `ckpttui share` holds it, if it does
    waiting_for: str | None = None  # who or what is in the way, if it has work or is due
    last_work_call: str | None = None  # the last CUDA call that counted as work
    waiting_for_bytes: int | None = None  # the size of an allocation that waits for room
    parked: bool = False  # `state` then says running, as the driver does
    parked_bytes: int = 0  # the GPU memory that it has given back
    host_copy_bytes: int = 0  # pinned host memory that holds its pages, for this park or the next
    # What its GPU state takes up off the GPU, as an image and as a host copy together.
    ram_bytes: int | None = None
    disk_bytes: int | None = None
    # The terms on which a sharer holds it. Each is None if none does.
    exempt: bool | None = None
    priority: int | None = None
    idle_limit_seconds: float | None = None
    max_memory_bytes: int | None = None  # also None if it has no cap
    rule: int | None = None  # the number of the config's rule that it falls under, if any
    # The `source` and `until` of each of the four that a rule or an override has changed.
    origins: dict[str, dict[str, object]] | None = None
    pod: str | None = None  # NAMESPACE/NAME


@dataclass(frozen=True)
class StepResult:
    pid: int
    step: str
    seconds: float
    bytes: int | None
    boosted: bool
    phases: dict[str, float]  # seconds
    error: str | None


@dataclass(frozen=True)
class Result:
    """A finished transition. `states` holds the driver's answer for each process."""

    states: dict[int, str | None]
    steps: tuple[StepResult, ...]
    seconds: float
    history_id: str | None
    parked: tuple[int, ...] = ()  # their state is running


@dataclass(frozen=True)
class Progress:
    """Where a running step is. `fraction` is of the current phase."""

    pid: int
    step: str
    phase: str | None
    fraction: float | None
    seconds_left: float | None


def process_info(process: Process, snapshot: Snapshot) -> ProcessInfo:
    service, freezer, pending = process.service, process.freezer, _queued(process, snapshot)
    frozen = process.state is State.CHECKPOINTED
    rule = process.ledger.wake or WakeRule()
    booted_at = snapshot.taken_at - (snapshot.uptime or 0)
    return ProcessInfo(
        pid=process.pid,
        user=process.user,
        command=process.command,
        state=driver_state(process.state),
        problem=process.problem,
        step=_plain(process.step),
        alarm=_plain(process.alarm),
        service_tid=service.tid if service else None,
        service_name=service.name if service else None,
        service_busy=service.busy if service else None,
        nvidia_fds=process.usage.nvidia_fds,
        nvidia_vmas=process.usage.nvidia_vmas,
        rss_anon_bytes=process.usage.rss_anon_bytes,
        gpu_bytes=process.gpu_bytes,
        gpus=snapshot.gpu_indexes(process),
        frozen_bytes=process.image_bytes if frozen else 0 if process.state else None,
        frozen_bytes_estimated=process.image_is_estimate,
        frozen_by=freezer.operator if freezer else None,
        frozen_at=freezer.at if freezer else None,
        frozen_seconds=max(0.0, snapshot.taken_at - freezer.at) if freezer else None,
        note=freezer.note if freezer else None,
        boosted=process.helper.boosted,
        prepared_bytes=process.helper.spare_bytes,
        container=process.container,
        queued_goal=_plain(pending.goal) if pending else None,
        queued_by=pending.operator if pending else None,
        queued_at=pending.since if pending else None,
        queued_seconds=max(0.0, snapshot.taken_at - pending.since) if pending else None,
        queued_reason=pending.reason if pending else None,
        guarded=process.helper.guarded,
        waiting=process.waiting,
        waiting_seconds=process.waiting_seconds,
        image_ram_bytes=process.image_ram_bytes,
        image_disk_bytes=process.image_disk_bytes,
        idle_seconds=process.activity.gpu_idle_seconds,
        idle_is_lower_bound=process.activity.idle_is_lower_bound,
        title=process.title,
        container_name=process.container_name,
        pod=process.pod,
        job=process.job,
        started_at=process.started_at,
        thaws_on_work=rule.on_work,
        thaws_at=booted_at + rule.due_at if rule.due_at and rule.seconds else None,
        lent_to=process.ledger.loans[0].pid if process.ledger.loans else None,
        waiting_for=obstacles.why_waiting(process, snapshot),
        last_work_call=process.helper.last_work_call,
        waiting_for_bytes=process.room_request.bytes if process.room_request else None,
        parked=process.parked,
        parked_bytes=process.parked_bytes,
        host_copy_bytes=process.host_copy_bytes,
        ram_bytes=process.ram_bytes,
        disk_bytes=process.disk_bytes,
        sharing=process.sharing.status if process.sharing else None,
        **_terms_json(process.sharing.terms if process.sharing else None, booted_at),
    )


def _terms_json(terms: Terms | None, booted_at: float) -> dict[str, Any]:
    if terms is None:
        return {}
    origins = {
        _TERM_KEYS[each.key]: {
            "source": each.source,
            "until": each.until and booted_at + each.until,
        }
        for each in terms.origins
    }
    values = {name: terms.value(key) for key, name in _TERM_KEYS.items()}
    return values | {"rule": terms.rule, "origins": origins}


def sharer_json(sharer: SharerInfo, members: list[Process]) -> dict[str, object]:
    document: dict[str, object] = {
        "pid": sharer.id.pid,
        "user": sharer.user,
        "stopped": sharer.is_stopped,
        "selection": _selection_json(sharer.selection),
        "pids": [each.pid for each in members],
        "asleep": [each.pid for each in members if each.sharing and each.sharing.asleep],
    }
    if not (settings := sharer.settings):
        return document | dict.fromkeys(
            ("settings", "rules", "config", "rejected_config", "warnings")
        )
    times = {f"{name}_seconds": getattr(settings, name) for name in ("idle", "turn", "quiet")}
    others = ["park", "room_on_demand", "keep_asleep", "hooks", "spill_directory"]
    rules = [
        {"selection": _selection_json(rule.selection), "turn_seconds": rule.turn}
        | {name: rule.values.values.get(key) for key, name in _TERM_KEYS.items()}
        for rule in settings.rules
    ]
    return document | {
        "settings": times | {name: getattr(settings, name) for name in others},
        "rules": rules,
        "config": settings.config_path,
        "rejected_config": settings.rejection,
        "warnings": settings.all_warnings,
    }


def _selection_json(selection: Selection) -> dict[str, object]:
    return {name: value for name, value in asdict(selection).items() if value}


def _queued(process: Process, snapshot: Snapshot) -> Pending | None:
    """The thaw that a wake rule will bring counts as queued, unless a running sharer has it."""
    rule, now = process.ledger.wake, snapshot.uptime or 0.0
    if process.ledger.pending or not (rule and rule.owner) or (rule.shared and process.sharing):
        return process.ledger.pending
    reason = obstacles.why_waiting(process, snapshot) or f"It {rule.outlook(now)}"
    return Pending(
        rule.owner, rule.operator, Goal.THAW, snapshot.taken_at - now + rule.since, reason
    )


def gpu_json(gpu: Gpu) -> dict[str, object]:
    keys = "index uuid name total_bytes used_bytes free_bytes link_generation link_width problem"
    return {key: getattr(gpu, key) for key in keys.split()}


def result(timeline: Timeline, finished: Finished) -> Result:
    steps = (
        StepResult(
            step_record.started.pid,
            step_record.step.value,
            step_record.seconds,
            step_record.size_bytes,
            step_record.started.boosted,
            {phase.value: seconds for phase, seconds in step_record.phases().items()},
            step_record.finished.error if step_record.finished else None,
        )
        for step_record in timeline.step_records
    )
    states = {standing.pid: driver_state(standing.state) for standing in finished.standings}
    parked = tuple(each.pid for each in finished.standings if each.state is State.PARKED)
    return Result(states, tuple(steps), timeline.seconds, finished.history_id, parked)


def standing_json(standing: Standing) -> dict[str, object]:
    states = {"before": driver_state(standing.before), "state": driver_state(standing.state)}
    return asdict(standing) | states | {"parked": standing.state is State.PARKED}


def driver_state(state: State | None) -> str | None:
    return _plain(state and state.of_driver)


def progress(step_record: StepRecord) -> Progress:
    now = step_record.progress()
    phase = now.phase.value if step_record.samples else None
    return Progress(
        step_record.started.pid, step_record.step.value, phase, now.fraction, now.seconds_left
    )


def _plain(word: str | None) -> str | None:
    return None if word is None else str(word)
