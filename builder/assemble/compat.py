"""The cuda-compat of a -compat cell."""

from builder.assemble.base import base_image
from builder.cuda_compat.add import CompatFiles, compat_from_image, compat_from_package
from builder.downloads import fetch_pinned
from builder.errors import InputError
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.wheels.lockfile import LockedBase


def compat_files(matrix: Matrix, cell: Cell, pin: LockedBase) -> CompatFiles:
    if package := cell.compat_package:
        return compat_from_package(fetch_pinned(package.url, package.sha256, matrix.workspace.folder), matrix.tables)
    if pin.digest and (files := compat_from_image(base_image(matrix, cell, pin), matrix.tables)):
        return files
    raise InputError(
        f"{cell.image.base} has no cuda-compat. Name a package in {matrix.path}:\n"
        f'  [compat."{cell.cuda}"]\n  url = "..."     # a .deb from NVIDIA, or conda-forge\'s cuda-compat-impl\n'
        '  sha256 = "..."'
    )
