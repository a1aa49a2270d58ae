"""Checksums of a save's files, computed on several threads. They detect damage, not forgery."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128

from ckpttui.support.text import MIB

_CHUNK = 32 * MIB  # This size is part of the stored format.
_BUFFER = MIB // 4  # This much stays in the CPU's cache between reading and hashing.
_THREADS = 8


def compute(
    directory: Path, names: Iterable[str], on_read: Callable[[int], None] = lambda count: None
) -> dict[str, str]:
    """Returns each file's checksum: the XXH3-128 of the XXH3-128s of its chunks, last chunk first.

    Reading also fills the page cache, faster than CRIU's one reader could. It goes backwards so
    that a cache that is too small ends up holding the part that CRIU reads first.
    """
    totals = {name: xxh3_128() for name in names}
    chunks = [
        (directory / name, offset)
        for name in reversed(totals)
        for offset in reversed(range(0, (directory / name).stat().st_size, _CHUNK))
    ]
    with ThreadPoolExecutor(_THREADS) as pool:
        for (path, _), (digest, count) in zip(chunks, pool.map(_hash_chunk, chunks), strict=True):
            totals[path.name].update(digest)
            on_read(count)
    return {name: total.hexdigest() for name, total in totals.items()}


def _hash_chunk(chunk: tuple[Path, int]) -> tuple[bytes, int]:
    """Returns the chunk's digest and its size."""
    (path, offset), done = chunk, 0
    digest, buffer = xxh3_128(), memoryview(bytearray(_BUFFER))
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), offset, _CHUNK, os.POSIX_FADV_SEQUENTIAL)
        file.seek(offset)
        while count := file.readinto(buffer[: _CHUNK - done]):
            digest.update(buffer[:count])
            done += count
    return digest.digest(), done
