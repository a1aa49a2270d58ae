"""One line on where a transfer's time went, from that transfer's own measurements."""

from ckpttui.measure.timeline import Timeline
from ckpttui.model.events import Phase, Source, Task
from ckpttui.support import text

# A pinned copy reaches about 85% of the signalling rate, so this is close to all there is.
_NEAR_THE_LINK = 0.6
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
    locking = sum(leg.seconds for leg in timeline.legs if leg.step is Task.LOCK)
    phase = max(spent, key=lambda each: spent[each])

    def share(seconds: float) -> str:
        return f"{min(1, seconds / timeline.seconds):.0%} of {text.duration(timeline.seconds)}"

    if locking > spent[phase]:
        return f"{share(locking)} went to waiting for GPU work to end; freeze it when it is idle"
    went = f"{share(spent[phase])} went to {_DOING[phase]}"
    if phase is Phase.COPY:
        speed = sum(leg.copied_bytes for leg in copies) / max(spent[phase], 1e-6)
        link = copies[0].started.link_bytes_per_second
        went += f" at {text.rate(speed)}" + (f", {speed / link:.0%} of the link" if link else "")
        if link and speed > _NEAR_THE_LINK * link:
            return f"{went}; only a faster link would help"
        remedy = "see `ckpttui doctor`" if timeline.boosted else "boost copies on many threads"
    elif phase is Phase.STAGE and timeline.boosted:
        remedy = "`ckpttui prepare` or --keep-image does that ahead of time"
    elif phase is Phase.STAGE:
        remedy = "boost does that on many threads, before the lock"
    elif phase is Phase.WAIT:
        remedy = "free the GPU first, or swap"
    else:
        remedy = "that is the driver's own work"
    return f"{went}; {remedy}"
