"""One of the project's own packages as a source archive, which a container can describe or build."""

import tarfile
from collections.abc import Mapping

from builder.cache import scratch_folder
from builder.downloads import CachedFile
from builder.files import file_sha256
from builder.matrix.project.manifest import PackageManifest
from builder.matrix.project.sources import SourceFile
from builder.matrix.project.tree import version_of_last_tag
from builder.oci.layer import FILE_TIME
from builder.wheels.sources import Metadata, Source, read_source

_ARCHIVE = "project.tar"


def folder_source(manifest: PackageManifest, files: Mapping[str, SourceFile]) -> Source:
    with scratch_folder() as scratch:
        with tarfile.open(packed := scratch / _ARCHIVE, "w") as archive:
            for name, file in files.items():
                member = tarfile.TarInfo(f"project/{name}")
                member.type, member.mode, member.size, member.mtime = file.kind, file.mode, file.size, FILE_TIME
                if member.issym():
                    member.linkname = file.content
                    archive.addfile(member)
                else:
                    with file.path.open("rb") as content:
                        archive.addfile(member, content)
        source = read_source(CachedFile(file_sha256(packed), _ARCHIVE).move_in(packed), str(manifest))
    changes: dict[str, object] = {"metadata": None if manifest.must_run else Metadata(name=manifest.name, version="0")}
    if manifest.takes_version_from_git:
        changes["git_version"] = version_of_last_tag(manifest.folder)
    if not manifest.may_compile:
        # Its CUDA sources are then only data, to be compiled when a job runs.
        changes |= {"has_cuda": False, "uses_torch": False}
    return source.model_copy(update=changes)
