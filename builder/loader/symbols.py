"""The dynamic symbols of an ELF file. A symbol with a version is written NAME@VERSION."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from builder.loader.binary import MalformedElf, Strings
from builder.loader.elf_layout import DynamicTag, ElfLayout

MAX_SYMBOLS = 2_000_000

_LOCAL, _WEAK = 0, 2
_BASE_VERSION, _WEAK_VERSION = 1, 2
_VERSION_INDEX = 0x7FFF


@dataclass
class Symbols:
    exports: list[str] = field(default_factory=list)
    # Without the weak ones, which may stay unresolved.
    imports: list[str] = field(default_factory=list)
    versions: list[str] = field(default_factory=list)
    # For each library, the versions that it must define.
    needed_versions: dict[str, list[str]] = field(default_factory=dict)


def read_symbols(elf: ElfLayout, strings: Strings) -> Symbols:
    symbols = Symbols()
    if (table_at := elf.offset_of(DynamicTag.SYMTAB)) is None:
        return symbols
    count = _symbol_count(elf)
    if count > MAX_SYMBOLS:
        raise MalformedElf(f"its {count} symbols are over the limit of {MAX_SYMBOLS}")
    version_names = _read_versions(elf, strings, symbols)
    versions_at = elf.offset_of(DynamicTag.VERSYM)
    indexes = (0,) * count
    if versions_at is not None:
        indexes = elf.binary.record(f"{elf.order}{count}H", versions_at, "symbol versions")
    table = elf.binary.table(elf.formats.symbol, table_at, count, "symbols")
    for (name, info, section), index in zip(table, indexes, strict=True):
        binding = info >> 4
        if name and binding != _LOCAL and (section or binding != _WEAK):
            # Through `strings` each time, so that a long version name counts against its budget.
            version = version_names.get(index & _VERSION_INDEX)
            symbol = strings.at(name) if version is None else f"{strings.at(name)}@{strings.at(version)}"
            (symbols.exports if section else symbols.imports).append(symbol)
    return symbols


def _symbol_count(elf: ElfLayout) -> int:
    """The dynamic section does not say. The section headers do, and without them the hash table."""
    if section := elf.sections.get(".dynsym"):
        return section.size // struct.calcsize(elf.formats.symbol)
    word = elf.order + "I"
    if (offset := elf.offset_of(DynamicTag.HASH)) is not None:
        return int(elf.binary.record(word, offset + 4, "hash table")[0])
    if (offset := elf.offset_of(DynamicTag.GNU_HASH)) is None:
        return 0
    buckets, first_hashed, bloom_words = elf.binary.record(elf.order + "III", offset, "hash table")
    buckets_at = offset + 16 + bloom_words * elf.bits // 8
    last: int = max(elf.binary.record(f"{elf.order}{buckets}I", buckets_at, "hash table"), default=0)
    if last < first_hashed:
        return int(first_hashed)
    chains_at = buckets_at + 4 * (buckets - first_hashed)
    while last <= MAX_SYMBOLS and not elf.binary.record(word, chains_at + 4 * last, "hash table")[0] & 1:
        last += 1
    return last + 1


def _read_versions(elf: ElfLayout, strings: Strings, symbols: Symbols) -> dict[int, int]:
    """Notes the versions in `symbols`, and returns where the name of each version index lies."""
    names: dict[int, int] = {}
    budget = iter(range(_VERSION_INDEX))

    def linked(layout: str, offset: int | None) -> Iterator[tuple[Any, ...]]:
        """The offset and fields of each record in a list whose last field is the step to the next."""
        while offset is not None:
            if next(budget, None) is None:
                raise MalformedElf("it has more symbol versions than ELF can number")
            *fields, step = elf.binary.record(elf.order + layout, offset, "symbol versions")
            yield offset, *fields
            offset = offset + step if step else None

    for offset, flags, index, name_at in linked("2xHH6xII", elf.offset_of(DynamicTag.VERDEF)):
        (name,) = elf.binary.record(elf.order + "I", offset + name_at, "symbol versions")
        symbols.versions.append(strings.at(name))
        if not flags & _BASE_VERSION:
            names[index] = name
    for offset, library, first in linked("4xIII", elf.offset_of(DynamicTag.VERNEED)):
        for _, flags, index, name in linked("4xHHII", offset + first):
            names[index & _VERSION_INDEX] = name
            if not flags & _WEAK_VERSION:
                symbols.needed_versions.setdefault(strings.at(library), []).append(strings.at(name))
    return names
