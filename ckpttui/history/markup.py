"""The one way for text to reach a report: as an element's content, never as markup."""

from xml.etree.ElementTree import Element

from ckpttui.settings.themes import ROLES, Palette, load_palettes
from ckpttui.support.text import printable


def tag(name: str, /, *content: Element | str, **attributes: str | float) -> Element:
    """In an attribute's name, `_` stands for `-`, and `class_` for `class`."""
    element = Element(name)
    for key, value in attributes.items():
        shown = f"{value:.1f}" if isinstance(value, float) else printable(str(value))
        element.set(key.rstrip("_").replace("_", "-"), shown)
    for part in content:
        if not isinstance(part, str):
            element.append(part)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(part)
        else:
            element.text = (element.text or "") + printable(part)
    return element


def style(rules: str) -> Element:
    """Adds a class and a variable for each role of a theme, light or dark as the reader prefers."""

    def colours(palette: Palette) -> str:
        variables = "".join(f"--{role}:{getattr(palette, role)};" for role in ROLES)
        classes = "".join(f".{role}{{color:{getattr(palette, role)}}}" for role in ROLES)
        return f":root{{{variables}}}{classes}"

    palettes = load_palettes()[0]
    light, dark = colours(palettes.get("light", palettes["dark"])), colours(palettes["dark"])
    return tag(
        "style", f"{light}@media(prefers-color-scheme:dark){{{dark}}}{' '.join(rules.split())}"
    )
