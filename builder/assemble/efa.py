"""EFA: libfabric and the aws-ofi-nccl plugin, which AWS's installer adds to the system layer."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from builder.downloads import drop_if_damaged, fetch_file, fetch_pinned
from builder.errors import CheckFailed, EnvironmentFault
from builder.files import read_chunks
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.network import HttpError, redact
from builder.oci.layer import END_OF_ARCHIVE, tar_header, tar_padding
from builder.resources import system_recipe
from builder.rules.findings import Finding
from builder.rules.versions import numbers
from builder.wheels.lockfile import Lock, LockedBase

DOWNLOADS = "https://efa-installer.amazonaws.com"
# Where the recipe finds the installer.
ARCHIVE = "/aws-efa-installer.tar.gz"
PROGRAM_FOLDERS = ("/opt/amazon/efa/bin", "/opt/amazon/openmpi/bin")
# ldconfig would not do: it leaves out a link such as libnccl-net.so, whose name is not the library's own.
LIBRARY_FOLDERS = ("/opt/amazon/efa/lib", "/opt/amazon/ofi-nccl/lib", "/opt/amazon/openmpi/lib")


def with_installer_pinned(matrix: Matrix, cell: Cell, base: LockedBase, earlier: Lock | None) -> LockedBase:
    """Unless matrix.toml gives the hash, the first download decides it."""
    if cell.image.efa is None:
        sha256 = None
    elif cell.image.efa_installer:
        sha256 = cell.image.efa_installer.sha256
    elif earlier and earlier.inputs.efa == cell.image.efa and not earlier.inputs.efa_installer:
        sha256 = earlier.base.efa_installer
    else:
        sha256 = _installer(matrix, cell, None).parent.name
    return base.model_copy(update={"efa_installer": sha256})


def efa_commands(cell: Cell, pin: LockedBase) -> list[str]:
    if cell.image.efa is None:
        return []
    settings = f"EFA_ARCHIVE={ARCHIVE} EFA_SHA256={pin.efa_installer} EFA_FLAGS='{_flags(cell.image.efa)}'"
    return [settings, *(line for line in system_recipe("efa.sh").splitlines() if line and not line.startswith("#"))]


def installer_as_tar(matrix: Matrix, cell: Cell, pin: LockedBase) -> Iterator[bytes]:
    """To unpack in the container that runs the recipe."""
    path = _installer(matrix, cell, pin.efa_installer)
    if drop_if_damaged(path):
        path = _installer(matrix, cell, pin.efa_installer)
    size = path.stat().st_size
    return chain([tar_header(ARCHIVE, size=size)], read_chunks(path), [tar_padding(size), END_OF_ARCHIVE])


def dockerfile_stage(cell: Cell) -> str:
    """A stage that holds the installer. ADD would unpack a local archive, so that one is copied."""
    location = cell.image.efa_installer.url if cell.image.efa_installer else _url(cell)
    return f"FROM scratch AS efa\n{'ADD' if '://' in location else 'COPY'} {json.dumps([redact(location), ARCHIVE])}"


def require_loadable_plugin(cell: Cell, findings: Iterable[Finding]) -> None:
    """`findings` are the audit's for a node with EFA. Only the whole image has the NCCL and CUDA to judge by."""
    for finding in findings:
        if finding.rule == "efa-fallback" and finding.severity == "error":
            raise CheckFailed(f"EFA {cell.image.efa} does not work in this image. {finding.message}")


def _flags(version: str) -> str:
    """From 1.48 the installer takes nvidia/cuda for an NGC image and skips parts. It refuses unknown flags."""
    release = numbers(version)[:2]
    if release == (1, 48):
        return "--disable-ngc --disable-build-ngc"
    return "--disable-ngc" if release > (1, 48) else ""


def _url(cell: Cell) -> str:
    return f"{DOWNLOADS}/aws-efa-installer-{cell.image.efa}.tar.gz"


def _installer(matrix: Matrix, cell: Cell, sha256: str | None) -> Path:
    if own := cell.image.efa_installer:
        return fetch_pinned(own.url, own.sha256, matrix.workspace.folder)
    try:
        return fetch_file(_url(cell), _url(cell).rpartition("/")[2], sha256)
    except HttpError as error:
        raise EnvironmentFault(
            f"Cannot download EFA installer {cell.image.efa}: {error}\n"
            'To use a copy, set efa_installer = { url = "...", sha256 = "..." } beside efa.'
        ) from None
