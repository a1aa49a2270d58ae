"""Streams over an image in small chunks: to class its pages, or to search it."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ckpttui.image.locate import PAGE, Image
from ckpttui.support.text import MIB

T = TypeVar("T")
Bytes = NDArray[np.uint8]
# This callback gets the fraction done. It cancels the scan by raising an exception.
OnProgress = Callable[[float], object]

DEFAULT_HIT_LIMIT = 1000
_CHUNK = 2 * MIB
_THREADS = 4
_SPARSE_WORDS = PAGE // 4 // 16


class PageClass(IntEnum):
    ZERO = 0
    SPARSE = 1  # At most one 32-bit word in sixteen is not zero.
    UNIFORM = 2  # One non-zero word fills the page.
    DENSE = 3


@dataclass(frozen=True)
class Hits:
    offsets: list[int]  # Hits in a page that is otherwise zero come first.
    alone: int  # This counts those hits.
    truncated: bool


def classify(image: Image, on_progress: OnProgress) -> Bytes:
    """Returns a `PageClass` for each page."""
    classes = np.empty(-(-image.size // PAGE), np.uint8)

    def examine(offset: int, data: Bytes, count: int) -> None:
        words = data[: -(-count // PAGE) * PAGE].view(np.uint32).reshape(-1, PAGE // 4)
        found = classes[offset // PAGE :][: len(words)]
        filled = (words != 0).view(np.uint8).sum(axis=1, dtype=np.uint16)
        found[:] = np.where(filled > _SPARSE_WORDS, PageClass.DENSE, filled > 0)
        suspects = np.flatnonzero((filled == PAGE // 4) & (words[:, 0] == words[:, -1]))
        uniform = (words[suspects] == words[suspects, :1]).all(axis=1)
        found[suspects[uniform]] = PageClass.UNIFORM

    deque(_stream(image, examine, 0, on_progress), maxlen=0)
    return classes


def totals(classes: Bytes) -> dict[PageClass, int]:
    """Counts the pages of each class."""
    return {kind: int(np.count_nonzero(classes == kind.value)) for kind in PageClass}


def dominant(classes: Bytes) -> PageClass:
    """Returns the commonest class other than zero, if any, so that a map shows a lone value."""
    counts = totals(classes)
    del counts[PageClass.ZERO]
    return max(counts, key=lambda kind: counts[kind]) if any(counts.values()) else PageClass.ZERO


def find(image: Image, needle: bytes, limit: int, on_progress: OnProgress) -> Hits:
    # Non-zero bytes are compared first, because they rule out more positions.
    order = sorted(range(len(needle)), key=lambda index: needle[index] == 0)
    nonzero = len(needle) - needle.count(0)

    def examine(offset: int, data: Bytes, count: int) -> tuple[list[int], list[int]]:
        starts = min(count, image.size - offset - len(needle) + 1)
        if starts <= 0:
            return [], []
        mask = data[order[0] :][:starts] == needle[order[0]]
        remaining = order[1:]
        # Use a mask while candidates are many, as their indexes would take eight times the memory.
        while remaining and np.count_nonzero(mask) > starts // 64:
            mask &= data[remaining[0] :][:starts] == needle[remaining[0]]
            remaining.pop(0)
        if not remaining and np.count_nonzero(mask) > starts // 64:
            _thin_out(mask, limit + 1)
        hits = np.flatnonzero(mask)
        for index in remaining:
            if not len(hits := hits[data[hits + index] == needle[index]]):
                break
        return _split_alone(hits, data, offset, len(needle), nonzero, limit + 1)

    alone: list[int] = []
    others: list[int] = []
    for more_alone, more_others in _stream(image, examine, len(needle) - 1, on_progress):
        alone += more_alone
        others += more_others[: limit + 1 - len(others)]
        if len(alone) > limit or (not nonzero and len(others) > limit):
            break
    offsets = alone + others
    return Hits(offsets[:limit], min(len(alone), limit), len(offsets) > limit)


def _thin_out(mask: NDArray[np.bool_], kept: int) -> None:
    """Drops the hits in pages that have several, once `kept` such hits have been found."""
    pages = mask[: len(mask) // PAGE * PAGE].reshape(-1, PAGE)
    counts = pages.view(np.uint8).sum(axis=1, dtype=np.uint16)
    crowded = np.where(counts > 1, counts, 0)
    pages[(counts > 1) & (crowded.cumsum() - crowded >= kept)] = False


def _split_alone(
    hits: NDArray[np.intp], data: Bytes, offset: int, length: int, nonzero: int, most: int
) -> tuple[list[int], list[int]]:
    pages, first, counts = np.unique(hits // PAGE, return_index=True, return_counts=True)
    alone = np.zeros(len(hits), bool)
    for page, index in zip(pages[counts == 1], first[counts == 1], strict=True):
        end = -(-(int(hits[index]) + length) // PAGE) * PAGE
        alone[index] = nonzero > 0 and np.count_nonzero(data[page * PAGE : end]) == nonzero
    return (hits[alone][:most] + offset).tolist(), (hits[~alone][:most] + offset).tolist()


def _stream(
    image: Image, examine: Callable[[int, Bytes, int], T], overlap: int, on_progress: OnProgress
) -> Iterator[T]:
    """Calls `examine` with each chunk's offset, its bytes plus `overlap` more, and its size."""
    buffers = threading.local()
    capacity = _CHUNK + -(-overlap // PAGE) * PAGE

    def work(offset: int) -> T:
        if not hasattr(buffers, "data"):
            buffers.data = np.empty(capacity, np.uint8)
        available = min(capacity, image.size - offset)
        image.read_into(buffers.data.ctypes.data, offset, available)
        buffers.data[available:] = 0
        return examine(offset, buffers.data, min(_CHUNK, available))

    with ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0)))) as pool:
        pending: deque[Future[T]] = deque()
        for offset in range(0, image.size, _CHUNK):
            pending.append(pool.submit(work, offset))
            if len(pending) > 2 * _THREADS:
                yield pending.popleft().result()
                on_progress(offset / image.size)
        yield from (future.result() for future in pending)
    image.check_unchanged()
