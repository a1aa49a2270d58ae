"""The fields and constants of the helper's status page, as native/core/status.h declares them."""

import ctypes
from enum import IntEnum, IntFlag
from typing import TypeVar

ABI = 1
MAX_GPUS, NOTICE_BYTES, PATH_BYTES = 16, 256, 256
_TRACE_SLOTS, _CPU_MASK_WORDS, _CALL_NAMES, _CALL_NAME_BYTES = 128, 16, 96, 48
_PROBLEM_BYTES = 128
_Uuid = ctypes.c_uint8 * 16
_Structure = TypeVar("_Structure", bound=ctypes.Structure)


class Option(IntFlag):
    NONE = 0
    HUGE_PAGES = 1 << 0
    PARALLEL_STAGING = 1 << 1
    PARALLEL_COPY = 1 << 2
    LATE_RELEASE = 1 << 3
    KEEP_IMAGE = 1 << 4
    WAIT_FOR_ROOM = 1 << 5
    TRACE = 1 << 6
    PREPARE = 1 << 7  # ckpttui stages the image before the lock
    GUARD = 1 << 8
    SPARSE = 1 << 9
    HUGE_ZERO_PAGE = 1 << 10  # reading an untouched huge page takes no memory on this host
    ALL_SPEEDUPS = HUGE_PAGES | PARALLEL_STAGING | PARALLEL_COPY | LATE_RELEASE | PREPARE | SPARSE


class Command(IntEnum):
    NONE = 0
    PREPARE = 1
    RELEASE = 2
    OFFER_SOCKET = 3
    TAKE_FILE = 4
    DROP_FILE = 5
    SPILL = 6
    VERIFY = 7
    PARK = 8
    UNPARK = 9
    DROP_COPY = 10
    SHRINK_COPY = 11
    TAKE_COPY_FILE = 12
    SAVE_IMAGE = 13
    REPLACE_COPY_FILE = 14
    WRITE_COPY = 15


class ParkResult(IntEnum):
    DONE = 0
    NO_ROOM = 1
    NOT_NOW = 2
    IMPOSSIBLE = 3


class Gate(IntEnum):
    OPEN = 0
    PARKED = 4  # the driver says running


class GuardState(IntEnum):
    UNSUPPORTED = 1  # this libcuda has another shape
    OFF = 2  # it is not asked for, or it has not yet understood a message
    ON = 3
    UNKNOWN_MESSAGES = 4  # messages have come, and it has understood none of them


class RequestKind(IntEnum):
    NONE = 0
    MEMORY = 1
    CONTEXT = 2


def _words(names: str) -> list[tuple[str, type[ctypes.c_uint64]]]:
    return [(name, ctypes.c_uint64) for name in names.split()]


def _of_words(structure: type[_Structure]) -> type[_Structure]:
    """Makes a 64-bit field of each attribute that the class declares."""
    structure._fields_ = _words(" ".join(structure.__annotations__))
    return structure


@_of_words
class TraceSlot(ctypes.Structure):
    key: int
    calls: int
    time: int


@_of_words
class GuardStatus(ctypes.Structure):
    state: int
    gate: int  # 0 while the gate is open
    waiting_since: int
    last_work_at: int


@_of_words
class StoreStatus(ctypes.Structure):
    ram_budget: int
    ram_limit: int
    image_ram_bytes: int
    image_disk_bytes: int
    bytes_to_disk: int
    file_fd: int
    socket_fd: int
    disk_error: int
    stalled_threads: int


class RequestStatus(ctypes.Structure):
    _fields_ = (
        *_words("kind serial"),
        ("uuid", _Uuid),
        *_words("bytes attempts began_at asked_at"),
    )


@_of_words
class RoomStatus(ctypes.Structure):
    is_supported: int
    awaits_sharer: int
    figures_asked: int
    figures_asked_at: int
    timeout: int
    max_memory: int
    allowance: int
    declined: int
    answer: int
    figures_answered: int


@_of_words
class ParkStatus(ctypes.Structure):
    is_supported: int
    is_proven: int
    has_exported: int
    parkable_bytes: int
    parked_bytes: int
    copy_bytes: int
    result: int
    is_coming: int
    host_limit: int


@_of_words
class InterruptStatus(ctypes.Structure):
    signalled_at: int
    given_up_at: int


@_of_words
class CopyStatus(ctypes.Structure):
    has_slices: int
    sliced_bytes: int
    zero_bytes: int
    was_checkpointed: int
    has_exported_handle: int
    host_wanted: int
    copy_fd: int
    disk_bytes: int
    bytes_from_disk: int
    disk_limit: int
    has_answered: int
    keep_bytes: int
    ahead_bytes: int
    may_park: int
    may_slice: int
    memory_ceiling: int
    only_caps: int


@_of_words
class SaveStatus(ctypes.Structure):
    can_move_data: int
    holds_image: int
    was_loaded: int
    is_damaged: int


class GpuTerms(ctypes.Structure):
    _fields_ = (("uuid", _Uuid), *_words("keep_free obtainable"))


class ReserveStatus(ctypes.Structure):
    _fields_ = (
        *_words("is_supported"),
        ("held", _Uuid * MAX_GPUS),
        ("wanted", _Uuid),
        *_words("is_asked"),
    )


class NoticeStatus(ctypes.Structure):
    _fields_ = (("text", ctypes.c_char * NOTICE_BYTES), *_words("serial"))


class Status(ctypes.Structure):
    """Times are nanoseconds on the process's own monotonic clock."""

    _fields_ = (
        *_words(
            "abi options cpu_limit restoring command_bytes command busy_threads spare_bytes "
            "staged_bytes image_address image_bytes waiting_bytes copy_began_at copy_ended_at "
            "bytes_to_host bytes_to_gpu copying_time mapping_time unmapping_time"
        ),
        ("trace", TraceSlot * _TRACE_SLOTS),
        ("guard", GuardStatus),
        ("store", StoreStatus),
        ("near_cpus", ctypes.c_uint64 * _CPU_MASK_WORDS),
        *_words("all_images_bytes sync_failed bell last_work_call"),
        ("call_names", ctypes.c_char * _CALL_NAME_BYTES * _CALL_NAMES),
        ("request", RequestStatus),
        ("room", RoomStatus),
        ("gpus", GpuTerms * MAX_GPUS),
        ("notice", NoticeStatus),
        ("park", ParkStatus),
        ("park_problem", ctypes.c_char * _PROBLEM_BYTES),
        ("park_obstacle", ctypes.c_char * _PROBLEM_BYTES),
        ("interrupt", InterruptStatus),
        ("copy", CopyStatus),
        ("spill_directory", ctypes.c_char * PATH_BYTES),
        ("save", SaveStatus),
        *_words("disk_waiting_time"),
        ("reserve", ReserveStatus),
        *_words("spare_copy_bytes unwritten_copy_bytes"),
    )

    @property
    def last_work_name(self) -> str | None:
        name = (
            self.call_names[self.last_work_call].value if self.last_work_call < _CALL_NAMES else b""
        )
        return name.decode(errors="replace") or None

    @property
    def speeds_up(self) -> bool:
        return bool(self.options & Option.ALL_SPEEDUPS)

    @property
    def traced_calls(self) -> dict[int, tuple[int, int]]:
        """The number of calls and their nanoseconds so far, by key."""
        return {slot.key: (slot.calls, slot.time) for slot in self.trace if slot.key}
