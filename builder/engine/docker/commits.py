"""Turn what a container changed into a layer that does not depend on when it ran."""

import posixpath
from collections.abc import Iterable, Iterator

from builder.cache import cache_dir
from builder.engine.docker.containers import Container
from builder.engine.docker.images import save_image
from builder.files import partial_file
from builder.oci.archive import Archive
from builder.oci.image import Layer
from builder.oci.layer import END_OF_ARCHIVE, FILE_TIME, read_tar, tar_member, tar_members, write_layer
from builder.oci.layout import LocalStore

# The engine may be on another machine, with a clock of its own.
_CLOCK_SLACK_SECONDS = 600
_MOUNTED_BY_DOCKER = ("etc/hostname", "etc/hosts", "etc/resolv.conf")


def committed_layer(ended: Container, started: float) -> Layer:
    api = ended.engine.api
    committed = api.commit(ended.id)["Id"]
    with partial_file(cache_dir() / "saved") as saved:
        try:
            save_image(ended.engine, committed, saved)
        finally:
            api.remove_image(committed, noprune=True)
        image = Archive(saved).image()
        changes = read_tar(image.source, image.layers[-1].blob)
        return write_layer(LocalStore(), _without_times(changes, since=started - _CLOCK_SLACK_SECONDS))


def _without_times(tar: Iterable[bytes], since: float) -> Iterator[bytes]:
    """Packaged files keep their times, which their bytecode may depend on."""
    for member, content in tar_members(tar):
        if posixpath.normpath(member.name) in _MOUNTED_BY_DOCKER:
            continue
        if member.mtime >= since:
            member.mtime = FILE_TIME
        member.pax_headers = {key: value for key, value in member.pax_headers.items() if not key.endswith("time")}
        yield from tar_member(member, content)
    yield END_OF_ARCHIVE
