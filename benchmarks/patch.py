"""What a node pulls after a patch to the OS, beside the same patch under a split Dockerfile.

    python -m benchmarks.patch           torch 2.14.1
    python -m benchmarks.patch --small   a made-up torch, which shows only that the benchmark runs

The node is a containerd that holds the unpatched image, the registry is on loopback, and both sides use zstd. The patch
is the worst one: it changes a file in the base and one in the system layer.
Run it as root on an idle machine with 60 GB free.
It starts its own engine, so stop any other Docker first.
"""

import argparse
import os
import shutil
from contextlib import ExitStack

from benchmarks.bench import CELL, CHECKOUT, PROGRAM, SIBLING, Bench, bytes_to_pull, report, timed, workplace
from benchmarks.current_docker import current_docker
from benchmarks.peers import SYSTEM, BuildKit, forget_images, quietly
from builder.assemble.system import system_key
from builder.cache import Memo
from builder.loader.contents import scanned_entries
from builder.matrix.recipe import recipe_of
from builder.oci.image import find_image, make_image
from builder.oci.layout import LocalStore
from builder.oci.reference import parse_reference
from builder.oci.registry.repository import Repository
from builder.oci.rewrite import rewrite_layer
from builder.transports import write_image
from tests.support.containerd import running_containerd
from tests.support.projects import Project
from tests.support.registry import running_registry
from tests.support.servers import package_index
from tests.support.wheels import make_nccl, make_torch, make_wheel


def patched(system):
    layers = []
    for layer in system.layers:
        entries = [entry for entry, _ in scanned_entries(system.source, layer.blob)]
        notice = next(entry.path for entry in entries if entry.kind == "file" and entry.path.endswith("/copyright"))
        layers.append(rewrite_layer(system.source, layer, entries, {notice: b"patched"}))
    return make_image(LocalStore(), system.config, layers)


def push_ours(bench, systems, repository):
    for tag, system in systems.items():
        Memo("system", system_key(recipe_of(bench.matrix.cells[0]), bench.locks[CELL].base)).set(system.digest)
        quietly(*PROGRAM, "build", "--locked", "--only", CELL, "--output", f"{repository}:{tag}", cwd=bench.folder)
    quietly(*PROGRAM, "build", "--locked", "--only", SIBLING, "--output", f"{repository}:sibling", cwd=bench.folder)


def push_theirs(bench, systems, repository, index_url):
    peer = BuildKit(bench.folder, index_url, repository)
    for tag, system in systems.items():
        write_image(system, parse_reference(f"docker-archive:{bench.folder}/system.tar:{SYSTEM}"))
        peer.run("load", "--input", bench.folder / "system.tar")
        peer.build_and_push(bench.split_dockerfile(CELL), tag)
        forget_images()


def pull_patch(title, repository, folder):
    before, after = (find_image(repository, tag, "amd64") for tag in ("before", "after"))
    with running_containerd(folder) as ctr:
        pull = (*ctr, "images", "pull", "--plain-http")
        quietly(*pull, f"{repository}:before")
        seconds = timed(quietly, *pull, f"{repository}:after")
        quietly(*ctr, "run", "--rm", "--cgroup=", f"{repository}:after", "patched", "python", "-c", "import torch")
    shutil.rmtree(folder)
    size = bytes_to_pull(before, after)
    report(title, f"{seconds:.1f} s, {size / 1e6:.0f} MB, {size / after.size:.1%} of the image")
    return seconds


def small_project(folder, cleanup):
    make_torch(wheels := folder / "index", files={"torch/ballast": os.urandom(100 * 10**6)})
    make_nccl(wheels, "2.32.3")
    for name in ("pip", "setuptools", "nvidia-ml-py"):
        make_wheel(wheels, name, "1.0")
    os.environ["UV_DEFAULT_INDEX"] = url = cleanup.enter_context(package_index(wheels))
    Project(folder, wheels, url).write(matrix=[{"torch": "2.14.1", "cuda": "13.0", "nccl": ["bundled", "2.32.3"]}])
    quietly(*PROGRAM, "lock", cwd=folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(workplace())
        cleanup.enter_context(current_docker(folder / "engine"))
        source = small_project(folder / "small", cleanup) if options.small else CHECKOUT
        (folder / "work").mkdir()
        bench = Bench(folder / "work", source)
        bench.prepare()
        bench.compress_with("zstd")
        # The made-up patch must stay out of the user's own cache.
        os.environ["BUILD_IMAGES_CACHE"] = str(bench.fresh_cache())
        systems = {"before": bench.system, "after": patched(bench.system)}
        host = cleanup.enter_context(running_registry(folder / "registry"))
        ours, theirs = Repository(f"{host}/ours"), Repository(f"{host}/theirs")
        with bench.index() as index_url:
            push_ours(bench, systems, ours)
            push_theirs(bench, systems, theirs, index_url)
        our_seconds = pull_patch("build-images, after the patch (target: 20%)", ours, folder / "node")
        their_seconds = pull_patch("BuildKit, split Dockerfile, after the patch", theirs, folder / "node")
        report("  their time against ours (target: 4×)", f"{their_seconds / our_seconds:.1f}×")
        plain, sibling = (find_image(ours, tag, "amd64") for tag in ("after", "sibling"))
        report("the NCCL sibling (target: 12%)", f"{bytes_to_pull(plain, sibling) / sibling.size:.1%} of the image")


if __name__ == "__main__":
    main()
