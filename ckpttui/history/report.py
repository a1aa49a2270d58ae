"""One self-contained page on a transition, or on several side by side."""

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

from ckpttui.history import figure, story
from ckpttui.history.diagnosis import diagnose
from ckpttui.history.markup import style, tag
from ckpttui.history.recording import Recording
from ckpttui.measure import ioctls
from ckpttui.measure.timeline import Leg, Timeline
from ckpttui.model.events import Phase
from ckpttui.support import text

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"  # it loads nothing and runs nothing
_RULES = """
    :root { color-scheme: light dark }
    body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2rem auto;
        padding: 0 1rem; color: var(--text); background: var(--background) }
    h1, h2, p, dd { overflow-wrap: anywhere }
    h1 { font-size: 1.6rem } h3 { font-size: 1rem; margin: 1.5rem 0 .4rem }
    h2 { font-size: 1.25rem; margin-top: 2.5rem; border-bottom: 1px solid var(--border) }
    .callout { padding: .6rem 1rem; background: var(--panel); border-left: 4px solid }
    .scrolls { overflow-x: auto }
    table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
    th, td { text-align: left; white-space: pre; padding: .2rem 1.2rem .2rem 0;
        border-bottom: 1px solid var(--panel) }
    th, dt { color: var(--muted); font-weight: normal }
    td:has(.bar) { width: 40%; padding-right: 0; color: var(--to_host) }
    .bar { height: .7rem; min-width: 1px; background: currentColor }
    dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.2rem }
    dd { margin: 0 }
"""
_SIMULATED = "SIMULATED: stand-ins on a simulated GPU. Their figures measure no real one."

Row = Sequence[Element | str]


def page(recordings: Sequence[Recording]) -> bytes:
    compared = len(recordings) > 1
    title = " vs ".join(map(story.name, recordings))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"ckpttui: {title}"),
        style(_RULES),
    )
    body = tag("body", tag("h1", title if compared else story.result(recordings[0])))
    if any(each.simulated for each in recordings):
        body.append(tag("p", _SIMULATED, class_="callout locked"))
    body.append(figure.plot(recordings))
    if compared:
        body.append(_comparison(recordings))
    for recording, colour in zip(recordings, figure.COLOURS, strict=False):
        if compared:
            body.append(tag("h2", f"{recording.id}, {story.result(recording)}", class_=colour))
        body.extend(_sections(recording))
    document = tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{document}\n".encode()


def _comparison(recordings: Sequence[Recording]) -> Element:
    longest = max(each.seconds for each in recordings)
    rows: list[Row] = [
        (
            tag("b", each.id, class_=colour),
            story.name(each),
            each.outcome,
            text.size(each.bytes),
            text.duration(each.seconds),
            _bar(each.seconds, longest, colour),
        )
        for each, colour in zip(recordings, figure.COLOURS, strict=False)
    ]
    return _table(("Id", "What", "Outcome", "Size", "Time", ""), rows)


def _sections(recording: Recording) -> Iterator[Element]:
    timeline = Timeline.of(recording.events)
    errors = [leg.finished.error for leg in timeline.legs if leg.finished and leg.finished.error]
    for error in dict.fromkeys(errors + timeline.reasons()):
        yield tag("p", f"Error: {error}", class_="callout danger")
    if diagnosis := diagnose(timeline):
        pieces = enumerate(f"{diagnosis}.".split("`"))  # every second one is a command
        yield tag("p", *(tag("code", x) if n % 2 else x for n, x in pieces), class_="callout")
    yield tag("h3", "Phases")
    yield _table(("Process", "Step", "Phase", "Time", ""), _phases(timeline))
    if changes := list(_changes(timeline)):
        yield tag("h3", "Before and after")
        yield _table(("Process", *story.FIGURE_NAMES), changes)
    for leg in timeline.legs:
        if leg.finished and leg.finished.inside:
            yield from _histogram(leg, ioctls.describe(leg.finished.inside))
    yield tag("h3", "Host")
    facts = [(name, str(value)) for name, value in _facts(recording) if value]
    yield tag(
        "dl", *(part for name, value in facts for part in (tag("dt", name), tag("dd", value)))
    )


def _phases(timeline: Timeline) -> Iterator[Row]:
    for leg in timeline.legs:
        spent = leg.phases() if leg.copies else {}
        phases = [(phase.value, spent[phase]) for phase in Phase if phase in spent]
        step = (str(leg.started.pid), str(leg))
        for phase, seconds in phases or [("", leg.seconds)]:
            yield (*step, phase, text.duration(seconds), _bar(seconds, timeline.seconds))
            step = ("", "")


def _changes(timeline: Timeline) -> Iterator[Row]:
    for pid in timeline.pids:
        ends = [leg.finished for leg in timeline.legs if leg.finished and leg.started.pid == pid]
        befores, afters = [x.before for x in ends if x.before], [x.after for x in ends if x.after]
        if befores and afters:
            pairs = zip(story.figures(befores[0]), story.figures(afters[-1]), strict=True)
            yield (str(pid), *(f"{old} → {new}" for old, new in pairs))


def _histogram(leg: Leg, calls: list[ioctls.Row]) -> Iterator[Element]:
    if calls:
        longest = max(each.seconds for each in calls)
        yield tag("h3", f"The driver's calls in the {leg.step} of {leg.started.pid}")
        rows: list[Row] = [(*each.cells, _bar(each.seconds, longest)) for each in calls]
        yield _table(("Call", "Count", "Time", ""), rows)


def _facts(recording: Recording) -> Iterator[tuple[str, object]]:
    used = recording.settings
    yield "When", story.when(recording, zone=True)
    yield "By", recording.operator
    yield "Note", recording.note
    for member in recording.members:
        yield f"Process {member.pid}", ": ".join(filter(None, (member.user, member.command)))
    yield "Name", used.hostname
    yield "GPUs", "; ".join(f"{used.gpus.count(gpu)} x {gpu}" for gpu in dict.fromkeys(used.gpus))
    yield "Driver", f"{used.driver or text.UNKNOWN} ({used.route})"
    yield "CPUs", used.cpus
    yield "Huge pages", used.thp
    yield "Linux", used.kernel
    yield "ckpttui", used.ckpttui


def _bar(part: float, whole: float, colour: str = "") -> Element:
    share = min(1, max(0, part / (whole or 1)))
    return tag("div", class_=f"bar {colour}", style=f"width:{share:.1%}")


def _table(titles: Sequence[str], rows: Iterable[Row]) -> Element:
    heading = tag("tr", *(tag("th", title) for title in titles))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", heading, *body), class_="scrolls")
