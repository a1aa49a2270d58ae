"""Everything that the main screen does on a key: for the bindings, the help and the palette."""

from collections.abc import Mapping
from typing import NamedTuple

from rich.text import Text

from ckpttui.settings.themes import Palette
from ckpttui.tui import paint


class Command(NamedTuple):
    action: str
    meaning: str
    dangerous: bool = False  # read-only mode removes it


COMMANDS = {
    "freeze": Command("act('freeze')", "Freeze: move GPU state to host memory", True),
    "thaw": Command("act('thaw')", "Thaw: put it back and run on", True),
    "swap": Command("swap", "Swap: freeze one, thaw another", True),
    "lock": Command("act('lock')", "Lock, as a single step", True),
    "checkpoint": Command("act('checkpoint')", "Checkpoint, as a single step", True),
    "restore": Command("act('restore')", "Restore, as a single step", True),
    "unlock": Command("act('unlock')", "Unlock, as a single step", True),
    "prepare": Command("act('prepare')", "Prepare an image for the next freeze", True),
    "release": Command("act('release')", "Release a prepared image", True),
    "signal": Command("signal", "Send a signal", True),
    "inspect": Command("inspect", "Inspect fds, VMAs, pipes and ioctls"),
    "image": Command("image", "Look inside a frozen process's image"),
    "history": Command("history", "History: explain, compare, replay"),
    "log": Command("log", "Read the whole event log"),
    "mark": Command("mark", "Mark, to act on several at once"),
    "filter": Command("filter", "Filter: text, user:NAME, gpu:0, state:frozen"),
    "tree": Command("tree", "Show as a tree"),
    "sort_next": Command("sort(1)", "Sort by the next column, or click its title"),
    "sort_previous": Command("sort(-1)", "Sort by the previous column"),
    "sort_reverse": Command("sort(0)", "Reverse the order"),
    "theme": Command("app.theme", "Switch to the next theme"),
    "screenshot": Command("screenshot", "Save a screenshot in this directory"),
    "help": Command("help", "Show this help"),
    "quit": Command("app.quit", "Quit; a transition or a queued thaw goes on"),
}
_IN_FOOTER = ("freeze", "thaw", "swap", "image", "history", "filter", "help", "quit")
_IN_WIDE_FOOTER = (
    "freeze",
    "thaw",
    "swap",
    "inspect",
    "image",
    "history",
    "mark",
    "filter",
    "tree",
    "help",
    "quit",
)


def available(readonly: bool) -> dict[str, Command]:
    return {name: each for name, each in COMMANDS.items() if not (readonly and each.dangerous)}


def footer(keys: Mapping[str, str], readonly: bool, wide: bool, palette: Palette) -> Text:
    names = [
        name for name in (_IN_WIDE_FOOTER if wide else _IN_FOOTER) if name in available(readonly)
    ]
    return paint.hints(((keys[name], name) for name in names), palette)


def help_text(keys: Mapping[str, str], readonly: bool, palette: Palette) -> Text:
    rows = [(keys[name], command.meaning) for name, command in available(readonly).items()]
    rows += [
        ("Esc", "Clear the filter and the marks, cancel a queued thaw"),
        ("ctrl+p", "Find a command by name"),
    ]
    notes = (
        "running → locked → checkpointed, and back. Checkpointed is frozen.",
        "FDS and VMAS count what is open and mapped of /dev/nvidia*.",
        "IDLE is the time without GPU work, as far as this screen has watched.",
        "? is unknown, - is nothing, ~ is an estimate. ↑ is GPU→host, ↓ host→GPU.",
    )
    keyed = (paint.line((f"{key:>7}  ", f"bold {palette.accent}"), does) for key, does in rows)
    return paint.block([*keyed, "", *((note, palette.muted) for note in notes)])
