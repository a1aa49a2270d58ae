"""Renders a self-contained HTML page about one transition, or about several side by side."""

from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import tostring

from ckpttui.history import describe, figure
from ckpttui.history.diagnosis import diagnose
from ckpttui.history.recording import Recording
from ckpttui.measure import ioctls
from ckpttui.measure.timeline import Timeline
from ckpttui.model.events import Figures, Phase
from ckpttui.support import text


def page(recordings: Sequence[Recording]) -> bytes:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(describe=describe, text=text, percentage=_percentage)
    html = environment.get_template("report.html").render(
        title=" vs ".join(map(describe.name, recordings)),
        recordings=recordings,
        sections=list(map(_section, recordings, figure.COLOURS)),
        plot=tostring(figure.plot(recordings), encoding="unicode"),
        theme_css=figure.theme_css(),
    )
    return html.encode()


def _printable(value: object) -> object:
    """Replaces control characters, which escaping leaves in, unless the value is already HTML."""
    return value if hasattr(value, "__html__") else text.printable(str(value))


def _percentage(part: float, whole: float) -> str:
    return f"{min(1, max(0, part / (whole or 1))):.1%}"


def _section(recording: Recording, colour: str) -> dict[str, object]:
    """Collects what the template shows of one recording."""
    timeline = Timeline.of(recording.events)
    steps = [
        (step_record.started, step_record.finished)
        for step_record in timeline.step_records
        if step_record.finished
    ]
    errors = [end.error for _, end in steps if end.error] + timeline.reasons()
    gpus = Counter(recording.settings.gpus)
    return {
        "recording": recording,
        "colour": colour,
        "seconds": timeline.seconds,
        "errors": list(dict.fromkeys(errors)),
        "diagnosis": diagnose(timeline),
        "phases": list(_phases(timeline)),
        "changes": list(_changes(timeline)),
        "calls": [(start, ioctls.describe(end.inside)) for start, end in steps if end.inside],
        "gpus": "; ".join(f"{count} x {gpu}" for gpu, count in gpus.items()),
    }


def _phases(timeline: Timeline) -> Iterator[tuple[tuple[str, str, str], float]]:
    """Yields each phase's labels and seconds. Only a step's first row names the step."""
    for step_record in timeline.step_records:
        spent = step_record.phases() if step_record.copies else {}
        phases = [(phase.value, spent[phase]) for phase in Phase if phase in spent]
        step = (str(step_record.started.pid), str(step_record))
        for phase, seconds in phases or [("", step_record.seconds)]:
            yield (*step, phase), seconds
            step = ("", "")


def _changes(timeline: Timeline) -> Iterator[tuple[str, ...]]:
    """Yields a row for each process, with its figures before its first step and after its last."""
    before: dict[int, Figures] = {}
    after: dict[int, Figures] = {}
    for end in filter(None, (step_record.finished for step_record in timeline.step_records)):
        if end.before:
            before.setdefault(end.pid, end.before)
        if end.after:
            after[end.pid] = end.after
    for pid in filter(after.__contains__, before):
        pairs = zip(describe.figures(before[pid]), describe.figures(after[pid]), strict=True)
        yield (str(pid), *(f"{old} → {new}" for old, new in pairs))
