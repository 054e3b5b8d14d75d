"""Put a cell's layers and settings together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from builder.assemble.assembler import Assembler
from builder.assemble.project_builds import project_wheel
from builder.assemble.project_layers import ProjectWheel
from builder.assemble.source_builds import Workshop
from builder.assemble.steps import image_steps
from builder.assemble.workbench import Workbench
from builder.matrix.project.manifest import PackageManifest
from builder.oci.image import Image, Layer
from builder.oci.layout import LocalStore
from builder.oci.recompress import as_zstd, zstd_layer
from builder.oci.store import Store
from builder.parallel import TRANSFERS, thread_pool
from builder.wheels.environments import BuildEnvironment
from builder.wheels.lockfile import Lock, LockedSource, LockedWheel


def assemble_image(bench: Workbench, lock: Lock, system: Image, destination: Store | None = None) -> Image:
    """The cell's image, in the local store. New layers start for `destination` as soon as they exist."""
    is_zstd = bench.recipe.compression == "zstd"
    with _sending(destination, is_zstd) as send:
        image = Assembler(bench, system, _Maker(Workshop(bench), lock), send).carry_out(image_steps(bench.recipe, lock))
        return as_zstd(image) if is_zstd else image


@dataclass(frozen=True)
class _Maker:
    workshop: Workshop
    lock: Lock

    def from_source(self, pin: LockedSource) -> LockedWheel:
        return self.workshop.built_wheel(pin, BuildEnvironment.of(self.lock, pin))

    def from_folder(self, manifest: PackageManifest, environment: BuildEnvironment) -> ProjectWheel:
        return project_wheel(self.workshop, manifest, environment)


@contextmanager
def _sending(destination: Store | None, is_zstd: bool) -> Iterator[Callable[[Layer], None]]:
    def send(layer: Layer) -> None:
        layer = zstd_layer(layer) if is_zstd else layer
        if destination and not destination.has_blob(layer.blob):
            destination.put_blob(layer.blob, LocalStore())

    with thread_pool(TRANSFERS) as pool:
        uploads = []
        yield lambda layer: uploads.append(pool.submit(send, layer))
        for upload in uploads:
            upload.result()
