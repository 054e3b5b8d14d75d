"""The build step: assemble cells, and record each as a candidate."""

from dataclasses import dataclass, field

from builder import progress
from builder.assemble.efa import require_loadable_plugin
from builder.assemble.image import assemble_image
from builder.assemble.system import stage_system, system_image, system_key
from builder.audit import audit_image
from builder.engine.connect import Engine, engine_errors
from builder.errors import InputError
from builder.evidence.candidates import Candidate, drop_candidate, save_candidate, stage_candidate
from builder.lock import lock_cell
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.oci.image import Image
from builder.oci.layout import LocalStore
from builder.oci.reference import Reference
from builder.rules.hardware import Node
from builder.transports import open_store, write_image
from builder.wheels.lockfile import Lock


@dataclass(frozen=True)
class Built:
    image: Image
    # The most useful name for it: the copy's if one was asked for.
    reference: Reference


@dataclass
class Builder:
    matrix: Matrix
    engine: Engine
    locked: bool = False
    stage: bool = False
    refresh_system: bool = False
    _refreshed: set[str] = field(default_factory=set)

    def build(self, cell: Cell, output: Reference | None = None) -> Built:
        # If this build fails, the next step must not take an earlier one for it.
        drop_candidate(self.matrix, cell)
        lock = lock_cell(self.matrix, cell, self.engine, locked=self.locked).lock
        progress.say(f"Building {cell.name}")
        home = self._staging() if self.stage else Reference("oci", str(LocalStore().root))
        copy = home if self.stage else output
        early = open_store(copy) if copy and copy.transport in ("registry", "oci") else None
        with engine_errors():
            image = assemble_image(self.matrix, cell, lock, self._system(cell, lock), self.engine, early)
        if cell.image.efa:
            node = Node(efa=True)
            require_loadable_plugin(cell, audit_image(image, [node], self.matrix.tables).on_node[node])
        if self.stage:
            stage_candidate(image, home)
        save_candidate(
            self.matrix, Candidate(cell=cell.name, digest=image.digest, lock_hash=lock.hash, location=str(home))
        )
        return Built(image, write_image(image, output) if output else home.at(image.digest))

    def build_system(self, cell: Cell) -> Built:
        """Only the cell's system image. Once it is staged, `build` takes it on any machine."""
        lock = lock_cell(self.matrix, cell, self.engine, locked=self.locked).lock
        with engine_errors():
            image = self._system(cell, lock)
        if not self.stage:
            return Built(image, Reference("oci", str(LocalStore().root), digest=image.digest))
        stage_system(self.matrix, cell, lock.base, image, self._staging())
        return Built(image, self._staging().at(image.digest))

    def _system(self, cell: Cell, lock: Lock) -> Image:
        key = system_key(cell, lock.base)
        refresh = self.refresh_system and key not in self._refreshed
        image = system_image(self.matrix, cell, lock.base, self.engine, refresh=refresh)
        self._refreshed.add(key)
        return image

    def _staging(self) -> Reference:
        staging = self.matrix.config.publish.staging
        if staging is None:
            raise InputError(f'--stage needs staging = "REGISTRY/NAME" under [publish] in {self.matrix.path}.')
        return self.matrix.workspace.repository(staging)
