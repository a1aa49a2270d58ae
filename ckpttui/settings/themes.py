"""Themes: data files that give each role on screen a colour."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

from ckpttui.errors import BadSettings
from ckpttui.settings import tomlfile
from ckpttui.support import paths

# The built-in themes are inside the package in a wheel, and beside it in a checkout.
_PACKAGE = Path(__file__).parents[1]
_BUILT_IN = _PACKAGE / "themes" if (_PACKAGE / "themes").is_dir() else _PACKAGE.parent / "themes"


def _colour(value: object) -> str:
    colour = str(value).strip().lower()
    if not re.fullmatch(r"#[0-9a-f]{6}", colour):
        raise ValueError(f'{colour!r} is not a colour. Write it like "#76b900"')
    return colour


Colour = Annotated[str, _colour]


@dataclass(frozen=True)
class Colours:
    """Holds the colours that a theme file can set."""

    background: Colour
    panel: Colour
    selection: Colour
    border: Colour
    text: Colour
    muted: Colour
    accent: Colour
    running: Colour
    locked: Colour
    frozen: Colour
    danger: Colour
    to_host: Colour
    to_gpu: Colour
    staging: Colour


@dataclass(frozen=True)
class Palette(Colours):
    name: str

    @property
    def dark(self) -> bool:
        return sum(rgb(self.background)) < sum(rgb(self.text))


ROLES = [field.name for field in fields(Colours)]


def rgb(colour: str) -> tuple[int, int, int]:
    red, green, blue = bytes.fromhex(colour[1:])
    return red, green, blue


def theme_files() -> dict[str, Path]:
    """Lists the themes by name. A user's theme replaces a built-in one of the same name."""
    directories = (_BUILT_IN, paths.config_directory() / "themes")
    found = (path for each in directories if os.path.isdir(each) for path in sorted(each.glob("*")))
    return {path.stem.lower(): path for path in found if path.suffix.lower() == ".toml"}


def load_palette(name: str) -> Palette:
    """Returns the dark theme if that one cannot be used."""
    dark = tomlfile.read(_BUILT_IN / "dark.toml", Colours)
    path = theme_files().get(name)
    if path and path != _BUILT_IN / "dark.toml":
        with suppress(BadSettings):
            return Palette(name=name, **(dark | tomlfile.read(path, Colours, pipes=False)))
    return Palette(name="dark", **dark)


def load_palettes() -> tuple[dict[str, Palette], list[str]]:
    """Returns the usable themes, and a message for each one that was skipped."""
    dark = tomlfile.read(_BUILT_IN / "dark.toml", Colours)
    palettes, problems = {"dark": Palette(name="dark", **dark)}, []
    for name, path in theme_files().items():
        try:
            colours = tomlfile.read(path, Colours, pipes=False)
            palettes[name] = Palette(name=name, **(dark | colours))
        except BadSettings as error:
            problems.append(f"Theme skipped: {error}")
    return palettes, problems
