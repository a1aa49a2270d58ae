"""Lists the main screen's commands. The bindings, the help and the config all use this list."""

from collections.abc import Mapping
from typing import NamedTuple


class Command(NamedTuple):
    key: str  # The config's `[keys]` can name another key.
    action: str
    meaning: str
    dangerous: bool = False  # Read-only mode removes these commands.
    # If a config binds this key to another command, this one is left unbound without an error.
    optional: bool = False
    function_keys: tuple[str, ...] = ()  # htop's. They work too, unless a config takes them.


COMMANDS = {
    "freeze": Command("f", "act('freeze')", "Freeze: move its GPU state to host memory", True),
    "park": Command(
        "z",
        "act('park')",
        "Park: give its large allocations back, much faster",
        True,
        optional=True,
    ),
    "thaw": Command("r", "act('thaw')", "Thaw: put it back on the GPU, and let it run", True),
    "swap": Command("s", "swap", "Swap: freeze one process to thaw another", True),
    "share": Command(
        "m", "share", "Share: start or stop moving idle processes off the GPU", True, optional=True
    ),
    "set": Command(
        "o", "set", "Set its exemption, priority, idle time or memory cap", True, optional=True
    ),
    "activate": Command(
        "a", "activate", "Wake a shared process now, ahead of those that wait", True, optional=True
    ),
    "signal": Command("k", "signal", "Send a signal", True, function_keys=("f9",)),
    "mark": Command("space", "mark", "Mark, to act on several at once"),
    "filter": Command(
        "/", "filter", "Filter: text, user:ml, idle:10m, state:frozen", function_keys=("f3", "f4")
    ),
    "users": Command("u", "users", "Show each user's totals, and pick one", optional=True),
    "details": Command("b", "details", "Show or hide the plot and the details", optional=True),
    "columns": Command(
        "d", "driver", "Show the driver's columns: RSSANON, FDS, VMAS, SERVICE", optional=True
    ),
    "group": Command("g", "group", "Group by GPU, by user, or not at all", optional=True),
    "tree": Command("t", "tree", "Show as a tree", function_keys=("f5",)),
    "sort_next": Command(
        ">", "sort(1)", "Sort by the next column, or click its title", function_keys=("f6",)
    ),
    "sort_previous": Command("<", "sort(-1)", "Sort by the previous column"),
    "sort_reverse": Command("I", "sort(0)", "Reverse the order"),
    "inspect": Command("enter", "inspect", "Inspect its service thread, fds, VMAs and ioctls"),
    "image": Command("i", "image", "Look inside a frozen process's image"),
    "history": Command("h", "history", "History: explain, compare and replay transfers"),
    "timeline": Command(
        "l", "timeline", "Timeline: look back at who waited, and why", optional=True
    ),
    "log": Command("e", "log", "Read the event log"),
    "plot": Command("v", "plot", "Plot its last transfer, or the last minutes", optional=True),
    "save": Command("W", "save", "Save the whole process to a directory", True, optional=True),
    "load": Command("O", "load", "Load a saved process from a directory", True, optional=True),
    "prepare": Command("p", "act('prepare')", "Prepare RAM, so that its freeze is faster", True),
    "release": Command(
        "P", "act('release')", "Release the RAM that was prepared, or a host copy", True
    ),
    "lock": Command("L", "act('lock')", "Lock: the first step of a freeze", True),
    "checkpoint": Command(
        "C", "act('checkpoint')", "Checkpoint: the second step of a freeze", True
    ),
    "restore": Command("R", "act('restore')", "Restore: the first step of a thaw", True),
    "unlock": Command("U", "act('unlock')", "Unlock: the second step of a thaw", True),
    "theme": Command("T", "app.theme", "Switch to the next theme"),
    "screenshot": Command("S", "screenshot", "Save a screenshot in this directory"),
    "help": Command("?", "help", "Show this help", function_keys=("f1",)),
    "quit": Command(
        "q", "app.quit", "Quit; a transition or a queued thaw goes on", function_keys=("f10",)
    ),
}
KEYS = {name: command.key for name, command in COMMANDS.items()}
NO_KEY = "none"


def available(readonly: bool) -> dict[str, Command]:
    return {name: each for name, each in COMMANDS.items() if not (readonly and each.dangerous)}


def key_name(key: str) -> str:
    """As it is written on the keyboard, such as Enter or F5."""
    return key if len(key) == 1 or "+" in key else key.capitalize()


def function_keys(name: str, keys: Mapping[str, str]) -> list[str]:
    """Those of a command's function keys that the config has not given to another."""
    return [key for key in COMMANDS[name].function_keys if key not in keys.values()]


def rebound(chosen: Mapping[str, str]) -> dict[str, str]:
    """Returns every command's key, with the user's choices in place of the defaults."""
    taken = set(chosen.values())
    displaced = (name for name, each in COMMANDS.items() if each.optional and each.key in taken)
    return KEYS | dict.fromkeys(displaced, NO_KEY) | dict(chosen)
