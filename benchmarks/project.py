"""One changed line of a project, from the edit to a loopback registry, beside BuildKit with a well-split Dockerfile.

    python -m benchmarks.project              on the shipped torch 2.14.1 cell
    python -m benchmarks.project --stand-in   on a torch of a few kilobytes, to try the benchmark itself

Run it as root on an idle machine. It uses the usual cache, starts its own engine and registry, and needs 12 GB.
"""

import argparse
import os
import shutil
import statistics
from contextlib import ExitStack
from functools import partial

from benchmarks.bench import CELL, CHECKOUT, PROGRAM, report, size_of, timed, workplace
from benchmarks.current_docker import current_docker
from benchmarks.peers import BuildKit, quietly
from tests.stack.helpers import add_real_pip, commit
from tests.support.projects import Project
from tests.support.registry import running_registry
from tests.support.servers import package_index
from tests.support.wheels import make_torch, make_wheel, repack_whole

ROUNDS = 5
MATRIX = '[image]\napt = ["git"]\npackages = ["numpy"]\n{}\n[[matrix]]\ntorch = "2.14.1"\ncuda = "13.0"\n'
PYPROJECT = """
[project]
name = "lab"
version = "1.0"
dependencies = ["torch"]
scripts = { lab-train = "lab.train:main" }

[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
"""
# The dependencies are in the base, as they would be in earlier steps that never run again.
DOCKERFILES = {
    "installs the project": "COPY . /opt/project\nRUN pip install --no-deps --no-build-isolation /opt/project",
    "only copies, over an editable install": """
COPY pyproject.toml /opt/project/
RUN mkdir -p /opt/project/src/lab && touch /opt/project/src/lab/__init__.py \\
    && pip install --no-deps --no-build-isolation --editable /opt/project
COPY . /opt/project""",
}


def write_project(folder):
    """This tool's own source stands in for a team's code."""
    shutil.copytree(CHECKOUT / "builder", folder / "src/lab", ignore=shutil.ignore_patterns("__pycache__"))
    ignored = ".build-images\n.git\n"
    commit(
        folder, {"pyproject.toml": PYPROJECT, "src/lab/train.py": "", ".gitignore": ignored, ".dockerignore": ignored}
    )


def stand_in_index(folder, cleanup):
    make_torch(folder)
    for name in ("numpy", "nvidia-ml-py"):
        make_wheel(folder, name, "2.0")
    repack_whole(folder, "setuptools")
    url = cleanup.enter_context(package_index(folder))
    add_real_pip(Project(folder, folder, url))
    os.environ["UV_DEFAULT_INDEX"] = url


def changed_lines(folder, registry_folder, build_and_push):
    """The median seconds of a round, and the most bytes that one added to the registry."""
    seconds, sent = [], []
    for _ in range(ROUNDS + 1):
        (folder / "src/lab/train.py").write_text(f"def main():\n    print({os.urandom(8).hex()!r})\n")
        before = size_of(registry_folder)
        seconds.append(timed(build_and_push))
        sent.append(size_of(registry_folder) - before)
    return statistics.median(seconds[1:]), max(sent[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stand-in", action="store_true")
    options = parser.parse_args()
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(workplace())
        cleanup.enter_context(current_docker(scratch / "engine"))
        host, folder = cleanup.enter_context(running_registry(scratch / "registry")), scratch / "lab"
        write_project(folder)
        if options.stand_in:
            stand_in_index(scratch / "index", cleanup)
        else:
            shutil.copytree(CHECKOUT / "images/cells" / CELL, folder / "images/cells" / CELL)

        def ours(tag="ours"):
            quietly(*PROGRAM, "build", "--output", f"{host}/lab:{tag}", cwd=folder)

        # Untimed: the image without the project is in the registry, and in the engine as BuildKit's base.
        (folder / "matrix.toml").write_text(MATRIX.format(""))
        ours("base")
        base, peer = f"{host}/lab:base", BuildKit(folder, "", f"{host}/lab")
        peer.run("pull", base)
        (folder / "matrix.toml").write_text(MATRIX.format('project = "."'))

        code = size_of(folder / "src")
        seconds, sent = changed_lines(folder, scratch / "registry/data", ours)
        report("the project's code", f"{code / 1e6:.2f} MB in {len(list(folder.glob('src/**/*.py')))} files")
        report("build-images", f"{seconds:.2f} s, {sent / 1e6:.2f} MB sent")
        for title, steps in DOCKERFILES.items():
            (dockerfile := scratch / "Dockerfile").write_text(f"FROM {base}\n{steps}\n")
            theirs, sent = changed_lines(
                folder, scratch / "registry/data", partial(peer.build_and_push, dockerfile, "peer")
            )
            report(f"BuildKit, {title}", f"{theirs:.2f} s, {theirs / seconds:.1f}× ours, {sent / 1e6:.2f} MB sent")


if __name__ == "__main__":
    main()
