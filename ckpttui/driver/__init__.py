"""Talks to one process's service thread, through its pipes or through libcuda."""

from ckpttui.driver.dialects import DIALECTS, branch_of
from ckpttui.driver.interface import GpuPairs, Tap, Watch
from ckpttui.driver.libcuda import ApiDriver
from ckpttui.driver.peer import plain_errors
from ckpttui.driver.pipes import PipeDriver
from ckpttui.model import Route, State, Step, Target

_API = ApiDriver()


class Driver:
    """Uses the route that was asked for. By default it chooses the best for each process."""

    def __init__(self, route: Route, tap: Tap = None) -> None:
        """Through the API, libcuda sends the messages, and `tap` sees none."""
        self.route, self._pipes = route, PipeDriver(tap)

    def route_to(self, target: Target) -> Route:
        if self.route is not Route.AUTO:
            return self.route
        with plain_errors(target):
            return Route.PIPES if branch_of(target) in DIALECTS else Route.API

    def state(self, target: Target, deadline: float) -> State:
        """Asks for the state, and waits at most `deadline` seconds. Raises `DriverError`."""
        return self._driver_for(target).state(target, deadline)

    def perform(
        self,
        target: Target,
        step: Step,
        lock_timeout: float,
        gpu_pairs: GpuPairs = (),
        watch: Watch = None,
    ) -> None:
        """Runs one step to its end, however long that takes. Raises `DriverError`."""
        self._driver_for(target).perform(target, step, lock_timeout, gpu_pairs, watch)

    def _driver_for(self, target: Target) -> PipeDriver | ApiDriver:
        return self._pipes if self.route_to(target) is Route.PIPES else _API
