"""Whether the wheels up to torch lie under the OS.

A node reuses a layer only when all below it match, and the OS changes every week while CUDA does not. Wheels write only
in the virtual environment, so the order changes no file as long as the system image leaves that place alone.
"""

import posixpath
import re
import stat
from collections.abc import Sequence

from builder.cache import Memo
from builder.loader.contents import read_contents, scanned_entries
from builder.oci.entries import TarEntry
from builder.oci.filesystem import OPAQUE, WHITEOUT
from builder.oci.image import Image, Layer
from builder.oci.layout import LocalStore
from builder.oci.rewrite import Removed, rewrite_layer
from builder.progress import human_size
from builder.wheels.venv import VENV

# Raise it when the same system image would get another answer.
_RULES_FORMAT = 1
# These are what `python -m venv` makes. The layers of wheels hold the same folders, and none of the files.
_EMPTY_VENV_FOLDERS = re.compile(rf"/opt|{VENV}(/bin|/(include|lib)(/python[\d.]+t?(/site-packages)?)?)?")
# Python 3.14 also names its interpreter with the letter pi.
_EMPTY_VENV_FILES = re.compile(
    rf"{VENV}/(pyvenv\.cfg|lib64|\.gitignore|bin/(python[\d.]*t?|\U0001d70bthon|[Aa]ctivate(\.\w+)?))"
)


def why_not_under(system: Image, wheels: Sequence[Layer]) -> str | None:
    """Why these layers must lie above the system image, or None if they can lie under it."""
    base_size, wheels_size = (sum(layer.blob.size for layer in part) for part in (system.layers[:-1], wheels))
    if base_size > wheels_size:
        # Under such a base, a new torch would cost a node more than a patch saves it.
        return f"the base ({human_size(base_size)}) is larger than they are ({human_size(wheels_size)})"
    memo = Memo("wheels-under", system.digest, _RULES_FORMAT)
    if (reason := memo.get()) is None:
        memo.set(reason := _first_interference(system))
    return str(reason) or None


def without_idle_marks(layer: Layer, below: Image) -> Layer:
    """The system layer, without opaque marks that hide nothing of the base and would hide the wheels.

    Some kernels mark every new folder as opaque, and Docker keeps those marks in the layer.
    """
    store = LocalStore()
    entries = [entry for entry, _ in scanned_entries(store, layer.blob)]
    marks = [entry.path for entry in entries if entry.path.endswith(f"/{OPAQUE}") and _interference(entry)]
    idle = {mark: Removed() for mark in marks if not read_contents(below).files.names(posixpath.dirname(mark))}
    return rewrite_layer(store, layer, entries, idle) if idle else layer


def _first_interference(system: Image) -> str:
    """Every layer counts, since what a later one takes back has hidden the wheels by then."""
    for position, layer in enumerate(system.layers, 1):
        for entry, _ in scanned_entries(system.source, layer.blob):
            if deed := _interference(entry):
                return f"{'the system layer' if position == len(system.layers) else f'layer {position}'} {deed}"
    return ""


def _interference(entry: TarEntry) -> str | None:
    folder, name = posixpath.split(entry.path)
    if name.startswith(WHITEOUT):
        hidden = folder if name == OPAQUE else posixpath.join(folder, name.removeprefix(WHITEOUT))
        return f"hides {hidden}" if hidden == "/" or _is_the_wheels_place(hidden) else None
    if not _is_the_wheels_place(entry.path):
        return None
    if not _EMPTY_VENV_FOLDERS.fullmatch(entry.path):
        return None if _EMPTY_VENV_FILES.fullmatch(entry.path) else f"writes {entry.path}"
    if entry.kind != "folder":
        return f"makes {entry.path} a {entry.kind}"
    is_as_in_wheels = (stat.S_IMODE(entry.mode), entry.uid, entry.gid) == (0o755, 0, 0)
    return None if is_as_in_wheels else f"changes the mode or owner of {entry.path}"


def _is_the_wheels_place(path: str) -> bool:
    return path == posixpath.dirname(VENV) or f"{path}/".startswith(f"{VENV}/")
