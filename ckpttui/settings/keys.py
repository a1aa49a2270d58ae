"""Everything that the main screen does on a key: for the bindings, the help and the config."""

from collections.abc import Mapping
from typing import NamedTuple


class Command(NamedTuple):
    key: str  # unless the config's `[keys]` names another
    action: str
    meaning: str
    dangerous: bool = False  # read-only mode removes it
    # Configs are older than this command and may use its key. Then it is left without one.
    gives_way: bool = False


COMMANDS = {
    "freeze": Command("f", "act('freeze')", "Freeze: move GPU state to host memory", True),
    "thaw": Command("r", "act('thaw')", "Thaw: put it back and run on", True),
    "swap": Command("s", "swap", "Swap: freeze one, thaw another", True),
    "activate": Command("a", "activate", "Give a shared one the GPU now", True, gives_way=True),
    "lock": Command("L", "act('lock')", "Lock, as a single step", True),
    "checkpoint": Command("C", "act('checkpoint')", "Checkpoint, as a single step", True),
    "restore": Command("R", "act('restore')", "Restore, as a single step", True),
    "unlock": Command("U", "act('unlock')", "Unlock, as a single step", True),
    "prepare": Command("p", "act('prepare')", "Prepare an image for the next freeze", True),
    "release": Command("P", "act('release')", "Release a prepared image", True),
    "save": Command("W", "save", "Save the whole process to a directory", True, gives_way=True),
    "load": Command("O", "load", "Load a saved process from one", True, gives_way=True),
    "signal": Command("k", "signal", "Send a signal", True),
    "inspect": Command("enter", "inspect", "Inspect fds, VMAs, pipes and ioctls"),
    "image": Command("i", "image", "Look inside a frozen process's image"),
    "history": Command("h", "history", "History: explain, compare, replay"),
    "log": Command("e", "log", "Read the whole event log"),
    "plot": Command("v", "plot", "Plot its last transfer, or the last minutes", gives_way=True),
    "mark": Command("space", "mark", "Mark, to act on several at once"),
    "filter": Command("/", "filter", "Filter: text, user:ml, idle:10m, state:frozen"),
    "tree": Command("t", "tree", "Show as a tree"),
    "group": Command("g", "group", "Group by GPU", gives_way=True),
    "sort_next": Command(">", "sort(1)", "Sort by the next column, or click its title"),
    "sort_previous": Command("<", "sort(-1)", "Sort by the previous column"),
    "sort_reverse": Command("I", "sort(0)", "Reverse the order"),
    "theme": Command("T", "app.theme", "Switch to the next theme"),
    "screenshot": Command("S", "screenshot", "Save a screenshot in this directory"),
    "help": Command("?", "help", "Show this help"),
    "quit": Command("q", "app.quit", "Quit; a transition or a queued thaw goes on"),
}
KEYS = {name: command.key for name, command in COMMANDS.items()}
NO_KEY = "none"


def rebound(chosen: Mapping[str, str]) -> dict[str, str]:
    """Every command's key, with the user's choices in place of the defaults."""
    taken = set(chosen.values())
    displaced = (name for name, each in COMMANDS.items() if each.gives_way and each.key in taken)
    return KEYS | dict.fromkeys(displaced, NO_KEY) | dict(chosen)
