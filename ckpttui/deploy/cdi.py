"""The Container Device Interface spec, with which a runtime gives a container the helper."""

from pathlib import Path

from ckpttui.helper import library
from ckpttui.helper.status import Option

KIND, DEVICE = "ckpttui.io/helper", "on"
_IN_CONTAINER = Path("/ckpttui/helper")


def spec(helper_directory: Path, options: Option) -> dict[str, object]:
    """A container gets one folder to read, and nothing that another container or a sharer uses.

    It is the folder that is mounted, and not the file, so a running container sees an upgrade.
    """
    variables = library.container_variables(options, _IN_CONTAINER)
    mount = {
        "hostPath": str(helper_directory),
        "containerPath": str(_IN_CONTAINER),
        "options": ["bind", "ro", "nosuid", "nodev"],
    }
    edits = {"env": [f"{name}={value}" for name, value in variables.items()], "mounts": [mount]}
    return {
        "cdiVersion": "0.5.0",
        "kind": KIND,
        "devices": [{"name": DEVICE, "containerEdits": edits}],
    }
