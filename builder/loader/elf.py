"""What an ELF file needs and offers. Only its tables are read, so a gigabyte of code costs nothing."""

import base64
import re
from collections.abc import Iterable
from functools import cached_property
from typing import IO

from zlib_ng import zlib_ng

from builder.documents import Record
from builder.loader.binary import MAX_TABLE_BYTES, Binary, MalformedElf, Strings
from builder.loader.elf_layout import DynamicTag, ElfLayout
from builder.loader.fatbin import KernelGroup, read_fatbins
from builder.loader.symbols import read_symbols

_ET_DYN = 3
_DF_1_NODEFLIB = 0x800
_COMPAT_NOTE = ".note.cuda.fwd_compatibility"
_NCCL_BANNER = re.compile(rb"NCCL version (\d+\.\d+\.\d+)")
_NCCL_PLUGIN_SYMBOL = re.compile(rb"ncclNetPlugin_v\d+(?=\0)")
# Reading every library's constants would slow the scan down, so it is done for those whose names a check follows.
_OPENS_BY_NAME = re.compile(r"lib(torch_cuda|cudnn|nvrtc|fabric|nccl-net[\w-]*)\.so")
_LIBRARY_NAME = re.compile(rb"lib[\w+-]{1,60}\.so(?:\.\d+)*(?=\0)")


class ElfFacts(Record):
    bits: int
    machine: int
    is_shared: bool
    soname: str | None = None
    needed: tuple[str, ...] = ()
    rpath: str | None = None
    runpath: str | None = None
    # False when linked with -z nodefaultlib.
    searches_defaults: bool = True
    versions: tuple[str, ...] = ()
    needed_versions: dict[str, list[str]] = {}
    # An image has a million symbols and an audit looks at a fraction, so they stay compressed until used.
    packed_exports: str = ""
    packed_imports: str = ""
    kernels: tuple[KernelGroup, ...] = ()
    # Why `kernels` is not known. The loader does not mind, so the rest of the facts hold.
    kernels_problem: str | None = None
    # The JSON in which a cuda-compat libcuda lists the drivers that it accepts.
    compat_note: str | None = None
    nccl_version: str | None = None
    # The versions of the network plugin interface that an NCCL looks for.
    nccl_plugin_symbols: tuple[str, ...] = ()
    # These are the names of libraries among its constants, which it may hand to dlopen.
    named_libraries: tuple[str, ...] = ()

    @cached_property
    def exports(self) -> frozenset[str]:
        """The defined symbols, as NAME or NAME@VERSION."""
        return frozenset(_unpack(self.packed_exports))

    @cached_property
    def imports(self) -> frozenset[str]:
        """The symbols that another file must define, as NAME or NAME@VERSION."""
        return frozenset(_unpack(self.packed_imports))

    @cached_property
    def defined(self) -> frozenset[str]:
        return frozenset(map(plain_name, self.exports))

    @cached_property
    def undefined(self) -> frozenset[str]:
        return frozenset(map(plain_name, self.imports))


def plain_name(symbol: str) -> str:
    return symbol.partition("@")[0]


def read_elf(file: IO[bytes]) -> ElfFacts:
    """The facts of a seekable file. Raises MalformedElf."""
    elf = ElfLayout(Binary(file))
    strings_at, strings_size = elf.offset_of(DynamicTag.STRTAB) or 0, elf.value(DynamicTag.STRSZ) or 0
    strings = Strings(elf.binary.read(strings_at, strings_size, "string table"))

    def text(tag: DynamicTag) -> str | None:
        return None if (offset := elf.value(tag)) is None else strings.at(offset)

    symbols, soname = read_symbols(elf, strings), text(DynamicTag.SONAME)
    kernels, kernels_problem = _kernels(elf)
    nccl_version, nccl_plugin_symbols = _nccl(elf) if (soname or "").startswith("libnccl.so") else (None, ())
    return ElfFacts(
        bits=elf.bits,
        machine=elf.machine,
        is_shared=elf.kind == _ET_DYN,
        soname=soname,
        needed=tuple(map(strings.at, elf.dynamic.get(DynamicTag.NEEDED, ()))),
        rpath=text(DynamicTag.RPATH),
        runpath=text(DynamicTag.RUNPATH),
        searches_defaults=not (elf.value(DynamicTag.FLAGS_1) or 0) & _DF_1_NODEFLIB,
        versions=tuple(symbols.versions),
        needed_versions=symbols.needed_versions,
        packed_exports=_pack(symbols.exports),
        packed_imports=_pack(symbols.imports),
        kernels=kernels,
        kernels_problem=kernels_problem,
        compat_note=_compat_note(elf),
        nccl_version=nccl_version,
        nccl_plugin_symbols=nccl_plugin_symbols,
        named_libraries=_named_libraries(elf) if _OPENS_BY_NAME.match(soname or "") else (),
    )


def _kernels(elf: ElfLayout) -> tuple[tuple[KernelGroup, ...], str | None]:
    section = elf.sections.get(".nv_fatbin")
    try:
        return read_fatbins(elf.binary, *section) if section else (), None
    except MalformedElf as error:
        return (), error.problem


def _compat_note(elf: ElfLayout) -> str | None:
    if not (section := elf.sections.get(_COMPAT_NOTE)):
        return None
    owner_size, text_size = elf.binary.record(elf.order + "II4x", section.offset, "cuda-compat note")
    text_at = section.offset + 12 + owner_size + -owner_size % 4
    return elf.binary.read(text_at, text_size, "cuda-compat note").strip(b"\0").decode(errors="replace")


def _nccl(elf: ElfLayout) -> tuple[str | None, tuple[str, ...]]:
    """From the library's own strings, because the name of a wheel may not be that of the file that won."""
    constants = _constants(elf)
    banner = _NCCL_BANNER.search(constants)
    symbols = {symbol.decode() for symbol in _NCCL_PLUGIN_SYMBOL.findall(constants)}
    return banner[1].decode() if banner else None, tuple(sorted(symbols))


def _named_libraries(elf: ElfLayout) -> tuple[str, ...]:
    return tuple(sorted({name.decode() for name in _LIBRARY_NAME.findall(_constants(elf))}))


def _constants(elf: ElfLayout) -> bytes:
    """A build that links CUDA statically has more constants than the limit, and is not malformed for that."""
    section = elf.sections.get(".rodata")
    return elf.binary.read(section.offset, min(section.size, MAX_TABLE_BYTES), "constants") if section else b""


def _pack(symbols: Iterable[str]) -> str:
    text = "\0".join(symbols)
    return base64.b64encode(zlib_ng.compress(text.encode(), 2)).decode() if text else ""


def _unpack(packed: str) -> list[str]:
    return zlib_ng.decompress(base64.b64decode(packed)).decode().split("\0") if packed else []
