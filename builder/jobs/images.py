"""How a job names its image: by digest in a registry, or as a file with a sidecar that says what it was made from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from builder.documents import Document
from builder.errors import InputError
from builder.matrix.pools import Pool
from builder.matrix.schedulers import SchedulerSection
from builder.oci.image import Image
from builder.oci.manifest import Digest, hex_of
from builder.oci.recompress import has_zstd
from builder.oci.reference import DOCKER_HUB, Reference
from builder.rules.spellings import Launcher, Sha256
from builder.workspace import Workspace

Format = Literal["sqsh", "sif", "docker-archive"]

FORMAT_OF: dict[Launcher, Format] = {
    "enroot": "sqsh",
    "apptainer": "sif",
    "docker": "docker-archive",
    "kubernetes": "docker-archive",
}


class Sidecar(Document):
    """Slurm jobs look for `"digest": "..."` and `"sha256": "..."` with grep, so those spellings must stay."""

    # The digest is that of the image that the file was made from, and the hash and size are the file's own.
    digest: Digest
    format: Format
    sha256: Sha256
    size: int
    # This is the compression that was asked for. None means the launcher's own.
    compression: str | None = None


@dataclass(frozen=True)
class Overlaid:
    """An image as another one's file, with a small file of the differences that Apptainer lays over it."""

    parent_digest: str
    parent_file: Path
    overlay: Path

    def __str__(self) -> str:
        return str(self.overlay)


def file_name(digest: str, format: Format) -> str:
    return f"sha256-{hex_of(digest)}.{'tar' if format == 'docker-archive' else format}"


def overlay_name(digest: str, parent: str) -> str:
    return f"sha256-{hex_of(digest)}.over-{hex_of(parent)[:12]}.sqsh"


def is_exported(file: Path) -> bool:
    return file.exists() and sidecar_path(file).exists()


def sidecar_path(file: Path) -> Path:
    return file.with_name(f"{file.name}.json")


def shared_folder(workspace: Workspace, pool: Pool) -> Path:
    return (workspace.folder / Path(pool.settings.slurm.folder).expanduser()).absolute()


def scheduler_of(pool: Pool, launcher: Launcher) -> SchedulerSection:
    return pool.settings.kubernetes if launcher == "kubernetes" else pool.settings.slurm


def pulls_from_registry(pool: Pool, launcher: Launcher) -> bool:
    return pool.settings.slurm.pull if launcher == "enroot" else launcher != "apptainer"


def name_for_nodes(image: Image, home: Reference | None, pool: Pool, launcher: Launcher) -> str | None:
    """The name by which the pool's nodes pull the image, or None if no registry is known to hold it."""
    repository = scheduler_of(pool, launcher).repository
    if repository is None and home and home.transport == "registry":
        repository = home.location
    if repository is None:
        return None
    if has_zstd(image) and (found := pool.against_zstd(launcher)) and found.severity == "error":
        raise InputError(f"{found.message} {found.fix}")
    return _for_enroot(repository, image) if launcher == "enroot" else f"{repository}@{image.digest}"


def _for_enroot(repository: str, image: Image) -> str:
    """In the one spelling that both enroot 3.4.1 and enroot 4 take."""
    host, _, name = repository.partition("/")
    return f"{'registry-1.docker.io' if host == DOCKER_HUB else host}#{name}:{image.digest}"
