"""The main screen's commands as Textual's bindings."""

from collections.abc import Mapping

from textual.binding import Binding, BindingType

from ckpttui.settings.keys import COMMANDS, KEYS, NO_KEY


def bindings() -> list[BindingType]:
    """With priority, for the reason that `in_order` gives."""
    commands = COMMANDS.items()
    usual = [
        Binding(each.key, each.action, show=False, priority=True, id=name)
        for name, each in commands
    ]
    from_htop = [
        Binding(key, each.action, show=False, priority=True, id=key)
        for _, each in commands
        for key in each.function_keys
    ]
    return [*usual, *from_htop]


def keymap(keys: Mapping[str, str]) -> dict[str, str]:
    """Textual applies a keymap at every key press, so it gets none where nothing is rebound."""
    names = keys if keys != KEYS else ()
    taken = (
        key for each in COMMANDS.values() for key in each.function_keys if key in keys.values()
    )
    return dict.fromkeys(taken, NO_KEY) | {name: keys[name].replace(",", "comma") for name in names}
