"""The project's two layers. What is large or native lies in the lower one, so that a changed line sends little."""

import hashlib
import posixpath
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from builder.assemble.steps import InstallProject
from builder.downloads import CachedFile
from builder.files import read_chunks
from builder.hashing import fingerprint
from builder.matrix.project.manifest import PackageManifest
from builder.matrix.project.model import PATH_FILE, PROJECT_FOLDER, Project
from builder.matrix.project.sources import SourceFile, source_files
from builder.matrix.project.tree import version_of_last_tag, without_shadows
from builder.oci.image import Layer
from builder.oci.layer import END_OF_ARCHIVE, FILE_TIME, tar_header, tar_member, tar_padding, write_layer
from builder.oci.layer_memo import LayerMemo
from builder.oci.layout import LocalStore
from builder.wheels.repin import agreeing_with
from builder.wheels.splice import LayerFile
from builder.wheels.venv import Venv
from builder.wheels.wheel import Wheel

_LARGE_BYTES = 256_000

_File = LayerFile | SourceFile


@dataclass(frozen=True)
class ProjectWheel:
    manifest: PackageManifest
    file: CachedFile
    # Each of these members stands for the present content of a file, which may have changed since the wheel was built.
    copies: Mapping[str, SourceFile]


def project_layers(step: InstallProject, built: Sequence[ProjectWheel], venv: Venv) -> Iterator[tuple[str, Layer]]:
    project, members = step.project, list[str]()
    files: dict[str, _File] = {}
    for each in built:
        wheel = Wheel(each.file.path, venv, step.omission)
        members += wheel.archive.members
        changed = {member: file.path.read_bytes() for member, file in each.copies.items()}
        metadata = agreeing_with(wheel.metadata, step.replaced)
        files |= {
            file.path: file for file in wheel.files_from_folder(changed, metadata, _place_of(each.manifest, project))
        }
    sources = source_files(project.root.folder, project.home)
    files |= {f"{PROJECT_FOLDER}/{name}": sources[name] for name in without_shadows(sources, members)}
    if folders := project.import_folders:
        path = f"{venv.site_packages}/{PATH_FILE}"
        files[path] = LayerFile(path, "".join(f"{folder}\n" for folder in folders).encode())
    if large := {path: file for path, file in files.items() if _is_large(path, file)}:
        memo = LayerMemo("project-files", {path: _identity(file) for path, file in large.items()})
        yield "project's large files", memo.get_or_make(lambda: write_layer(LocalStore(), _tar(large)))
    yield "project", write_layer(LocalStore(), _tar({path: file for path, file in files.items() if path not in large}))


def code_fingerprint(project: Project) -> str:
    """It changes with all that the project's layers are made from."""
    return fingerprint(
        [
            (
                {name: (file.mode, file.content) for name, file in source_files(each.folder, project.home).items()},
                each.takes_version_from_git and version_of_last_tag(each.folder),
            )
            for each in {each.folder: each for each in (project.root, *project.packages)}.values()
        ]
    )


def _place_of(manifest: PackageManifest, project: Project) -> str:
    return posixpath.normpath(posixpath.join(PROJECT_FOLDER, posixpath.relpath(manifest.folder, project.root.folder)))


def _is_large(path: str, file: _File) -> bool:
    """Code and RECORD change together, so they stay in one layer whatever their size."""
    return path.endswith(".so") or (file.size > _LARGE_BYTES and not path.endswith((".py", "/RECORD")))


def _identity(file: _File) -> object:
    if isinstance(file, SourceFile):
        return file.mode, file.content
    digest = hashlib.sha256()
    for chunk in _content(file):
        digest.update(chunk)
    return file.executable, digest.hexdigest()


def _content(file: _File) -> Iterator[bytes]:
    if isinstance(file, LayerFile):
        yield from [file.content] if isinstance(file.content, bytes) else file.content.chunks()
    elif file.kind == tarfile.REGTYPE:
        yield from read_chunks(file.path, size=file.size)


def _tar(files: Mapping[str, _File]) -> Iterator[bytes]:
    folders = {str(parent) for path in files for parent in PurePosixPath(path).parents} - {"/"}
    for path in sorted(folders | files.keys()):
        if (file := files.get(path)) is None:
            yield tar_header(path, mode=0o755, kind=tarfile.DIRTYPE)
            continue
        member = tarfile.TarInfo(path[1:])
        member.size, member.mtime = file.size, FILE_TIME
        if isinstance(file, LayerFile):
            member.mode = 0o755 if file.executable else 0o644
        else:
            member.type, member.mode = file.kind, file.mode
            member.linkname = file.content if member.issym() else ""
        yield from tar_member(member, None)
        yield from _content(file)
        yield tar_padding(file.size)
    yield END_OF_ARCHIVE
