"""The members that `Matrix` had before its folders became a `Workspace`."""

from pathlib import Path

from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.oci.reference import Reference

folder = property(lambda matrix: matrix.workspace.folder)
work_folder = property(lambda matrix: matrix.workspace.work_folder)


def cell_folder(self: Matrix, cell: Cell) -> Path:
    return self.workspace.cell_folder(cell)


def reference(self: Matrix, text: str) -> Reference:
    return self.workspace.reference(text)


def repository(self: Matrix, text: str) -> Reference:
    return self.workspace.repository(text)
