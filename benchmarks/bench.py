"""What the benchmarks of building share: clocks and meters, and two real cells with their wheels on disk."""

import os
import shutil
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import tomli_w

from benchmarks.peers import SYSTEM, split_dockerfile
from builder import toml
from builder.build import Builder
from builder.cache import cache_dir
from builder.engine.choice import open_docker
from builder.files import file_sha256
from builder.matrix.model import load_matrix
from builder.matrix.recipe import recipe_of
from builder.oci.image import copy_image
from builder.oci.layout import Layout
from builder.oci.reference import parse_reference
from builder.parallel import TRANSFERS, cores, thread_pool
from builder.transports import write_image
from builder.wheels.fetch import cached_wheel, missing_wheels
from builder.wheels.lockfile import current_lock
from builder.wheels.supply import Supply
from tests.support.servers import package_index
from tests.support.wheels import make_wheel, repack_installed

CHECKOUT = Path(__file__).parent.parent
CELLS = CELL, SIBLING = "torch2.14.1-cu130-py311", "torch2.14.1-cu130-py311-nccl2.32.3"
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


@contextmanager
def workplace():
    """A folder beside the usual cache, so that hard links reach from one to the other."""
    report("cores", cores())
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir(), prefix="benchmark-") as name:
        yield Path(name)


class Bench:
    def __init__(self, folder, source=CHECKOUT):
        self.folder = folder
        shutil.copy(source / "matrix.toml", folder)
        shutil.copytree(source / "images/cells", folder / "images/cells")
        self.matrix = load_matrix(folder / "matrix.toml").select(CELLS)
        self.locks = {cell.name: current_lock(self.matrix.workspace, recipe_of(cell)) for cell in self.matrix.cells}
        self.hashes = {}

    def prepare(self, made_up=None):
        """Untimed: the wheels and the system image, kept in the usual cache for the next run.

        `made_up` names more wheels for the index, each with its number of files and their size.
        """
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
        for name, (files, size) in (made_up or {}).items():
            content = b"x" * size
            make_wheel(self.folder / "index", name, "1.0", {f"{name}/{n}.txt": content for n in range(files)})
        for extra in (path for path in (self.folder / "index").iterdir() if path.name not in self.hashes):
            self.hashes[extra.name] = file_sha256(extra)
        with open_docker() as engine:
            self.system = Builder(self.matrix, engine, locked=True).build_system(cell).image
        write_image(self.system, parse_reference(f"docker-archive:{self.folder}/system.tar:{SYSTEM}"))

    def compress_with(self, compression):
        settings = toml.loads((self.folder / "matrix.toml").read_text())
        settings["image"]["compression"] = compression
        (self.folder / "matrix.toml").write_text(tomli_w.dumps(settings))

    def index(self):
        return package_index(self.folder / "index", digest=lambda path: self.hashes[path.name])

    def split_dockerfile(self, cell):
        path = self.folder / "images/cells" / cell / "Dockerfile"
        path.with_suffix(".split").write_text(split_dockerfile(path.read_text(), self.locks[cell]))
        return path.with_suffix(".split")

    def fresh_cache(self):
        """It has the wheels and what making the system image leaves, and no layer of a cell."""
        cache = self.folder / "cache"
        for name in ("downloads", "memos/system", "memos/layer-contents"):
            shutil.copytree(cache_dir() / name, cache / name, copy_function=os.link)
        copy_image(self.system, Layout(cache / "store"))
        return cache


def bytes_to_pull(held, wanted):
    """A node reuses a layer only when all below it match."""
    pairs = enumerate(zip(held.layers, wanted.layers, strict=True))
    shared = next(count for count, (one, other) in pairs if one != other)
    return sum(layer.blob.size for layer in wanted.layers[shared:])
