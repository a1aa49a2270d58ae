"""Python code that a target runs on itself, to be confined as it would be in a container."""

import ctypes
import json
import os
import struct
import sys
import traceback

import msgspec

ALLOW, KILL, ENOSYS = 0x7FFF0000, 0x80000000, 0x50026
# As in Docker's default profile, clone3 is unknown and mount is forbidden.
HARMLESS_RULES = {435: ENOSYS, 165: KILL}


def seccomp_filter(rules, otherwise=ALLOW):
    code = [(0x20, 0, 0, 0)]
    for number, verdict in rules.items():
        code += [(0x15, 0, 1, number), (0x06, 0, 0, verdict)]
    return b"".join(struct.pack("<HBBI", *each) for each in [*code, (0x06, 0, 0, otherwise)])


def filtering(rules):
    program = seccomp_filter(rules)
    return f"""
import ctypes, struct
code = ctypes.create_string_buffer({program!r})
described = struct.pack("HP", {len(program) // 8}, ctypes.addressof(code))
# Only after PR_SET_NO_NEW_PRIVS may an ordinary user install a filter.
assert ctypes.CDLL(None).prctl(38, 1, 0, 0, 0) == 0
assert ctypes.CDLL(None).prctl(22, 2, described, 0, 0) == 0
"""


def becoming(uid):
    """The interpreter may lie where only root can read, so import everything first."""
    return f"""
import ctypes, os
os.setgid({uid}); os.setuid({uid}); ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)
"""


OWNER, STRANGER = 54321, 54322  # neither has a name
DROP_PRIVILEGES = f"""
import os, pathlib
from ckpttui.demo import context, gpu, standin
loaded = context.Libcuda(gpu.Simulation(pathlib.Path(os.environ["CKPTTUI_SIMULATION"])))
context.Libcuda = lambda _: loaded
{becoming(OWNER)}
standin.main()
"""


def as_user(uid, function, before=lambda: None):
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            before()
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
            ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # dumpable again, so that it owns its /proc
            os.write(writer, msgspec.json.encode(function()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as answer:
        result = json.load(answer)
    os.waitpid(pid, 0)
    return result


def start_as_owner(rig):
    return rig.start(title="theirs", wrapper=[sys.executable, "-c", DROP_PRIVILEGES])
