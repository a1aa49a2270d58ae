"""The errors that reach a user. Each message names the cause and the next step."""

import os


def how_to_get_permission(capabilities: str = "CAP_SYS_PTRACE and CAP_DAC_OVERRIDE") -> str:
    """Root is refused where it lacks a capability, as it does in most containers."""
    if os.geteuid():
        return "Run with sudo"
    return f"Run ckpttui with {capabilities}, or outside the container"


class CkpttuiError(Exception):
    """Base of every error that ckpttui raises on purpose."""


class DriverError(CkpttuiError):
    """The driver refused a request, or could not be reached."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class NoPermission(DriverError):
    def __init__(self) -> None:
        super().__init__(f"no permission: it belongs to another user. {how_to_get_permission()}")


class NoAnswer(DriverError):
    """The service thread did not answer in time. It may answer later."""


class ProcessGone(DriverError):
    """The process exited, or its pid now belongs to another one."""

    def __init__(self, message: str = "the process has exited") -> None:
        super().__init__(message)


class StepFailed(CkpttuiError):
    """A transition cannot go on. The runner undoes it, and reports this as its error."""


class HelperUnavailable(CkpttuiError):
    """The helper cannot be loaded into this process. The stock path still works."""


class HelperHindered(HelperUnavailable):
    """What keeps the helper out is likely to pass."""


class Refused(CkpttuiError):
    """A check refused the request. Nothing was touched."""


class BadSelection(Refused):
    """A selector names a user or a GPU that this host does not have."""


class NothingMatches(Refused):
    def __init__(self) -> None:
        super().__init__("No CUDA process matches. `ckpttui list` shows them all")


class Failed(CkpttuiError):
    """A step failed. The message says where each process is now."""


class BadFile(CkpttuiError):
    """A recording cannot be used."""


class BadSettings(CkpttuiError):
    """A config or a theme cannot be used."""
