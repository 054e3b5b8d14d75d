"""Which files make up a project, and which version git gives it.

`build` imports this file, and a generated Dockerfile runs a copy of it, so it imports nothing of the builder's.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

# These change without the user's doing, and .git can hold a login.
_NEVER_COPIED = (".git", ".build-images", "__pycache__")
_EXPORTS = (".sqsh", ".sif")
_MATRIX = re.compile(rb"(?ms)^(\[\[matrix\]\]|matrix\s*=).*\btorch\s*=")
# These are set while a git hook runs, and would point our commands at that repository from any folder.
OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class GitFailure(Exception):
    pass


def is_work_file(path: Path, home: Path) -> bool:
    """Whether it describes or results from a build. `home` is the folder of matrix.toml."""
    if path.name in _NEVER_COPIED or path == home / "images" / "cells":
        return True
    if path.is_dir():
        holds_only_locks = path == home / "images" and [child.name for child in path.iterdir()] == ["cells"]
        # An OCI layout is where `publish` puts the images themselves.
        return holds_only_locks or (path / "oci-layout").is_file()
    if path.parent != home or not path.is_file():
        return False
    is_matrix = path.suffix == ".toml" and path.name != "pyproject.toml" and _MATRIX.search(path.read_bytes())
    return bool(is_matrix) or path.name == "matrix.toml" or path.suffix in _EXPORTS


def project_files(folder: Path, home: Path) -> list[str]:
    """The files and links under the folder that git does not ignore, without work files and virtual environments."""

    @cache
    def is_left_out(path: Path) -> bool:
        return path != folder and (
            is_left_out(path.parent) or is_work_file(path, home) or (path / "pyvenv.cfg").is_file()
        )

    return sorted(name for name in git_files(folder, home, "--cached", "--others") if not is_left_out(folder / name))


def git_files(folder: Path, home: Path, *kinds: str) -> Iterator[str]:
    """`kinds` are options of `git ls-files`. Outside a repository the .gitignore files count all the same."""
    command = ["ls-files", "-z", "--exclude-standard", *kinds]
    if is_in_repository(folder):
        listing = git_output(folder, *command)
    else:
        top = home if folder.is_relative_to(home) else folder
        with tempfile.TemporaryDirectory() as empty:
            git_output(top, "init", "--quiet", "--bare", empty)
            listing = git_output(folder, f"--git-dir={empty}", f"--work-tree={top}", *command)
    for name in {name.rstrip("/") for name in listing.split("\0") if name}:
        if (path := folder / name).is_symlink() or path.is_file():
            yield name
        elif (path / ".git").exists():
            yield from (f"{name}/{inner}" for inner in git_files(path, home, *kinds))


def version_of_last_tag(folder: Path) -> str:
    """The commits since then do not count, or each one would give the same code another digest."""
    described = _run(folder, "describe", "--tags", "--abbrev=0", "--match=*[0-9]*").stdout.decode(errors="replace")
    found = re.search(r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?$", described.strip())
    return found[0] if found else "0.0.0"


def without_shadows(files: Collection[str], installed: Iterable[str]) -> list[str]:
    """Python looks in the current folder first, where a package would lack what its build made."""
    present = set(files)
    completed = {name.partition("/")[0] for name in installed if "/" in name and name not in present}
    return [name for name in files if name.partition("/")[0] not in completed]


def is_in_repository(folder: Path) -> bool:
    """A folder that its repository ignores whole is no part of that repository."""
    done = _run(folder, "check-ignore", "--quiet", ".")
    if done.returncode > 1 and b"not a git repository" not in done.stderr:
        raise GitFailure(done.stderr.decode(errors="replace").strip())
    return done.returncode == 1 or (done.returncode == 0 and (folder / ".git").exists())


def git_output(folder: Path, *arguments: str) -> str:
    if (done := _run(folder, *arguments)).returncode:
        raise GitFailure(done.stderr.decode(errors="replace").strip())
    return os.fsdecode(done.stdout)


def _run(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    if not shutil.which("git"):
        raise GitFailure("git is not installed")
    environment = {name: value for name, value in os.environ.items() if name not in OTHER_REPOSITORY}
    return subprocess.run(["git", *arguments], cwd=folder, env=environment | {"LC_ALL": "C"}, capture_output=True)


def _copy(folder: Path, home: Path, destination: Path, *wheels: Path) -> None:
    installed = [name for wheel in wheels for name in zipfile.ZipFile(wheel).namelist() if not name.endswith("/")]
    for name in without_shadows(project_files(folder, home), installed):
        source, copy = folder / name, destination / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy, follow_symlinks=False)
        if not source.is_symlink():
            copy.chmod(0o755 if source.stat().st_mode & 0o100 else 0o644)


if __name__ == "__main__":
    if sys.argv[1] == "version":
        print(version_of_last_tag(Path(sys.argv[2])))
    else:
        _copy(*map(Path, sys.argv[2:]))
