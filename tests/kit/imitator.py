"""A process that only pretends to have a service thread. Takes its trick as `Child` gives it."""

import json
import mmap
import os
import select
import struct
import sys
import threading
from pathlib import Path

from ckpttui.host.system import name_this_thread

spec = json.loads(sys.stdin.readline())
requests, request_fd = os.pipe()
answer_fd, answers = os.pipe()
with open(Path(spec["victim"]).with_name("libcuda.so.580.1"), "w+b") as library:
    library.truncate(1)
    version = mmap.mmap(library.fileno(), 0)
victim = os.open(spec["victim"], os.O_RDONLY)
trick = spec["trick"]
if trick == "file":
    request_fd = victim
elif trick == "foreign pipe":
    request_fd = 1  # its other end is the test's
elif trick == "named pipe":
    os.mkfifo(spec["victim"] + ".fifo")
    request_fd = os.open(spec["victim"] + ".fifo", os.O_RDWR)
elif trick == "closed fd":
    request_fd = 999


def serve():
    name_this_thread(f"cuda{request_fd << 22 | answer_fd:011x}")
    print(json.dumps({"pid": os.getpid()}), flush=True)
    while select.select([requests], [], []) and os.read(requests, 4):
        if trick == "offers a file":
            os.write(answers, struct.pack("<II", answer_fd, victim))
        elif trick == "nonsense":
            os.write(answers, b"\xff" * 8)
        elif trick == "half an answer":
            os.write(answers, b"\x01\x02\x03")
        elif trick == "unknown state":
            os.write(answers, struct.pack("<II", answer_fd, request_fd))
            for reply in ((0, 0), (0, 77)):
                os.read(requests, 2064)
                os.write(answers, struct.pack("<II", *reply))


threading.Thread(target=serve, daemon=True).start()
for _ in sys.stdin:
    print('"nothing but this"', flush=True)
