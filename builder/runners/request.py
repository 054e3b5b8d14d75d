"""What a runner is asked to do, and what it reports."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from builder import labels
from builder.jobs.mounts import Mount
from builder.matrix.config import SelftestSection
from builder.matrix.model import Matrix
from builder.matrix.own_work import named_packages
from builder.matrix.pools import Pool
from builder.oci.image import Image
from builder.rules.spellings import Network

# The suite's own deadline comes first, so that it can say which rank hung.
GRACE_SECONDS = 60
# Why a runtime refuses to start a container, when the image is the cause.
IMAGES_FAULT = re.compile(r"unsatisfied condition|executable file not found|unable to find (user|group)|no users found")
CANNOT_START = 127


@dataclass(frozen=True)
class Request:
    settings: SelftestSection
    cpu: bool = False
    pool: Pool | None = None
    nodes: int = 1
    # For an engine only: "all", a count or "device=0,1" as `docker run --gpus` takes them, or CDI device names.
    gpus: str = "all"
    cdi_devices: tuple[str, ...] = ()
    # The driver or branch that is wanted. A scheduler is steered towards it; evidence says what was met.
    driver: str | None = None
    # A job that is carried away follows the runs that were known when it left. Any other follows all that are now.
    follows: tuple[str, ...] | None = None
    # These are imported too. They are no part of the checks that the gate demands, so adding one outdates no evidence.
    packages: tuple[str, ...] = ()
    # Relative mounts are in this folder.
    folder: Path = Path()

    def for_image(self, matrix: Matrix, image: Image) -> "Request":
        """The same request with the checks and the packages of the image's cell, if the matrix has that."""
        cell = matrix.cell_named(image.config.labels.get(labels.CELL))
        request = replace(self, folder=matrix.workspace.folder)
        if cell is None:
            return request
        return replace(request, settings=self.settings.extended_by(cell.selftest), packages=named_packages(cell))

    @property
    def mounts(self) -> tuple[Mount, ...]:
        """A later one replaces an earlier one at the same path, so a block can choose another model."""
        mounts = (Mount.parse(text, self.folder) for text in self.settings.mounts)
        return tuple({mount.path: mount for mount in mounts}.values())

    @property
    def required_network(self) -> Network | None:
        return self.pool.network if self.pool and not self.cpu and self.nodes > 1 else None

    @property
    def requires_efa(self) -> bool:
        return self.required_network == "efa"

    @property
    def on_some_gpus(self) -> bool:
        choices = [device.rpartition("=")[2] for device in self.cdi_devices] or [self.gpus]
        return not self.cpu and "all" not in choices

    @property
    def chosen_gpus(self) -> int | None:
        """How many GPUs a selection has, or None where it takes all of a machine's."""
        if not self.on_some_gpus:
            return None
        return len(self.cdi_devices) or (int(self.gpus) if self.gpus.isdecimal() else self.gpus.count(",") + 1)

    def selftest_arguments(self, on_cluster: bool = False) -> list[str]:
        floor = self.pool.settings.min_bandwidth if self.pool and not self.cpu else None
        adapters = self.pool.adapters if self.pool and self.required_network else None
        return [
            f"--deadline={self.settings.deadline}",
            *(["--cpu"] if self.cpu else []),
            *([f"--network={self.required_network}"] if self.required_network else []),
            *([f"--adapters={adapters}"] if adapters else []),
            *([f"--min-busbw={floor}"] if floor else []),
            *(["--keep-network"] if on_cluster else []),
            *(f"--package={name}" for name in self.packages),
            *(f"--skip-import={name}" for name in self.settings.skip_imports),
            *(f"--import={module}" for module in self.settings.imports),
            *(f"--command={command}" for command in self.settings.commands),
        ]


@dataclass(frozen=True)
class Observation:
    """A run that says something about the image. Trouble with the engine or the cluster is an error instead."""

    stdout: str
    stderr: str
    identified_by: str
    gpu_access: str | None
    exit_code: int
    timed_out: bool = False
    # How many nodes the scheduler used.
    nodes: int = 1
    # None for a run that has only just ended.
    finished: datetime | None = None
