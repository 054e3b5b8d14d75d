"""Starting a command in the sandbox, from the call of `build-images run` to its end. It fails if it is over a limit.

    python -m benchmarks.start          on the shipped torch 2.14.1 cell, which is built first if need be
    python -m benchmarks.start IMAGE    on any image that has python3

It unpacks into a cache of its own, beside the usual one, and needs 7 GB for that.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.bench import CELLS, CHECKOUT, PROGRAM, report
from builder.cache import cache_dir
from builder.parallel import cores

ROUNDS = 7
LIMIT_SECONDS, LIMIT_MB = 2, 500


def shipped_cell(folder):
    shutil.copy(CHECKOUT / "matrix.toml", folder)
    shutil.copytree(CHECKOUT / "images/cells", folder / "images/cells")
    built = subprocess.check_output([*PROGRAM, "build", "--locked", "--only", CELLS[0], "--json"], cwd=folder)
    return json.loads(built)["images"][0]["image"]


def start(image, cache):
    """The seconds, the CPU seconds, and the peak MB of the largest process."""
    command = [*PROGRAM, "run", image, "--engine", "sandbox", "--", "python3", "-c", "pass"]
    began = time.monotonic()
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | {"BUILD_IMAGES_CACHE": str(cache)})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The command failed in {image}.")
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image", nargs="?")
    options = parser.parse_args()
    report("cores", cores())
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir(), prefix="benchmark-") as name:
        image, cache = options.image or shipped_cell(Path(name)), Path(name, "cache")
        rows = {"nothing unpacked": start(image, cache)}
        shutil.rmtree(cache / "roots")
        os.sync()
        rows["layers unpacked, and merged for the first time"] = start(image, cache)
        rounds = [start(image, cache) for _ in range(ROUNDS)]
        rows[f"already unpacked, median of {ROUNDS}"] = ready = list(map(statistics.median, zip(*rounds, strict=True)))
    for title, (seconds, cpu_seconds, megabytes) in rows.items():
        report(title, f"{seconds:.2f} s, {cpu_seconds:.2f} CPU s, {megabytes:.0f} MB")
    is_within = ready[0] < LIMIT_SECONDS and all(row[2] <= LIMIT_MB for row in (*rows.values(), *rounds))
    print(f"{'within' if is_within else 'OVER'} the limits of {LIMIT_SECONDS} s and {LIMIT_MB} MB")
    return int(not is_within)


if __name__ == "__main__":
    sys.exit(main())
