"""Merge unpacked layers into a root of hard links, which later runs of the same layers find in the cache."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path

from builder.cache import CachedFolder, cache_dir, cached_folders, mark_used, oldest_running_start
from builder.engine.sandbox.bubblewrap import Bubblewrap
from builder.engine.sandbox.driver import Driver
from builder.engine.sandbox.root import Root
from builder.errors import EnvironmentFault, InputError
from builder.hashing import fingerprint
from builder.oci.entries import TarEntry
from builder.oci.filesystem import FileSystem, Inode
from builder.oci.image import Image
from builder.oci.unpacked import harmless_mode, mark_unpacked_used, unpack_image

# Each start lays its own over these.
NETWORK_FILES = ("/etc/hostname", "/etc/hosts", "/etc/resolv.conf")
_KERNELS_FOLDERS = ("/dev", "/proc", "/sys")
# Raise it when the same layers would give another root.
_FORMAT = 1


def roots_home() -> Path:
    return cache_dir() / "roots"


def root_of(image: Image, driver: Driver | None, bubblewrap: Bubblewrap) -> Root:
    layers = [(layer.blob.digest, layer.diff_id) for layer in image.layers]
    cached = CachedFolder(roots_home() / fingerprint(_FORMAT, layers, driver and driver.identity))
    with cached.holding():
        mark_used(cached.path)
        mark_unpacked_used(image.layers)
        if not _is_intact(cached.path):
            files = _merged(image)
            with cached.drafting() as draft:
                _write(files, root := Root(draft / "root"))
                if driver:
                    driver.install(root, bubblewrap)
                (draft / "tally").write_text(_tally(root.folder))
    return Root(cached.path / "root")


def discard_idle_roots() -> int:
    """A root keeps its layers' files on the disk, and is merged again in a second. This returns how many went."""
    return sum(root.discard_unless_used_since(oldest_running_start) for root in cached_folders(roots_home()))


def _merged(image: Image) -> FileSystem[str]:
    files: FileSystem[str] = FileSystem()
    for position, members in enumerate(unpack_image(image)):
        files.add_layer(position, members)
    mount_points: Mapping[str, Inode[str]] = {
        **{path: Inode(TarEntry(path, "folder")) for path in _KERNELS_FOLDERS},
        **{path: Inode(TarEntry(path, "file")) for path in NETWORK_FILES},
        **({} if files.find("/tmp") else {"/tmp": Inode(TarEntry("/tmp", "folder"))}),
    }
    return files.with_inodes(mount_points)


def _write(files: FileSystem[str], root: Root) -> None:
    """The walk enters only real folders and names each path once, so nothing is written through a link."""
    root.folder.mkdir()
    for path, inode in files.walk():
        target = f"{root.folder}{path}"
        try:
            if inode.content:
                os.link(inode.content, target)
            elif inode.is_folder:
                Path(target).mkdir(harmless_mode(inode.entry))
            elif inode.is_symlink:
                Path(target).symlink_to(inode.entry.target)
            elif inode.is_file:
                Path(target).touch(exist_ok=False)
        except ValueError:
            raise InputError(f"The image has a NUL character in the path or link {path[:200]!r}.") from None
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EXDEV, errno.EOPNOTSUPP):
                raise
            raise EnvironmentFault(
                f"The sandbox needs hard links in {cache_dir()}: {error.strerror}. "
                "Point BUILD_IMAGES_CACHE at a local disk."
            ) from None


def _is_intact(cached: Path) -> bool:
    try:
        return (cached / "tally").read_text() == _tally(cached / "root")
    except FileNotFoundError:
        return False


def _tally(root: Path) -> str:
    """It changes when something outside the sandbox removes a file or writes to one."""
    count = size = time = 0
    pending = [str(root)]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                count += 1
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    status = entry.stat(follow_symlinks=False)
                    size, time = size + status.st_size, time + int(status.st_mtime)
    return f"{count} {size} {time}"
