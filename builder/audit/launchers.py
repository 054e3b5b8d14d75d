"""What each launcher does to an image before the job starts."""

import posixpath
from dataclasses import dataclass

from builder.audit.inventory import Inventory
from builder.cuda_compat.find import CompatCopy, libraries_of
from builder.loader.contents import Content, Files, elf_of
from builder.loader.elf import ElfFacts
from builder.loader.ld_cache import read_cache
from builder.loader.ldconfig import LD_CONF, ldconfig, listed_folders
from builder.loader.process import Surroundings
from builder.oci.entries import TarEntry
from builder.oci.filesystem import Inode
from builder.rules.hardware import Node
from builder.rules.toolkit import docker_calls_hook
from builder.rules.versions import is_older, major

TOOLKIT_LAUNCHERS = ("docker", "kubernetes")

# The toolkit releases that changed how cuda-compat is treated.
_STOPS_MOUNTING, _ADDS_CONF, READS_NOTE = "1.17.4", "1.17.5", "1.20"
# The legacy hook got cuda-compat back later than the runtime did, and it never reads the note.
_HOOK_ADDS_CONF = "1.17.7"
LAUNCHER_COMPAT_FOLDER = "/usr/local/cuda/compat"
_APPTAINER_FOLDER = "/.singularity.d/libs"
_NODE_LIBRARIES = ("libcuda.so", "libnvidia-ml.so")
# Stands for a driver that is not known. ldconfig prefers it to any real version.
_ANY_DRIVER = "9999"


@dataclass(frozen=True)
class Launched:
    surroundings: Surroundings
    # The cuda-compat that the launcher, not the image, put in the loader's way.
    activated: CompatCopy | None = None


def launch(inventory: Inventory, node: Node) -> Launched:
    """A toolkit whose version is not known is taken for the newest."""
    if node.launcher == "apptainer":
        return _under_apptainer(inventory, node)
    platform = inventory.platform
    folder = platform.system_folder
    mounts = _node_libraries(inventory, node, folder)
    if node.launcher == "sandbox":
        # It runs ldconfig as the toolkit does, but adds no folder to the search and switches no cuda-compat on.
        configured = ldconfig(inventory.files.with_inodes(mounts), platform)
        return Launched(_surroundings(inventory, configured.files, inventory.env, configured.cache))
    if not inventory.files.find(LD_CONF):
        mounts |= _conf(LD_CONF, f"include {LD_CONF}.d/*.conf")
    compat = _compat_to_activate(inventory, node)
    if compat and _mounts_compat(node):
        mounts |= {f"{folder}/{name}": inode for name, inode in libraries_of(compat, inventory.files).items()}
    elif compat:
        mounts |= _conf(f"{LD_CONF}.d/00-compat-toolkit.conf", LAUNCHER_COMPAT_FOLDER)
    files = inventory.files.with_inodes(mounts)
    if folder not in (listed.folder for listed in listed_folders(files)):
        files = files.with_inodes(_conf(f"{LD_CONF}.d/00-nvcr-toolkit.conf", folder))
    configured = ldconfig(files, platform)
    return Launched(_surroundings(inventory, configured.files, inventory.env, configured.cache), compat)


def is_from_node(inode: Inode[Content]) -> bool:
    return inode.layer is None


def _under_apptainer(inventory: Inventory, node: Node) -> Launched:
    """--nv runs no ldconfig, and puts the node's libraries last on LD_LIBRARY_PATH."""
    files = inventory.files.with_inodes(_node_libraries(inventory, node, _APPTAINER_FOLDER))
    cache = read_cache(files, inventory.platform)
    cached = {posixpath.dirname(path) for path in cache.values()}
    in_order = [*(listed.folder for listed in listed_folders(files)), *sorted(cached)]
    ahead = inventory.env.get("LD_LIBRARY_PATH") or ":".join(dict.fromkeys(filter(cached.__contains__, in_order)))
    env = inventory.env | {"LD_LIBRARY_PATH": f"{ahead}:{_APPTAINER_FOLDER}".lstrip(":")}
    return Launched(_surroundings(inventory, files, env, cache))


def _surroundings(inventory: Inventory, files: Files, env: dict[str, str], cache: dict[str, str]) -> Surroundings:
    working_folder = posixpath.join("/", inventory.image.config.config.WorkingDir or "")
    # torch, and packages like it, open the libraries of their wheels by path when the loader finds none.
    return Surroundings(files, inventory.platform, env, cache, working_folder, inventory.site_libraries)


def _mounts_compat(node: Node) -> bool:
    """enroot calls nvidia-container-cli itself, whose default never changed."""
    return node.launcher == "enroot" or is_older(node.toolkit or READS_NOTE, _STOPS_MOUNTING)


def _compat_to_activate(inventory: Inventory, node: Node) -> CompatCopy | None:
    folder = inventory.files.real_path(LAUNCHER_COMPAT_FOLDER)
    copies = [copy for copy in inventory.compat_copies if copy.folder == folder]
    if node.driver is None or not copies:
        return None
    compat, branch, toolkit = copies[-1], major(node.driver), node.toolkit or READS_NOTE
    version = compat.library.version
    if _mounts_compat(node):
        # An older one is mounted as well, but ldconfig then prefers the node's.
        return compat if major(version) > branch else None
    if len(copies) > 1 or is_older(toolkit, _HOOK_ADDS_CONF if docker_calls_hook(node) else _ADDS_CONF):
        return None
    elf = elf_of(inventory.files, compat.path)
    if elf and elf.compat_note and not (is_older(toolkit, READS_NOTE) or docker_calls_hook(node)):
        return compat if branch in compat.library.hosts and is_older(node.driver, version) else None
    return compat if major(version) > branch else None


def _node_libraries(inventory: Inventory, node: Node, folder: str) -> dict[str, Inode[Content]]:
    inodes = {}
    for stem in _NODE_LIBRARIES:
        name = f"{stem}.{node.driver or _ANY_DRIVER}"
        elf = ElfFacts(bits=64, machine=inventory.platform.machine, is_shared=True, soname=f"{stem}.1")
        inodes[f"{folder}/{name}"] = Inode(TarEntry(name, "file"), Content(elf))
        inodes[f"{folder}/{stem}.1"] = Inode(TarEntry(f"{stem}.1", "symlink", target=name))
        inodes[f"{folder}/{stem}"] = Inode(TarEntry(stem, "symlink", target=f"{stem}.1"))
    return inodes


def _conf(path: str, line: str) -> dict[str, Inode[Content]]:
    return {path: Inode(TarEntry(path, "file"), Content(data=line.encode()))}
