"""Themes: data files that give each role on screen a colour."""

import os
import re
from dataclasses import dataclass, fields
from pathlib import Path

from ckpttui.errors import BadSettings
from ckpttui.settings.tomlfile import TomlFile
from ckpttui.support import paths

# A wheel has them inside the package, a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
_BUILT_IN = _PACKAGE / "themes" if (_PACKAGE / "themes").is_dir() else _PACKAGE.parent / "themes"


@dataclass(frozen=True)
class Palette:
    name: str
    background: str
    panel: str
    selection: str
    border: str
    text: str
    muted: str
    accent: str
    running: str
    locked: str
    frozen: str
    danger: str
    to_host: str
    to_gpu: str
    staging: str

    @property
    def dark(self) -> bool:
        return sum(rgb(self.background)) < sum(rgb(self.text))


ROLES = [field.name for field in fields(Palette) if field.name != "name"]


def rgb(colour: str) -> tuple[int, int, int]:
    red, green, blue = bytes.fromhex(colour[1:])
    return red, green, blue


def theme_files() -> dict[str, Path]:
    """A user's theme replaces a built-in one of the same name."""
    directories = (_BUILT_IN, paths.config_directory() / "themes")
    found = (path for each in directories if os.path.isdir(each) for path in sorted(each.glob("*")))
    return {path.stem.lower(): path for path in found if path.suffix.lower() == ".toml"}


def load_palettes() -> tuple[dict[str, Palette], list[str]]:
    """The themes, and what was wrong with those that were skipped."""
    dark = _colours(_BUILT_IN / "dark.toml")
    palettes, problems = {"dark": Palette("dark", **dark)}, []
    for name, path in theme_files().items():
        try:
            palettes[name] = Palette(name, **(dark | _colours(path)))
        except BadSettings as error:
            problems.append(f"Theme skipped: {error}")
    return palettes, problems


def _colours(path: Path) -> dict[str, str]:
    file = TomlFile(path)
    file.require_known(file.values, ROLES)
    colours = {role: str(value).strip().lower() for role, value in file.values.items()}
    for role, colour in colours.items():
        if not re.fullmatch(r"#[0-9a-f]{6}", colour):
            raise file.error(role, f'{colour!r} is not a colour. Write it like "#76b900"')
    return colours
