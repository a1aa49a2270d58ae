"""Compiles the helper and the stand-in for libcuda: as hatchling's build hook, or run by hand.

Without a compiler the install goes on without them, unless CKPTTUI_REQUIRE_NATIVE is set.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent.parent
COMMON = ["-O2", "-std=gnu11", "-shared", "-fPIC", "-Wall", "-Wextra"]
LIBRARIES = {
    # The helper must load into a process with any glibc, so it asks for no symbol versions: it is
    # linked without libc, and names the two libraries that were separate before glibc 2.34.
    "ckpttui/helper/libckpttui-helper.so": [
        *sorted(str(path) for path in ROOT.glob("ckpttui/helper/native/**/*.c")),
        *("-fvisibility=hidden", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-nostdlib"),
        "-fno-builtin",
        "-Wl,-z,now,-z,nodelete,-z,noexecstack,-Bsymbolic-functions,--no-as-needed",
        *("-l:libpthread.so.0", "-l:libdl.so.2", "-lgcc"),
    ],
    # Like the real libcuda, it reaches libc through writable JUMP_SLOT entries.
    "ckpttui/demo/libcuda.so.standin": [
        str(ROOT / "ckpttui/demo/libcuda_standin.c"),
        *("-fno-builtin", "-U_FORTIFY_SOURCE", "-fplt", "-pthread"),
        "-Wl,-z,lazy,--hash-style=gnu",
    ],
}


def compile_library(name: str, output: Path, compiler: str | None = None) -> None:
    command = shlex.split(compiler or os.environ.get("CC") or "cc")
    # A newer compiler's warning must not cost a user the library, so only CI fails on one.
    strict = ["-Werror"] if os.environ.get("CKPTTUI_REQUIRE_NATIVE") else []
    subprocess.run([*command, *COMMON, *strict, "-o", output, *LIBRARIES[name]], check=True)


class NativeBuildHook(BuildHookInterface):
    def initialize(self, version, build_data):
        for name in LIBRARIES:
            try:
                compile_library(name, ROOT / name)
            except (OSError, subprocess.CalledProcessError) as error:
                if os.environ.get("CKPTTUI_REQUIRE_NATIVE"):
                    raise
                print(f"ckpttui: going on without {name}: {error}", file=sys.stderr)
                continue
            platform = sysconfig.get_platform().replace("-", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["artifacts"].append(f"/{name}")


if __name__ == "__main__":
    for library in LIBRARIES:
        compile_library(library, ROOT / library)
