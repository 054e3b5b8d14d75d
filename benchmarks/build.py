"""From wheels on disk to a pushed image that has run a command, and a node's cold pull, beside a current BuildKit.

    python -m benchmarks.build                  torch 2.14.1 and its NCCL sibling, by every route
    python -m benchmarks.build --routes TEXT    only the routes whose title contains TEXT

Run it as root on an idle Debian with 30 GB free.
It starts its own engine and registries, so stop any other Docker first.
"""

import argparse
import os
import shutil
from contextlib import contextmanager
from functools import partial

from benchmarks.bench import CELL, CELLS, PROGRAM, Bench, cpu_seconds, largest_process, report, timed, workplace
from benchmarks.current_docker import current_docker
from benchmarks.peers import BuildKit, forget_images, quietly
from builder.oci.image import copy_image, find_image
from builder.oci.registry.repository import Repository
from tests.support.registry import running_registry

FIRST_COMMAND = ("python", "-c", "pass")
# The builder, the compilers in its containers, and the sandbox.
OUR_PROCESSES = ("-m\0builder", "\0/sources-", "bwrap")


@contextmanager
def ours(engine, compression, bench, index_url, repository):
    """A way to push a cell, and one to run the first command in it."""
    cache = bench.fresh_cache()
    bench.compress_with(compression)
    env = {"BUILD_IMAGES_CACHE": str(cache), "BUILD_IMAGES_ENGINE": engine, "UV_DEFAULT_INDEX": index_url}
    program = partial(quietly, *PROGRAM, cwd=bench.folder, env=os.environ | env)
    # Untimed, as for the peer: the system image is in the registry, and ready to run.
    copy_image(bench.system, repository)
    program("run", f"{repository}@{bench.system.digest}", "--", "true")
    with largest_process(*OUR_PROCESSES) as peak:
        yield (
            lambda cell: program("build", "--only", cell, "--output", f"{repository}:{cell}"),
            lambda cell: program("run", cell, "--", *FIRST_COMMAND),
        )
    report("  largest process", f"{peak[0]} MB")
    shutil.rmtree(cache)


@contextmanager
def buildkit(bench, index_url, repository):
    peer = BuildKit(bench.folder, index_url, repository)
    peer.prepare(bench.split_dockerfile(CELL))
    yield (
        lambda cell: peer.build_and_push(bench.split_dockerfile(cell), cell),
        lambda cell: peer.run("run", "--rm", "--network=none", f"{repository}:{cell}", *FIRST_COMMAND),
    )


ROUTES = {
    "build-images, sandbox": partial(ours, "sandbox", "gzip"),
    "build-images, sandbox, zstd": partial(ours, "sandbox", "zstd"),
    "build-images, Docker": partial(ours, "docker", "gzip"),
    "BuildKit": buildkit,
}


def measure(route, bench, index_url):
    seconds, home = {}, bench.folder / "registry"
    with running_registry(home) as host:
        repository = Repository(f"{host}/image")
        with route(bench, index_url, repository) as (push, run):
            for title, cell in zip(("one cell", "its NCCL sibling"), CELLS, strict=True):
                before = cpu_seconds(home)
                pushed = seconds[f"{title}, pushed"] = timed(push, cell)
                has_run = seconds[f"{title}, has run"] = pushed + timed(run, cell)
                spent = (f"{name} {now - before[name]:.0f}" for name, now in cpu_seconds(home).items())
                report(f"  {title}", f"pushed in {pushed:.1f} s, has run in {has_run:.1f} s")
                report("    CPU seconds", ", ".join(spent))
        forget_images()
        pulled = seconds["cold pull"] = timed(quietly, "docker", "pull", f"{repository}:{CELL}")
        report("  cold pull", f"{pulled:.1f} s, {find_image(repository, CELL, 'amd64').size / 1e6:.0f} MB")
        forget_images()
    shutil.rmtree(home)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--routes", default="", metavar="TEXT")
    options, results = parser.parse_args(), {}
    with workplace() as folder, current_docker(folder / "engine"):
        report("Docker", quietly("docker", "version", "--format={{.Server.Version}}").strip())
        bench = Bench(folder)
        bench.prepare()
        with bench.index() as index_url:
            for title in (title for title in ROUTES if options.routes in title):
                print(title, flush=True)
                results[title] = measure(ROUTES[title], bench, index_url)
    if theirs := results.pop("BuildKit", None):
        for title, seconds in results.items():
            print(f"BuildKit's time against that of {title}")
            for work in seconds:
                report(f"  {work}", f"{theirs[work] / seconds[work]:.2f}×")


if __name__ == "__main__":
    main()
