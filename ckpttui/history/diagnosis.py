"""One line on where a transfer's time went, from that transfer's own measurements."""

from ckpttui.measure.timeline import Leg, Timeline
from ckpttui.model.events import Phase, Source, Task
from ckpttui.support import text

# As shares of the link's signalling rate: a pinned copy reaches 87%, and the driver's two small
# buffers allow 85% of that. See docs/performance.md.
_CEILING, _AT_THE_CEILING = 0.74, 0.72
# One thread copied faster than this on every host measured.
_SLOW_FOR_ONE_THREAD = 2.5 * text.GIB
_DOING = {
    Phase.STAGE: "zeroing the image",
    Phase.REBUILD: "rebuilding the context",
    Phase.WAIT: "waiting for room on the GPU",
    Phase.COPY: "copying",
    Phase.RELEASE: "giving memory back",
}


def diagnose(timeline: Timeline) -> str | None:
    copies = [leg for leg in timeline.legs if leg.copies]
    whole = all(leg.finished and not leg.finished.error for leg in timeline.legs)
    measured = all(leg.samples and leg.samples[-1].source is not Source.NONE for leg in copies)
    if not (copies and whole and measured and timeline.seconds > 0):
        return None
    spent: dict[Phase, float] = {}
    for leg in timeline.legs:
        for phase, seconds in leg.phases().items():
            spent[phase] = spent.get(phase, 0) + seconds
    if Phase.COPY not in spent:
        return None
    if any(leg.started.observed for leg in copies):
        # Its start was missed, and how it was made is not known, so only the copy can be told of.
        return f"Seen from outside: it copied {_pace(copies, spent[Phase.COPY])}"
    locking = sum(leg.seconds for leg in timeline.legs if leg.step is Task.LOCK)
    phase = max(spent, key=lambda each: spent[each])

    def share(seconds: float) -> str:
        return f"{min(1, seconds / timeline.seconds):.0%} of {text.duration(timeline.seconds)}"

    if locking > spent[phase]:
        return f"{share(locking)} went to waiting for GPU work to end; freeze it when it is idle"
    went = f"{share(spent[phase])} went to {_DOING[phase]}"
    if phase is Phase.COPY:
        went += f" {_pace(copies, spent[phase])}"
        remedy = _copy_remedy(copies, spent[phase])
    elif phase is Phase.STAGE and timeline.boosted:
        remedy = "`ckpttui prepare` or --keep-image does that ahead of time"
    elif phase is Phase.STAGE:
        remedy = "boost does that on many threads, before the lock"
    elif phase is Phase.WAIT:
        remedy = "free the GPU first, or swap"
    else:
        remedy = "that is the driver's own work"
    return f"{went}; {remedy}"


def _speed(copies: list[Leg], seconds: float) -> float:
    return sum(leg.copied_bytes for leg in copies) / max(seconds, 1e-6)


def _pace(copies: list[Leg], seconds: float) -> str:
    speed, link = _speed(copies, seconds), copies[0].started.link_bytes_per_second
    return f"at {text.rate(speed)}" + (f", {speed / link:.0%} of the link" if link else "")


def _copy_remedy(copies: list[Leg], seconds: float) -> str:
    speed, link = _speed(copies, seconds), copies[0].started.link_bytes_per_second
    if link and speed >= _AT_THE_CEILING * link:
        return "only a faster link would help"
    insides = [leg.finished.inside for leg in copies if leg.finished and leg.finished.inside]
    copying = sum(inside.memcpy_seconds for inside in insides)
    if len(insides) == len(copies) and 0 < copying < seconds / 3:
        return "most of that was waiting for the driver or the link, which others may be using"
    if any(leg.started.boosted for leg in copies):
        return f"boost reaches about {_CEILING:.0%} of a link at best; see `ckpttui doctor`"
    if speed < _SLOW_FOR_ONE_THREAD:
        return "that is slow even for one thread; look for a busy CPU, a busy link or swapping"
    return "boost copies on many threads"
