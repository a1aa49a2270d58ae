"""See, freeze and thaw CUDA processes. The names below are the whole public API."""

from typing import TYPE_CHECKING

from ckpttui.errors import CkpttuiError, Failed, Refused

if TYPE_CHECKING:
    from ckpttui.api import freeze, frozen, list_processes, load, park, save, thaw
    from ckpttui.schema import ProcessInfo, Progress, Result

__version__ = "0.2.0"
__all__ = [
    "CkpttuiError",
    "Failed",
    "ProcessInfo",
    "Progress",
    "Refused",
    "Result",
    "freeze",
    "frozen",
    "list_processes",
    "load",
    "park",
    "save",
    "thaw",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        # Every command and helper process imports this package, and most need none of it.
        if name not in __all__:
            raise AttributeError(f"module 'ckpttui' has no attribute {name!r}")
        import importlib

        return getattr(importlib.import_module("ckpttui.api"), name)
