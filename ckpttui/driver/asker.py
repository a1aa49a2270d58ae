"""Asks libcuda for the state of each target that it reads from its input.

It is a separate process, so that it can finish a call that its parent has stopped waiting for.
"""

import os
import sys
from contextlib import suppress

import msgspec

from ckpttui.driver.libcuda import ask_libcuda
from ckpttui.host.system import OWN_PROCESS_NAME, name_this_thread
from ckpttui.model import Target

if __name__ == "__main__":
    name_this_thread(OWN_PROCESS_NAME)
    with suppress(BrokenPipeError):
        for line in sys.stdin.buffer:
            os.write(1, msgspec.json.encode(ask_libcuda(msgspec.json.decode(line, type=Target))))
