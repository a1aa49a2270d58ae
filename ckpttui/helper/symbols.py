"""Looks a symbol up in another process's memory.

The file on disk will not do: it may lie in another mount namespace, or have been upgraded.
"""

import os
import re
import struct

from ckpttui.host.procfs import Mapping

_PT_DYNAMIC = 2
_DT_STRTAB, _DT_SYMTAB, _DT_GNU_HASH = 5, 6, 0x6FFFFEF5
_STT_OBJECT, _STT_FUNC = 1, 2
_SYMBOL = struct.Struct("<IBBHQQ")
_MAX_CHAIN = 4096
_MAX_DYNAMIC_BYTES = 4096
_MAX_VARIABLE_BYTES = 64 << 10
_MAX_TEXT_BYTES = 16 << 20


class LoadedLibrary:
    """Raises `OSError`, `struct.error` or `LookupError` on memory that is no sound ELF."""

    def __init__(self, memory_fd: int, mappings: list[Mapping]) -> None:
        self._memory = memory_fd
        self._mappings = mappings
        self._base = mappings[0].start

    def function(self, name: str) -> int | None:
        """Returns the function's address."""
        found = self._symbol(name, _STT_FUNC)
        return found[0] if found else None

    def variable(self, name: str) -> bytes | None:
        """Returns the bytes that the variable holds now."""
        if not (found := self._symbol(name, _STT_OBJECT)):
            return None
        return os.pread(self._memory, min(found[1], _MAX_VARIABLE_BYTES), found[0])

    def _symbol(self, name: str, kind: int) -> tuple[int, int] | None:
        tables = self._dynamic_tables()
        wanted = name.encode() + b"\0"
        digest = 5381
        for byte in wanted[:-1]:
            digest = (digest * 33 + byte) & 0xFFFFFFFF
        bucket_count, first_hashed, bloom_words = self._unpack("<III", tables[_DT_GNU_HASH])
        buckets = tables[_DT_GNU_HASH] + 16 + 8 * bloom_words
        (first,) = self._unpack("<I", buckets + 4 * (digest % max(bucket_count, 1)))
        if first < first_hashed:
            return None
        for index in range(first, first + _MAX_CHAIN):
            entry = tables[_DT_SYMTAB] + _SYMBOL.size * index
            name_at, info, _, section, value, size = self._unpack(_SYMBOL.format, entry)
            found = os.pread(self._memory, len(wanted), tables[_DT_STRTAB] + name_at)
            if found == wanted and section and info & 0xF == kind:
                return self._base + value, size
            (link,) = self._unpack("<I", buckets + 4 * (bucket_count + index - first_hashed))
            if link & 1:
                break
        return None

    def code(self, instructions: bytes) -> int | None:
        for mapping in self._mappings:
            if "x" in mapping.permissions:
                text = os.pread(self._memory, min(mapping.size, _MAX_TEXT_BYTES), mapping.start)
                if (at := text.find(instructions)) >= 0:
                    return mapping.start + at
        return None

    def _dynamic_tables(self) -> dict[int, int]:
        headers_at, header_size, header_count = self._unpack("<Q14xHH", self._base + 32)
        for index in range(header_count):
            header = self._base + headers_at + index * header_size
            kind, address, size = self._unpack("<I12xQ16xQ", header)
            if kind == _PT_DYNAMIC:
                raw = os.pread(self._memory, min(size, _MAX_DYNAMIC_BYTES), self._base + address)
                # The loader makes the entries absolute, unless the section is read-only.
                return {
                    tag: value if value >= self._base else self._base + value
                    for tag, value in struct.iter_unpack("<qQ", raw)
                }
        raise LookupError("no dynamic section")

    def _unpack(self, layout: str, address: int) -> tuple[int, ...]:
        return struct.unpack(layout, os.pread(self._memory, struct.calcsize(layout), address))


def find_library(name: str, memory_fd: int, mappings: list[Mapping]) -> LoadedLibrary | None:
    """`name` is a regular expression for the part of the file's name before any version."""
    pattern = re.compile(rf"/{name}(\.so(\.\d+)+|-2\.\d+\.so)( \(deleted\))?$")
    own = [each for each in mappings if pattern.search(each.path)]
    # Another link namespace, or a debugger's mmap of the file, would be a second copy.
    if sum(each.offset == 0 for each in own) != 1:
        return None
    return LoadedLibrary(memory_fd, own)
