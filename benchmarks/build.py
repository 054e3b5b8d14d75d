"""From wheels on disk to an image in a loopback registry, bytecode included, beside Dockerfile routes.

    python -m benchmarks.build           one cell, against its generated Dockerfile under BuildKit
    python -m benchmarks.build --full    also four cells, and split Dockerfiles under BuildKit and Buildah

Run it as root on an idle machine with 60 GB free.
It starts its own engine and registries, so stop any other Docker first.
"""

import argparse
import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.peers import SYSTEM, Buildah, BuildKit, quietly, split_dockerfile
from builder.build import Builder
from builder.cache import cache_dir
from builder.engine.choice import open_docker
from builder.engine.docker.images import load_image
from builder.engine.docker.private import private_daemon
from builder.files import file_sha256
from builder.matrix.model import load_matrix
from builder.matrix.recipe import recipe_of
from builder.oci.image import copy_image, find_image
from builder.oci.layout import Layout
from builder.oci.reference import parse_reference
from builder.oci.registry.repository import Repository
from builder.parallel import TRANSFERS, cores, thread_pool
from builder.transports import write_image
from builder.wheels.fetch import cached_wheel, missing_wheels
from builder.wheels.lockfile import current_lock
from builder.wheels.supply import Supply
from tests.support.registry import running_registry
from tests.support.servers import package_index
from tests.support.wheels import make_wheel, repack_installed

CHECKOUT = Path(__file__).parent.parent
CELLS = [f"torch{torch}-cu130-py311{nccl}" for torch in ("2.14.1", "2.13.0") for nccl in ("", "-nccl2.32.3")]
# Made-up wheels, as (files, bytes in each), to show how memory grows with either.
SHAPES = {"usual": (10_000, 10_000), "larger": (10_000, 100_000), "longer": (100_000, 1_000)}
PROGRAM = (sys.executable, "-m", "builder")


def timed(work, *arguments, **options):
    os.sync()
    started = time.monotonic()
    work(*arguments, **options)
    return time.monotonic() - started


def report(name, value):
    print(f"{name:<62}{value}", flush=True)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def cpu_seconds(registry_folder):
    """Where the machine's CPU time has gone so far."""
    tick = os.sysconf("SC_CLK_TCK")
    user, nice, system, idle, waiting = (int(field) / tick for field in Path("/proc/stat").read_text().split()[1:6])
    builder, registry = os.times().children_user + os.times().children_system, 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if str(registry_folder) in (process / "cmdline").read_text():
                registry += sum(map(int, (process / "stat").read_text().split()[13:15])) / tick
    rest = user + nice + system - builder - registry
    return {"builder": builder, "registry": registry, "compilers, engine and kernel": rest, "idle": idle + waiting}


@contextmanager
def largest_process(*marks):
    """The peak memory, in MB, of the largest process whose command line has one of the marks."""
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.1):
            for process in Path("/proc").glob("[0-9]*"):
                with suppress(OSError, IndexError):
                    command = (process / "cmdline").read_text()
                    if any(mark in command for mark in marks):
                        peak[0] = max(
                            peak[0], int((process / "status").read_text().split("VmHWM:")[1].split()[0]) // 1000
                        )

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()


class Bench:
    def __init__(self, folder, cells, source=CHECKOUT):
        self.folder, self.cells = folder, cells
        shutil.copy(source / "matrix.toml", folder)
        shutil.copytree(source / "images/cells", folder / "images/cells")
        self.matrix = load_matrix(folder / "matrix.toml").select(cells)
        self.locks = {cell.name: current_lock(self.matrix.workspace, recipe_of(cell)) for cell in self.matrix.cells}
        self.hashes = {}

    def prepare(self):
        """Untimed: the wheels and the system image, kept in the usual cache for the next run."""
        (self.folder / "index").mkdir()
        for cell in self.matrix.cells:
            lock = self.locks[cell.name]
            with thread_pool(TRANSFERS) as pool:
                downloads = Supply(recipe_of(cell), lock.base).start_downloads(
                    missing_wheels(lock.wheels), pool, lambda _: None
                )
                for download in downloads.values():
                    download.result()
            for wheel in lock.wheels:
                self.hashes[wheel.file] = wheel.sha256
                with suppress(FileExistsError):
                    os.link(cached_wheel(wheel).path, self.folder / "index" / wheel.file)
        repack_installed(self.folder / "index", "uv")
        for name, (files, size) in {"small": (1, 1), **SHAPES}.items():
            content = b"x" * size
            make_wheel(self.folder / "index", name, "1.0", {f"{name}/{n}.txt": content for n in range(files)})
        for extra in (path for path in (self.folder / "index").iterdir() if path.name not in self.hashes):
            self.hashes[extra.name] = file_sha256(extra)
        with open_docker() as engine:
            self.system = Builder(self.matrix, engine, locked=True).build_system(cell).image
            load_image(engine, self.system)
        write_image(self.system, parse_reference(f"docker-archive:{self.folder}/system.tar:{SYSTEM}"))

    def fresh_cache(self):
        """It has the wheels and what making the system image leaves, and no layer of a cell."""
        cache = self.folder / "cache"
        for name in ("downloads", "memos/system", "memos/layer-contents"):
            shutil.copytree(cache_dir() / name, cache / name, copy_function=os.link)
        copy_image(self.system, Layout(cache / "store"))
        return cache

    def ours(self, index_url):
        cache = self.fresh_cache()
        env = os.environ | {"BUILD_IMAGES_CACHE": str(cache), "UV_DEFAULT_INDEX": index_url}
        # The builder, the compilers in the container, and the engine and registry.
        marks = ("-m\0builder", "\0/sources-", str(self.folder))
        with running_registry(self.folder / "ours") as host, largest_process(*marks) as peak:
            repository = Repository(f"{host}/ours")
            copy_image(self.system, repository)

            def build(cell):
                return timed(
                    quietly,
                    *PROGRAM,
                    "build",
                    "--only",
                    cell,
                    "--output",
                    f"{repository}:{cell}",
                    cwd=self.folder,
                    env=env,
                )

            before = cpu_seconds(self.folder / "ours")
            seconds = [build(self.cells[0])]
            spent = {name: now - before[name] for name, now in cpu_seconds(self.folder / "ours").items()}
            seconds += [build(cell) for cell in self.cells[1:]]
            stored = size_of(self.folder / "ours/data")
            report("build-images, one cell", f"{seconds[0]:.1f} s, largest process {peak[0]} MB")
            report("  CPU seconds", ", ".join(f"{name} {value:.0f}" for name, value in spent.items()))
            report("  nothing changed", f"{build(CELLS[0]):.2f} s")
            plain, sibling = (find_image(repository, cell, "amd64") for cell in CELLS[:2])
            extra = bytes_to_pull(plain, sibling)
            report("  another NCCL", f"{seconds[1]:.1f} s; a node with the first cell pulls {extra / sibling.size:.1%}")
            with self.adding("small", env):
                took = build(CELLS[0])
                sent = size_of(self.folder / "ours/data") - stored
                report("  one more small package", f"{took:.1f} s, {sent / 1e6:.0f} MB sent")
            for name, (files, size) in SHAPES.items():
                with self.adding(name, env), largest_process("-m\0builder") as peak:
                    build(CELLS[0])
                report(f"  one more package, {files:,} files of {size:,} bytes", f"builder {peak[0]} MB")
        shutil.rmtree(cache)
        return seconds, stored

    @contextmanager
    def adding(self, package, env):
        matrix = self.folder / "matrix.toml"
        saved = {path: path.read_bytes() for path in (matrix, *self.folder.glob("images/cells/*/*"))}
        matrix.write_text(matrix.read_text().replace('"numpy"', f'"numpy", "{package}"'))
        quietly(*PROGRAM, "lock", "--only", CELLS[0], cwd=self.folder, env=env)
        yield
        for path, content in saved.items():
            path.write_bytes(content)

    def peer(self, kind, index_url, cells, split):
        dockerfiles = [self.folder / "images/cells" / cell / "Dockerfile" for cell in cells]
        if split:
            for cell, path in zip(cells, dockerfiles, strict=True):
                path.with_suffix(".split").write_text(split_dockerfile(path.read_text(), self.locks[cell]))
            dockerfiles = [path.with_suffix(".split") for path in dockerfiles]
        home = self.folder / f"{kind.__name__}-{split}"
        with running_registry(home) as host:
            peer = kind(self.folder, index_url, f"{host}/peer")
            try:
                peer.prepare(dockerfiles[0])
                seconds = [timed(peer.build_and_push, *job) for job in zip(dockerfiles, cells, strict=True)]
            finally:
                peer.forget()
            stored = size_of(home / "data")
        return seconds, stored


def bytes_to_pull(held, wanted):
    """A node reuses a layer only when all below it match."""
    pairs = enumerate(zip(held.layers, wanted.layers, strict=True))
    shared = next(count for count, (one, other) in pairs if one != other)
    return sum(layer.blob.size for layer in wanted.layers[shared:])


def start_up(folder):
    pools = "".join(f'[pools.p{n}]\ngpu = "H100"\ndriver = "{535 + 5 * n}"\n' for n in range(20))
    torch, nccl = [f"2.14.{n}" for n in range(50)], [f"2.32.{n}" for n in range(10)]
    (folder / "large.toml").write_text(f'[[matrix]]\ntorch = {torch}\ncuda = "13.0"\nnccl = {nccl}\n{pools}')
    commands = {"--help": ["--help"], "plan, shipped matrix": ["plan", "-f", CHECKOUT / "matrix.toml"]}
    for name, arguments in (commands | {"plan, 500 cells × 20 pools": ["plan", "-f", folder / "large.toml"]}).items():
        report(name, f"{min(timed(quietly, *PROGRAM, *arguments) for _ in range(3)):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--peers", default="", metavar="TEXT", help="only the peers whose title contains TEXT")
    options = parser.parse_args()
    report("cores", cores())
    cache_dir().mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=cache_dir(), prefix="benchmark-") as name,
        private_daemon(Path(name, "engine")) as host,
    ):
        os.environ["DOCKER_HOST"] = host
        bench = Bench(Path(name), CELLS if options.full else CELLS[:2])
        bench.prepare()
        start_up(bench.folder)
        routes = [("BuildKit, generated Dockerfile", BuildKit, CELLS[:1], False)]
        if options.full:
            routes += [(f"{kind.__name__}, split Dockerfile", kind, CELLS, True) for kind in (BuildKit, Buildah)]
        with package_index(bench.folder / "index", digest=lambda path: bench.hashes[path.name]) as index_url:
            ours, stored = bench.ours(index_url)
            if options.full:
                report("build-images, four cells", f"{sum(ours):.1f} s, {stored / 1e9:.2f} GB stored")
            for title, kind, cells, split in (route for route in routes if options.peers in route[0]):
                theirs, stored = bench.peer(kind, index_url, cells, split)
                report(f"{title}, one cell", f"{theirs[0]:.1f} s, {theirs[0] / ours[0]:.1f}× ours")
                if split:
                    report(
                        f"{title}, four cells",
                        f"{sum(theirs):.1f} s, {sum(theirs) / sum(ours):.1f}× ours, {stored / 1e9:.2f} GB stored",
                    )


if __name__ == "__main__":
    main()
