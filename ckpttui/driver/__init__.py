"""Talks to one process's service thread, through its pipes or through libcuda."""

from ckpttui.driver.api import ApiDriver, load_libcuda
from ckpttui.driver.interface import Driver
from ckpttui.driver.pipes import PipeDriver
from ckpttui.errors import DriverError
from ckpttui.model import Route, driver_branch

__all__ = ["Driver", "choose_driver"]

_BRANCHES_WITH_KNOWN_PIPES = {580}
_PIPES, _API = PipeDriver(), ApiDriver()


def choose_driver(route: Route, driver_version: str | None) -> Driver:
    if route is not Route.AUTO:
        return _PIPES if route is Route.PIPES else _API
    if driver_version is None:
        # With neither a version nor a library, the pipes are the only way there is.
        try:
            load_libcuda()
        except DriverError:
            return _PIPES
    known = driver_branch(driver_version) in _BRANCHES_WITH_KNOWN_PIPES
    return _PIPES if known else _API
