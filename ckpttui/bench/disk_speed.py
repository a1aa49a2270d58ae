"""Measures a disk's speed, with direct I/O in the sizes and depth that the helper uses."""

import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ckpttui.helper.image_file import new_file
from ckpttui.support.text import MIB

_CHUNK, _THREADS, _PASSES = 2 * MIB, 8, 2


def measure_disk(directory: str, size: int) -> dict[str, float]:
    """Returns the bytes a second for "write" and "read", from the better of two passes."""
    chunks = max(1, size // _CHUNK)
    noise = os.urandom(_CHUNK)
    with new_file(directory, os.getpid(), 0, chunks * _CHUNK) as file:

        def timed(move: Callable[[int, list[mmap.mmap], int], int]) -> float:
            def lane(first: int) -> None:
                with mmap.mmap(-1, _CHUNK, flags=mmap.MAP_PRIVATE) as buffer:
                    buffer.write(noise)
                    for index in range(first, chunks, _THREADS):
                        move(file.fileno(), [buffer], index * _CHUNK)

            began = time.monotonic()
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(lane, range(_THREADS)))
            os.fdatasync(file.fileno())
            return chunks * _CHUNK / (time.monotonic() - began)

        return {
            way: max(timed(move) for _ in range(_PASSES))
            for way, move in (("write", os.pwritev), ("read", os.preadv))
        }
