"""The Kubernetes pod that a process runs in, and that pod's annotations."""

import os
import re
from contextlib import suppress
from pathlib import Path

from ckpttui.host import procfs
from ckpttui.support import files
from ckpttui.support.text import KIB

# The kubelet makes a folder NAMESPACE_NAME_UID here before it starts a pod's containers.
KUBELET_LOGS = Path("/var/log/pods")
# The chart's admission policy has the kubelet keep this file up to date in each shared pod.
_ANNOTATIONS = "ckpttui/pod/annotations"
_MOST_BYTES = 1024 * KIB  # Kubernetes allows 256 KiB, before quoting
_UID = re.compile(r"[/-]pod([0-9a-f][0-9a-f_-]{31,35})(?:\.slice)?[/:]")
_OURS = re.compile(r'^ckpttui\.io/([a-z-]{1,20})="([\w.+-]{0,20})"$', re.MULTILINE | re.ASCII)


def pod_of(groups: str) -> str | None:
    """NAMESPACE/NAME, from /proc/PID/cgroup. Nothing that a pod can write goes into it."""
    if uid := _UID.search(groups):
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for folder in os.listdir(KUBELET_LOGS):
                if folder.endswith(f"_{uid[1].replace('_', '-')}"):
                    return "/".join(folder.split("_")[:2])
    return None


def annotations_of(pid: int) -> tuple[tuple[str, str], ...] | None:
    """Those under ckpttui.io, without that prefix. `None` if they cannot be read."""
    try:
        text = files.read_text(Path(f"{procfs.ROOT}/{pid}/root/{_ANNOTATIONS}"), _MOST_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return () if os.path.exists(f"{procfs.ROOT}/{pid}/root/") else None
    except (OSError, ValueError):
        return None
    return tuple(dict(_OURS.findall(text)).items())[:8]
