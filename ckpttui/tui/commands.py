"""The main screen's commands as Textual's bindings, and as the help."""

from collections.abc import Mapping

from rich.text import Text
from textual.binding import Binding, BindingType

from ckpttui.settings.keys import COMMANDS, KEYS, Command
from ckpttui.settings.themes import Palette
from ckpttui.tui import paint

# The first nine fill 80 columns. A wider terminal shows the rest too.
_FOOTER = (
    *("freeze", "thaw", "swap", "image", "history", "filter", "tree", "help", "quit"),
    *("group", "mark", "inspect"),
)


def bindings() -> list[BindingType]:
    """With priority, for the reason that `in_order` gives."""
    commands = ((name, COMMANDS[name]) for name in dict.fromkeys((*_FOOTER, *COMMANDS)))
    return [
        Binding(each.key, each.action, name, show=name in _FOOTER, priority=True, id=name)
        for name, each in commands
    ]


def keymap(keys: Mapping[str, str]) -> dict[str, str]:
    """Textual applies a keymap at every key press, so it gets none where nothing is rebound."""
    names = dict.fromkeys((*_FOOTER, *keys)) if keys != KEYS else ()
    return {name: keys[name].replace(",", "comma") for name in names}


def available(readonly: bool) -> dict[str, Command]:
    return {name: each for name, each in COMMANDS.items() if not (readonly and each.dangerous)}


def help_text(keys: Mapping[str, str], readonly: bool, palette: Palette) -> Text:
    rows = [(keys[name], command.meaning) for name, command in available(readonly).items()]
    rows += [
        ("Esc", "Clear the filter, marks or result; cancel a queued thaw"),
        ("ctrl+p", "Find a command by name"),
    ]
    notes = (
        "running → locked → checkpointed, and back. Checkpointed is frozen.",
        "FDS and VMAS count what is open and mapped of /dev/nvidia*.",
        "IDLE is how long it has given the GPU no work; ≥ means at least.",
        "SERVICE is the driver's thread in the process: ready, or busy with a step.",
        "? is unknown, - is nothing, ~ is an estimate. ↑ is GPU→host, ↓ host→GPU.",
    )
    keyed = (paint.line((f"{key:>7}  ", f"bold {palette.accent}"), does) for key, does in rows)
    return paint.block([*keyed, "", *((note, palette.muted) for note in notes)])
