"""Which packages, files and settings differ between an image and the one that it would replace."""

import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from builder import progress
from builder.errors import InputError
from builder.evidence.subjects import Subject
from builder.judge.makeup import Makeup, changed_paths
from builder.matrix.model import Matrix
from builder.oci.entries import TarEntry
from builder.oci.filesystem import OPAQUE, WHITEOUT
from builder.oci.image import Image
from builder.oci.manifest import DamagedBlob
from builder.oci.reference import Reference
from builder.publish.listing import listed_layers
from builder.publish.makeups import (
    DetailedLayer,
    FileDetail,
    detailed_layers,
    makeup_of,
    only_in,
    settings_of,
    without_details,
)
from builder.publish.package_diff import attached_purls, billed_changes, package_changes
from builder.publish.tags import published_cell
from builder.rules.versions import Change, changes_between


@dataclass(frozen=True)
class FileChange:
    path: str
    # A file is "written" if the other image may have the same one, in a layer that both share and nobody read.
    change: Literal["added", "removed", "changed", "written"]


@dataclass(frozen=True)
class Difference:
    # There is nothing to compare against when the cell is not published yet.
    against: str | None
    # These are the packages.
    changes: list[Change]
    settings: list[Change] = field(default_factory=list)
    # This is None if the layers are gone, and only what is attached could be compared.
    files: list[FileChange] | None = field(default_factory=list)


def diff_images(new: Subject, old: Subject) -> Difference:
    images = old.image, new.image
    settings = changes_between(*(settings_of(image.config) for image in images))
    bills = list(map(attached_purls, images))
    packages = billed_changes(*bills)
    try:
        layers, is_listed = _layers(*images)
    except DamagedBlob as error:
        if packages is None:
            raise
        progress.warn(f"The files are not compared: {error}")
        return Difference(old.name, packages, settings, None)
    before, after = (makeup_of(image.config, own) for image, own in zip(images, layers, strict=True))
    if packages is None:
        packages = package_changes(images, (before, after), bills)
    return Difference(old.name, packages, settings, list(_file_changes(before, after, is_listed)))


def diff_with_published(matrix: Matrix, candidate: Subject, repository: Reference) -> Difference:
    cell = next((cell for cell in matrix.all_cells if cell.name == candidate.name), None)
    if cell is None:
        raise InputError("This image is no cell, so say what to compare it with: --against IMAGE")
    published = published_cell(matrix.workspace, matrix.config.publish.tags, cell, repository)
    return diff_images(candidate, published) if published else Difference(None, [])


def _layers(old: Image, new: Image) -> tuple[list[list[DetailedLayer]], bool]:
    """Each image's layers as far as they are known, and whether the names in all the shared ones are."""
    olds, news = old.manifest.layers, new.manifest.layers
    known = {**detailed_layers(old, only_in(olds, news)), **detailed_layers(new, only_in(news, olds))}
    shared = [blob for blob in olds if blob.digest not in known]
    listed = listed_layers(shared, old, new)
    is_listed = all(blob.digest in listed for blob in shared)
    below = [] if is_listed else [list(_implied(known.values()))]
    known |= {blob.digest: without_details(blob.digest, listed.get(blob.digest, [])) for blob in shared}
    return [[*below, *(known[blob.digest] for blob in blobs)] for blobs in (olds, news)], is_listed


def _implied(layers: Iterable[DetailedLayer]) -> Iterator[tuple[TarEntry, FileDetail]]:
    """A whiteout or a hard link shows that the layers below have something by that name."""
    entries = [entry for layer in layers for entry, _ in layer]
    paths = {entry.target for entry in entries if entry.kind == "hardlink"}
    for folder, name in (posixpath.split(entry.path) for entry in entries):
        if name.startswith(WHITEOUT) and name != OPAQUE:
            paths.add(posixpath.join(folder, name.removeprefix(WHITEOUT)))
    folders = {path[:end] for path in paths for end, character in enumerate(path) if character == "/"}
    yield from ((TarEntry(path, "file"), FileDetail("")) for path in sorted(paths - folders))


def _file_changes(old: Makeup, new: Makeup, is_listed: bool) -> Iterator[FileChange]:
    for path in changed_paths(old, new):
        before, after = old.files.get(path), new.files.get(path)
        if before and after:
            is_known = before.kind != "file" or (before.is_hashed and after.is_hashed)
            yield FileChange(path, "changed" if is_known or before.size != after.size else "written")
        elif before and before.kind != "folder":
            yield FileChange(path, "removed")
        elif after and after.kind != "folder":
            yield FileChange(path, "added" if is_listed else "written")
