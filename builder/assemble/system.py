"""The system image: the base, cleared of cuda-compat, plus Python, a compiler and the user's apt packages."""

import posixpath
import shlex
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from builder import progress
from builder.assemble.base import base_image, stored_image
from builder.assemble.efa import ARCHIVE, efa_commands, installer_as_tar
from builder.assemble.files import OwnFiles
from builder.cache import Memo, cache_dir
from builder.cuda_compat.strip import strip_compat
from builder.documents import Document
from builder.engine.connect import Engine
from builder.engine.containers import container
from builder.engine.images import load_image, save_image
from builder.errors import EnvironmentFault, InputError
from builder.files import partial_file
from builder.hashing import fingerprint
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.network import is_offline, proxy_variables, redact
from builder.oci.archive import Archive
from builder.oci.image import Image, Layer, copy_image, make_image
from builder.oci.layer import END_OF_ARCHIVE, FILE_TIME, read_tar, tar_member, tar_members, write_layer
from builder.oci.layout import LocalStore
from builder.oci.manifest import Digest
from builder.oci.reference import Reference, parse_reference
from builder.resources import system_recipe
from builder.transports import import_image, open_image, open_store
from builder.wheels.lockfile import LockedBase

_DEADLINE_SECONDS = 3600
# The recipe's exit code for a mistake in matrix.toml.
_WRONG_SETTING = 64
_CLOCK_SLACK_SECONDS = 600


class StagedSystem(Document):
    """Lets the cells of a matrix, built on several machines, share one system image."""

    digest: Digest
    location: str


def system_commands(cell: Cell, pin: LockedBase) -> list[str]:
    """Shell commands, which the Dockerfile shows too."""
    settings = f"PYTHON={cell.python} PACKAGES={shlex.quote(' '.join(sorted(set(cell.image.apt))))}"
    trust = recipe_commands("trust.sh") if cell.image.system_files else []
    return [*trust, *efa_commands(cell, pin), settings, *recipe_commands("debian.sh")]


def recipe_commands(name: str) -> list[str]:
    return [line for line in system_recipe(name).splitlines() if line and not line.startswith("#")]


def system_key(cell: Cell, pin: LockedBase) -> str:
    """Equal for cells that can share a system image."""
    files = [_system_files(cell).fingerprint] if cell.image.system_files else []
    base = pin.digest or cell.image.base
    return fingerprint(base, cell.image.arch, system_commands(cell, pin), cell.image.run, *files)


def system_image(matrix: Matrix, cell: Cell, pin: LockedBase, engine: Engine, *, refresh: bool = False) -> Image:
    """In the local store. It is kept until `refresh`, since apt's packages move and a lock cannot hold them."""
    record = _record_path(matrix, cell, pin)
    if refresh:
        record.unlink(missing_ok=True)
    if record.exists():
        staged = StagedSystem.read(record)
        return stored_image(staged.digest) or import_image(
            open_image(parse_reference(staged.location).at(staged.digest))
        )
    memo = Memo("system", system_key(cell, pin))
    with memo.computing():
        image = None if refresh else stored_image(memo.get())
        if image is None:
            image = _build(matrix, cell, pin, engine, refresh)
            memo.set(image.digest)
    return image


def stage_system(matrix: Matrix, cell: Cell, pin: LockedBase, image: Image, staging: Reference) -> None:
    copy_image(image, open_store(staging), f"system-{image.descriptor.hex[:12]}")
    StagedSystem(digest=image.digest, location=str(staging)).write(_record_path(matrix, cell, pin))


def require_native(engine: Engine, cell: Cell) -> None:
    if engine.arch != cell.image.arch:
        raise EnvironmentFault(
            f"{cell.name} is an {cell.image.arch} cell and the Docker engine is {engine.arch}. "
            "Build it on a machine of its own architecture, or set arch in matrix.toml."
        )


def _system_files(cell: Cell) -> OwnFiles:
    return OwnFiles(cell.folder, "system_files", cell.image.system_files)


def _record_path(matrix: Matrix, cell: Cell, pin: LockedBase) -> Path:
    return matrix.workspace.work_folder / "systems" / f"{system_key(cell, pin)[:16]}.json"


def _build(matrix: Matrix, cell: Cell, pin: LockedBase, engine: Engine, refresh: bool) -> Image:
    if is_offline():
        raise EnvironmentFault(f"This run is offline, and the cache lacks the system layer of {cell.name}.")
    require_native(engine, cell)
    installer = installer_as_tar(matrix, cell, pin) if cell.image.efa else None
    stripped = strip_compat(base_image(matrix, cell, pin, refresh=refresh), matrix.tables)
    for line in stripped.removed:
        progress.say(f"Removed from the base: {line}")
    base = stripped.image
    if cell.image.system_files:
        config = base.config.with_history("build-images: system_files")
        base = make_image(LocalStore(), config, [*base.layers, _system_files(cell).layer_on(base)])
    base_id = load_image(engine, base)
    with progress.task(f"Install Python {cell.python} and system packages"):
        layer = _run_recipe(engine, base_id, cell, pin, installer)
    config = base.config.with_history(f"build-images: Python {cell.python} and system packages")
    return make_image(LocalStore(), config, [*base.layers, layer])


def _run_recipe(engine: Engine, base_id: str, cell: Cell, pin: LockedBase, installer: Iterable[bytes] | None) -> Layer:
    commands = [*system_commands(cell, pin), *([f"rm {ARCHIVE}"] if installer else [])]
    # Each of the user's commands gets a shell of its own, as a Dockerfile's RUN does.
    script = "\n".join([*commands, *(f"sh -c {shlex.quote(line)}" for line in cell.image.run)])
    env = proxy_variables() | {"SOURCE_DATE_EPOCH": str(FILE_TIME)}
    started = time.time()
    with container(engine, base_id, ["/bin/sh", "-c", script], env=env, user="0", online=True) as running:
        if installer:
            running.upload(installer)
        ending = running.run(_DEADLINE_SECONDS)
        if ending.exit_code:
            output = redact("\n".join((ending.stderr or ending.stdout).splitlines()[-15:]))
            error = InputError if ending.exit_code == _WRONG_SETTING else EnvironmentFault
            raise error(f"The system layer on {cell.image.base} failed with exit code {ending.exit_code}:\n{output}")
        committed = engine.api.commit(running.id)["Id"]
    with partial_file(cache_dir() / "saved") as saved:
        try:
            save_image(engine, committed, saved)
        finally:
            engine.api.remove_image(committed, noprune=True)
        image = Archive(saved).image()
        changes = read_tar(image.source, image.layers[-1].blob)
        return write_layer(LocalStore(), _without_times(changes, since=started - _CLOCK_SLACK_SECONDS))


def _without_times(tar: Iterable[bytes], since: float) -> Iterator[bytes]:
    """Packaged files keep their times, which their bytecode may depend on."""
    for member, content in tar_members(tar):
        if posixpath.normpath(member.name) in ("etc/hostname", "etc/hosts", "etc/resolv.conf"):
            continue
        if member.mtime >= since:
            member.mtime = FILE_TIME
        member.pax_headers = {key: value for key, value in member.pax_headers.items() if not key.endswith("time")}
        yield from tar_member(member, content)
    yield END_OF_ARCHIVE
