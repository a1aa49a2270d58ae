"""The first process of the pid namespace of a loaded tree. It runs without the rest of ckpttui.

The kernel ends every process of a namespace with its first one. So this stays until the others
have gone, and collects them.
"""

import os
import signal
import sys
from contextlib import suppress


def main(name: str, last_saved_pid: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # CRIU's own processes must not take a pid that the tree needs.
    for path, text in (("self/comm", name), ("sys/kernel/ns_last_pid", last_saved_pid)):
        with open(f"/proc/{path}", "w") as file:
            file.write(text)
    os.write(1, b"\n")
    sys.stdin.buffer.read()  # ckpttui closes this once CRIU has ended
    with suppress(ChildProcessError):
        while True:
            os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
