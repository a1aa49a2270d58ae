"""Starts a container with runc alone, in a sandbox."""

import json
import os

from helpers import eventually
from sandbox import PROGRAMS, oci_mounts

_NOT_ROOT = {"uid": 1234, "gid": 1234}


def start_container(host, name, memory_limit, devices, variables, mounts=()):
    """Returns a wrapper that runs a command in it.

    It has its own pids, its own nodes for the host's `devices`, and the edits of `ckpttui cdi`.
    """
    bundle = f"/root/{name}"
    host.run("mkdir", "-p", f"{bundle}/rootfs")
    host.run("tar", "--extract", f"--file={host.image(name)}", f"--directory={bundle}/rootfs")
    host.run("runc", "spec", f"--bundle={bundle}")
    spec = json.loads(host.path(f"{bundle}/config.json").read_text())
    edits = json.loads(host.ckpttui("cdi").stdout)["devices"][0]["containerEdits"]
    environment = ["PATH=/box", *edits["env"], *(f"{k}={x}" for k, x in variables.items())]
    spec["process"] |= {"terminal": False, "args": ["sleep", "1d"], "env": environment}
    spec["process"] |= {"user": _NOT_ROOT, "rlimits": []}
    helper = ((x["hostPath"], x["containerPath"], x["options"]) for x in edits["mounts"])
    programs = ((each, each, ["rbind", "ro"]) for each in (*PROGRAMS, "/etc/ld.so.cache"))
    spec["mounts"] += oci_mounts([*programs, *helper, *mounts])
    numbers = [
        {"type": "c", "major": os.major(number), "minor": os.minor(number)}
        for number in (each.stat().st_rdev for each in devices)
    ]
    spec["linux"]["devices"] = [
        each | {"path": str(path), "fileMode": 0o666}
        for path, each in zip(devices, numbers, strict=True)
    ]
    resources = spec["linux"]["resources"]
    resources["devices"] += [each | {"allow": True, "access": "rw"} for each in numbers]
    resources["memory"] = {"limit": memory_limit}
    host.write(f"{bundle}/config.json", json.dumps(spec))
    host.start(name, "runc", "run", "--no-new-keyring", f"--bundle={bundle}", name)
    eventually(lambda: host.succeeds("runc", "exec", name, "true"))
    return host.entering("runc", "exec", name)
