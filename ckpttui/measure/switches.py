"""Joins the transitions of one switch, which a sharer runs as several. Pure."""

from collections.abc import Iterable

from ckpttui.measure.timeline import Timeline

_LONGEST_GAP = 0.5  # between the end of one half of a switch and the start of the other


def whole_switch(timeline: Timeline, others: Iterable[Timeline]) -> Timeline:
    """The timeline with those that moved bytes the other way on its GPU, at about that time."""
    halves = [each for each in others if each is not timeline and _are_halves(timeline, each)]
    if not halves:
        return timeline
    steps = (step for each in (timeline, *halves) for step in each.step_records)
    return Timeline(timeline.plan, sorted(steps, key=lambda x: x.started.at), timeline.finished)


def _are_halves(one: Timeline, other: Timeline) -> bool:
    if not (one.finished and other.finished and _gpus(one) & _gpus(other)):
        return False
    if {_directions(one), _directions(other)} != {(True, False), (False, True)}:
        return False
    began = [each.step_records[0].started.at for each in (one, other)]
    ended = min(began[0] + one.seconds, began[1] + other.seconds)
    return max(began) <= ended + _LONGEST_GAP and set(one.pids).isdisjoint(other.pids)


def _directions(timeline: Timeline) -> tuple[bool, bool]:
    steps = [each.step for each in timeline.step_records]
    return any(x.copies_out for x in steps), any(x.copies_in for x in steps)


def _gpus(timeline: Timeline) -> set[str]:
    members = timeline.plan.members if timeline.plan else ()
    return {uuid for each in members for uuid in each.gpu_uuids}
