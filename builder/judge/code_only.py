"""Whether two images differ in nothing but the team's Python code. Whatever is in doubt is an objection."""

import posixpath
import re
from collections.abc import Iterator
from functools import cached_property

from builder import labels
from builder.judge.makeup import Makeup, changed_paths
from builder.judge.own_packages import CORE, OwnPackages

# Other labels only describe an image. These two decide how it is audited and which checks it must pass.
_DECIDING_LABELS = (f"label {labels.CELL}", f"label {labels.EFA}")

# /usr/src is left out, since many Dockerfiles put their code there.
_SYSTEM = re.compile(r"/(bin|boot|dev|etc|lib\w*|proc|run|sbin|sys|var|usr(?!/src(/|$)))(/|$)")
_IN_SITE = re.compile(r"(.*/(?:site|dist)-packages)/(?:__pycache__/)?(\w*)")
_STANDARD_MODULE = re.compile(r".*/(?:lib-dynload|lib/python3\.\d+t?)/(\w+)[^/]*")
_PYTHON_HOME = re.compile(r"(.+)/(?:pyvenv\.cfg|lib/python3[.\dt]*)")
_MODULE = re.compile(r"(.*?)/(\w+)(?:/__init__)?\.pyc?")
_READ_AT_START = re.compile(
    r"/(site|user)customize\b|\.(_?pth|egg-link|conf)$|/pyvenv\.cfg$"
    # Shells, NCCL, Triton and Apptainer read hidden files in a home folder or in the root.
    r"|^(/root|/home/[^/]+)?/\."
)
# These are compiled or loaded as native code, although they can be text.
_NATIVE_NAME = re.compile(r"\.(so(\.[\d.]+)?|a|o|ptx|cubin|fatbin|cuh?|c|cc|cpp|cxx|h|hpp)$")
# Careless wheels install these, and nothing imports them.
_HARMLESS_NAMES = frozenset(["test", "tests", "__init__", "__main__"])
_SETUID_OR_SETGID = 0o6000


def setting_objections(parent: Makeup, image: Makeup) -> list[str]:
    """A value may be a secret, so only the name is given."""
    return [
        f"the setting {name} differs"
        for name in sorted({*parent.settings, *image.settings})
        if parent.settings.get(name) != image.settings.get(name)
        if name in _DECIDING_LABELS or not name.startswith("label ")
    ]


def objections(parent: Makeup, image: Makeup) -> list[str]:
    """Why what was tested of the parent need not hold for the image. The list is empty if it does hold."""
    return setting_objections(parent, image) or list(_Comparison(parent, image).objections())


class _Comparison:
    def __init__(self, parent: Makeup, image: Makeup) -> None:
        self._parent, self._image = parent, image
        self._sides = [(side.files, OwnPackages(side.files)) for side in (parent, image)]

    def objections(self) -> Iterator[str]:
        for path in changed_paths(self._parent, self._image):
            if reason := self._against_its_kind(path) or self._against_its_place(path) or self._why_opaque(path):
                yield f"{path} {reason}"
        before, after = (own.plugins for _, own in self._sides)
        for group in sorted({group for group, _ in before ^ after}):
            yield f"the entry points under {group} differ, and other packages load those unasked"

    def _against_its_kind(self, path: str) -> str | None:
        versions = [files[path] for files, _ in self._sides if path in files]
        kinds = {it.kind for it in versions}
        if not kinds <= {"file", "folder"}:
            return "is a link or a device"
        if any(it.attributes for it in versions):
            return "has extended attributes"
        if "folder" in kinds:
            if len(versions) == 2:
                return "is a folder whose kind, mode or owner differs"
            is_gone_from_the_root = path not in self._image.files and posixpath.dirname(path) == "/"
            return "is gone from the root" if is_gone_from_the_root else None
        if any(it.mode & _SETUID_OR_SETGID for it in versions):
            return "is setuid or setgid"
        if _NATIVE_NAME.search(path) or any(it.substance == "native" for it in versions):
            return "is native code"
        return None

    def _why_opaque(self, path: str) -> str | None:
        versions = (files[path] for files, _ in self._sides if path in files)
        is_opaque = any(it.kind == "file" and it.substance != "text" for it in versions)
        return "is not known to be Python or text" if is_opaque and not path.endswith(".pyc") else None

    def _against_its_place(self, path: str) -> str | None:
        if _READ_AT_START.search(path):
            return "is read when a program starts"
        if reason := self._why_in_use(path):
            return reason
        is_own = all(own.has(path) for files, own in self._sides if path in files)
        if in_site := _IN_SITE.match(path):
            if in_site[2].lower() in self._installed_names:
                return f"changes or shadows the installed {in_site[2]}"
            return None if is_own else "belongs to no package that was installed from a folder"
        if path.rpartition("/")[0] in self._image.search_path("PATH") and self._is_another_program(path):
            return "changes or shadows an installed program"
        if _SYSTEM.match(path) or path.startswith(self._installations):
            is_script = is_own and posixpath.basename(posixpath.dirname(path)) == "bin"
            return None if is_script else "is part of the system or of installed software"
        return self._why_it_shadows(path)

    def _why_in_use(self, path: str) -> str | None:
        for name, value in self._image.settings.items():
            is_named = path in re.split(r"""[\s:,="']+""", value) and path not in self._folders
            if is_named and name.startswith(("env ", "Entrypoint")):
                return f"is named by the setting {name}"
        if path.rpartition("/")[0] in self._image.search_path("LD_LIBRARY_PATH"):
            return "is in a folder of LD_LIBRARY_PATH"
        for link, target in self._links_out_of_the_system:
            if f"{path}/".startswith(f"{target}/"):
                return f"is reached through the link {link}"
        return None

    def _why_it_shadows(self, path: str) -> str | None:
        """Python looks first in a script's own folder, and any folder that is not a package may be that one."""
        if not (module := _MODULE.fullmatch(path)):
            return None
        folder, name = module.groups()
        first = [self._image.settings.get("WorkingDir", "").rstrip("/"), *self._image.search_path("PYTHONPATH")]
        if folder not in first and f"{folder}/__init__.py" in self._image.files:
            return None
        # A name that the parent shadowed already stays as it was tested.
        is_new = path not in self._parent.files and name.lower() in self._installed_names
        return f"shadows the installed {name}" if is_new or name in CORE else None

    def _is_another_program(self, path: str) -> bool:
        files, own = self._sides[0]
        namesakes = (f"{folder}/{posixpath.basename(path)}" for folder in self._image.search_path("PATH"))
        return any(
            it in files and not own.has(it) and (_SYSTEM.match(it) or it.startswith(self._installations))
            for it in namesakes
        )

    @cached_property
    def _folders(self) -> set[str]:
        return {path for files, _ in self._sides for path, facts in files.items() if facts.kind == "folder"}

    @cached_property
    def _installed_names(self) -> frozenset[str]:
        """The standard library's, and each under which the parent has a file that is not the team's own."""
        files, own = self._sides[0]
        found = set()
        for path, facts in files.items():
            if in_site := _IN_SITE.match(path):
                if facts.kind != "folder" and not own.has(path):
                    found.add(in_site[2].lower())
            elif module := _STANDARD_MODULE.fullmatch(path):
                found.add(module[1].lower())
        return CORE | (found - _HARMLESS_NAMES)

    @cached_property
    def _installations(self) -> tuple[str, ...]:
        """The folders of every Python, and those under /opt that hold native code and are no Python project."""
        files, found = self._parent.files, set()
        for path, facts in files.items():
            if home := _PYTHON_HOME.fullmatch(path):
                found |= {home[1]} - {"/usr"}
            elif facts.substance == "native" and path.startswith("/opt/"):
                folder = "/".join(path.split("/")[:3])
                if f"{folder}/pyproject.toml" not in files:
                    found.add(folder)
        return tuple(f"{folder}/" for folder in found)

    @cached_property
    def _links_out_of_the_system(self) -> list[tuple[str, str]]:
        def is_system(path: str) -> bool:
            return bool(_SYSTEM.match(path)) or f"{path}/".startswith(self._installations)

        return [(link, to) for link, to in self._parent.links.items() if is_system(link) and not is_system(to)]
