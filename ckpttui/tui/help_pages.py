"""The help's pages: keys, words, and columns and signs. The first frame shows them too."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rich.text import Text

from ckpttui.settings.keys import NO_KEY, available, function_keys, key_name
from ckpttui.settings.themes import Palette
from ckpttui.tui import paint

_TERM_WIDTH, _ROOM = 12, 73
_OTHER_KEYS = (
    ("Esc", "Clear the filter, marks or result; cancel a queued thaw"),
    ("Ctrl-P", "Find a command by name"),
)
_WORDS = (
    ("freeze", "Move a process's GPU state to host memory, and give the GPU back. The driver's "
     "steps are lock and checkpoint, and it calls the result checkpointed."),
    ("park", "Give its large allocations back, and keep its context. That is much faster than a "
     "freeze, and copies only what has changed since its last host copy."),
    ("thaw", "Bring it back to the GPU, from a freeze or a park."),
    ("image", "GPU state outside the GPU. A park's is its host copy."),
    ("guard", "Holds a frozen or parked process's CUDA calls until its thaw. Without the "
     "guard, some calls kill it."),
    ("boost", "Copies the image on many threads, several times as fast as the driver alone."),
    ("helper", "Our library in a process. It is the guard and boost."),
    ("shared", "`ckpttui share` parks or freezes it when it is idle or another needs the room, "
     "and thaws it when it has work."),
    ("turn", "A shared process's time on the GPU. Others wait for its end."),
    ("idle", "It gives the GPU no work."),
    ("asleep", "It is frozen or parked, and wakes when it has work."),
    ("waiting", "It has work that is held, until a thaw or until there is room."),
)  # fmt: skip
_COLUMNS = (
    ("GPU MEM", "The GPU memory that it holds. The rows add up to the GPUs."),
    ("GPU%", "Its load on the GPU."),
    ("IDLE", "How long it has given the GPU no work."),
    ("RSSANON", "Its own memory in RAM, which Linux calls RssAnon."),
    ("FDS, VMAS", "The NVIDIA device files that it has open, and its mappings of them. Both are 0 "
     "once it has let go of the GPU."),
    ("SERVICE", "The driver's service thread in the process, which takes the steps: ready, or "
     "busy with one."),
    ("GUARD", "Whether it has the guard. A freeze adds it."),
    ("IMAGE", "The image's size, who froze it, how long ago and why."),
    ("● ◔ ○ ◌", "On the GPU, parked, frozen, waiting."),
    ("? - ~ ≥", "Unknown, nothing, an estimate, at least."),
    ("↑ ↓", "From the GPU to the host over PCIe, and back. In the plot, a freeze or a "
     "park, and a thaw."),
    ("▇ ▒ ·", "In a shared process's row of the plot: awake, waiting, asleep."),
    ("THP", "Linux's setting for huge pages, which make boost faster."),
)  # fmt: skip


class HelpPage(NamedTuple):
    tabs: Text
    body: list[Text]
    hints: Text


def help_page(number: int, keys: Mapping[str, str], readonly: bool, palette: Palette) -> HelpPage:
    """After the last page comes the first again."""
    pages = {"Keys": _keys(keys, readonly), "Words": _WORDS, "Columns": _COLUMNS}
    shown, following = (list(pages)[each % len(pages)] for each in (number, number + 1))
    tabs = ((f" {x} ", "bold reverse" if x == shown else palette.muted) for x in pages)
    hints = [("Tab", f"the {following.lower()}"), ("↑↓", "scroll"), ("Esc", "close")]
    return HelpPage(paint.line(*tabs), _entries(pages[shown], palette), paint.hints(hints, palette))


def _keys(keys: Mapping[str, str], readonly: bool) -> tuple[tuple[str, str], ...]:
    rows = []
    for name, command in available(readonly).items():
        bound = [keys[name], *function_keys(name, keys)]
        shown = " ".join(key_name(each) for each in bound if each != NO_KEY)
        rows.append((shown or "-", command.meaning))
    return (*rows, *_OTHER_KEYS)


def _entries(entries: Iterable[tuple[str, str]], palette: Palette) -> list[Text]:
    return [
        paint.line(
            (f"{'' if index else term:>{_TERM_WIDTH - 2}}  ", f"bold {palette.accent}"), part
        )
        for term, meaning in entries
        for index, part in enumerate(textwrap.wrap(meaning, _ROOM - _TERM_WIDTH))
    ]
