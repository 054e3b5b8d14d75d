"""Where things are in an ELF file: its header, segments, sections and dynamic entries."""

import struct
from collections import defaultdict
from enum import IntEnum
from typing import NamedTuple

from builder.loader.binary import Binary, MalformedElf, Strings

MAGIC = b"\x7fELF"

_PT_LOAD, _PT_DYNAMIC = 1, 2
_SHT_NOBITS = 8


class DynamicTag(IntEnum):
    NEEDED = 1
    HASH = 4
    STRTAB = 5
    SYMTAB = 6
    STRSZ = 10
    SONAME = 14
    RPATH = 15
    RUNPATH = 29
    GNU_HASH = 0x6FFFFEF5
    VERSYM = 0x6FFFFFF0
    FLAGS_1 = 0x6FFFFFFB
    VERDEF = 0x6FFFFFFC
    VERNEED = 0x6FFFFFFE


class _Formats(NamedTuple):
    # Type, machine, segment and section table offsets, their entry sizes and counts, the names' section.
    header: str
    # Type, offset, address, size in the file.
    segment: str
    # Name, type, offset, size.
    section: str
    dynamic: str
    # Name, binding and type, section.
    symbol: str


_FORMATS = {
    32: _Formats("16xHH8xII6xHHHHH", "III4xI12x", "II8xII16x", "II", "I8xBxH"),
    64: _Formats("16xHH12xQQ6xHHHHH", "I4xQQ8xQ16x", "II16xQQ24x", "QQ", "IBxH16x"),
}


class Extent(NamedTuple):
    offset: int
    size: int


class ElfLayout:
    def __init__(self, binary: Binary) -> None:
        self.binary = binary
        magic, word_size, byte_order = binary.record("4sBB", 0, "header")
        if magic != MAGIC or word_size not in (1, 2) or byte_order not in (1, 2):
            raise MalformedElf("it does not start with an ELF header")
        self.bits: int = 32 * word_size
        self.order = "<" if byte_order == 1 else ">"
        self.formats = _Formats(*(self.order + layout for layout in _FORMATS[self.bits]))
        header = binary.record(self.formats.header, 0, "header")
        self.kind, self.machine, segments_at, sections_at, segment_size, segments, _, sections, names = header
        if segments and segment_size != struct.calcsize(self.formats.segment):
            raise MalformedElf(f"its program headers have {segment_size} bytes each")
        self._segments = binary.table(self.formats.segment, segments_at, segments, "program headers")
        for kind, offset, _, size in self._segments:
            if kind == _PT_LOAD and size:
                binary.require(offset, size, "code and data")
        self.sections = self._read_sections(sections_at, sections, names)
        self.dynamic = self._read_dynamic()

    def value(self, tag: DynamicTag) -> int | None:
        return self.dynamic[tag][-1] if tag in self.dynamic else None

    def offset_of(self, tag: DynamicTag) -> int | None:
        """Where in the file the table lies that a dynamic entry gives the address of."""
        if (address := self.value(tag)) is None:
            return None
        for kind, offset, start, size in self._segments:
            if kind == _PT_LOAD and start <= address < start + size:
                return int(offset + address - start)
        raise MalformedElf(f"its DT_{tag.name} points outside the file")

    def _segment(self, wanted: int) -> Extent | None:
        found = (Extent(offset, size) for kind, offset, _, size in self._segments if kind == wanted and size)
        return next(found, None)

    def _read_sections(self, at: int, count: int, names_index: int) -> dict[str, Extent]:
        if not at or not 0 < names_index < count:
            return {}
        headers = self.binary.table(self.formats.section, at, count, "section headers")
        _, _, names_at, names_size = headers[names_index]
        names = Strings(self.binary.read(names_at, names_size, "section names"))
        return {names.at(name): Extent(offset, size) for name, kind, offset, size in headers if kind != _SHT_NOBITS}

    def _read_dynamic(self) -> dict[int, list[int]]:
        entries = defaultdict(list)
        if extent := self._segment(_PT_DYNAMIC):
            count = extent.size // struct.calcsize(self.formats.dynamic)
            for tag, value in self.binary.table(self.formats.dynamic, extent.offset, count, "dynamic section"):
                if not tag:
                    break
                entries[tag].append(value)
        return dict(entries)
