"""Read what torch and NCCL wheels really are, without running them."""

import re
import tempfile
from pathlib import Path

from builder.cache import Memo
from builder.downloads import CachedFile
from builder.loader.elf import ElfFacts, read_elf
from builder.loader.gpu_code import common_kernels
from builder.wheels.lockfile import Binaries
from builder.wheels.zips import Member, ZipArchive

# This is raised whenever the same wheel would be read differently.
_READING = 2


def cuda_of(wheel: Path, package: str) -> str | None:
    """The CUDA that a wheel of torch, torchvision or torchaudio was built for; None for a CPU build."""
    member = ZipArchive(wheel).members.get(f"{package}/version.py")
    text = member.read().decode(errors="replace") if member else ""
    found = re.search(r"^cuda\b[^=\n]*= *['\"](\d+)\.(\d+)", text, re.MULTILINE) or re.search(r"\+cu(\d+)(\d)", text)
    return f"{found[1]}.{found[2]}" if found else None


def cuda_of_cached(wheel: CachedFile, package: str) -> str | None:
    memo = Memo("cuda-of", wheel.sha256, package)
    if (cuda := memo.get()) is None:
        memo.set(cuda := cuda_of(wheel.path, package) or "")
    return cuda or None


def read_binaries(torch: CachedFile, nccl: CachedFile | None) -> Binaries:
    about_torch = _remembered(torch, "torch")
    about_nccl = _remembered(nccl, "nccl") if nccl else {}
    return Binaries(
        kernels=tuple(about_torch["kernels"]) or None,
        nccl=next(iter(about_nccl.get("version", ())), None),
        missing_nccl_symbols=tuple(sorted(set(about_torch["imports"]) - set(about_nccl["exports"]))) if nccl else (),
    )


def _remembered(wheel: CachedFile, kind: str) -> dict[str, list[str]]:
    memo = Memo("binaries", _READING, kind, wheel.sha256)
    facts: dict[str, list[str]] | None = memo.get()
    if facts is None:
        facts = (_about_torch if kind == "torch" else _about_nccl)(ZipArchive(wheel.path))
        memo.set(facts)
    return facts


def _about_torch(wheel: ZipArchive) -> dict[str, list[str]]:
    library = wheel.members.get("torch/lib/libtorch_cuda.so")
    if library is None:
        return {"kernels": [], "imports": []}
    elf = _elf(library)
    return {
        "kernels": list(common_kernels(elf.kernels)),
        "imports": [symbol for symbol in elf.undefined if symbol.startswith("nccl")],
    }


def _about_nccl(wheel: ZipArchive) -> dict[str, list[str]]:
    library = next((member for name, member in wheel.members.items() if name.endswith("/libnccl.so.2")), None)
    if library is None:
        raise wheel.damaged("it has no libnccl.so.2")
    version: list[str] = []
    tail = b""
    for chunk in library.chunks():
        if found := re.search(rb"NCCL version (\d+\.\d+\.\d+)[^\d]", tail + chunk):
            version = [found[1].decode()]
            break
        tail = chunk[-64:]
    return {"version": version, "exports": [name for name in _elf(library).defined if name.startswith("nccl")]}


def _elf(member: Member) -> ElfFacts:
    with tempfile.TemporaryFile(dir=member.archive.path.parent) as file:
        file.writelines(member.chunks())
        file.seek(0)
        return read_elf(file)
