"""What a small change costs once a cell is built, how memory grows with a wheel, and how soon the commands start.

    python -m benchmarks.changes

Run it as root on an idle machine with 20 GB free.
It starts its own engine and registry, so stop any other Docker first.
"""

import os
from contextlib import contextmanager

from benchmarks.bench import CELL, CHECKOUT, PROGRAM, SIBLING, Bench, largest_process, report, size_of, timed, workplace
from benchmarks.peers import quietly
from builder.engine.docker.private import private_daemon
from builder.oci.image import copy_image
from builder.oci.registry.repository import Repository
from tests.support.registry import running_registry

# Made-up wheels, as (files, bytes in each), to show how memory grows with either.
SHAPES = {"usual": (10_000, 10_000), "larger": (10_000, 100_000), "longer": (100_000, 1_000)}


def changes(bench, index_url):
    env = os.environ | {"BUILD_IMAGES_CACHE": str(bench.fresh_cache()), "UV_DEFAULT_INDEX": index_url}
    with running_registry(bench.folder / "ours") as host:
        copy_image(bench.system, repository := Repository(f"{host}/ours"))

        quietly(*PROGRAM, "run", f"{repository}@{bench.system.digest}", "--", "true", env=env)

        def build(cell):
            command = (*PROGRAM, "build", "--only", cell, "--output", f"{repository}:{cell}")
            return timed(quietly, *command, cwd=bench.folder, env=env)

        report("one cell", f"{build(CELL):.1f} s")
        report("another NCCL", f"{build(SIBLING):.1f} s")
        report("nothing changed", f"{build(CELL):.2f} s")
        stored = size_of(bench.folder / "ours/data")
        with adding(bench.folder, "small", env):
            took, sent = build(CELL), size_of(bench.folder / "ours/data") - stored
            report("one more small package", f"{took:.1f} s, {sent / 1e6:.0f} MB sent")
        for name, (files, size) in SHAPES.items():
            with adding(bench.folder, name, env), largest_process("-m\0builder") as peak:
                build(CELL)
            report(f"one more package, {files:,} files of {size:,} bytes", f"builder {peak[0]} MB")


@contextmanager
def adding(folder, package, env):
    matrix = folder / "matrix.toml"
    saved = {path: path.read_bytes() for path in (matrix, *folder.glob("images/cells/*/*"))}
    matrix.write_text(matrix.read_text().replace('"numpy"', f'"numpy", "{package}"'))
    quietly(*PROGRAM, "lock", "--only", CELL, cwd=folder, env=env)
    yield
    for path, content in saved.items():
        path.write_bytes(content)


def start_up(folder):
    pools = "".join(f'[pools.p{n}]\ngpu = "H100"\ndriver = "{535 + 5 * n}"\n' for n in range(20))
    torch, nccl = [f"2.14.{n}" for n in range(50)], [f"2.32.{n}" for n in range(10)]
    (folder / "large.toml").write_text(f'[[matrix]]\ntorch = {torch}\ncuda = "13.0"\nnccl = {nccl}\n{pools}')
    commands = {"--help": ["--help"], "plan, shipped matrix": ["plan", "-f", CHECKOUT / "matrix.toml"]}
    for name, arguments in (commands | {"plan, 500 cells × 20 pools": ["plan", "-f", folder / "large.toml"]}).items():
        report(name, f"{min(timed(quietly, *PROGRAM, *arguments) for _ in range(3)):.2f} s")


def main():
    with workplace() as folder, private_daemon(folder / "engine") as host:
        os.environ["DOCKER_HOST"] = host
        bench = Bench(folder)
        bench.prepare({"small": (1, 1), **SHAPES})
        start_up(folder)
        with bench.index() as index_url:
            changes(bench, index_url)


if __name__ == "__main__":
    main()
