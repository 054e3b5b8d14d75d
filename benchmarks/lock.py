"""Times `lock` of a 200-package stack against `uv pip compile`, with warm caches, and fails if it is over its limit.

python -m benchmarks.lock [--repeat N]
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import tomli_w
from uv import find_uv_bin

from benchmarks.audit import MEMORY_LIMIT_BYTES, Cost, measure
from builder.progress import human_size
from builder.wheels.lockfile import Lock

RATIO_LIMIT = 2
TORCH, CUDA = "2.14.1", "13.0"
# hydra-core, rouge-score and langdetect bring source packages whose own code must name their dependencies.
PACKAGES = """
    transformers datasets accelerate peft trl evaluate diffusers timm sentencepiece tiktoken einops lightning
    hydra-core rouge-score langdetect wandb tensorboard mlflow optuna ray[train] boto3 s3fs librosa scikit-learn
    seaborn fastapi uvicorn ipython pytest polars webdataset
"""


def main() -> int:
    parser = argparse.ArgumentParser(description="Time `lock` against `uv pip compile`.")
    parser.add_argument("--repeat", type=int, default=5, help="how many runs of each to take the median of")
    arguments = parser.parse_args()
    # pip's settings would give only one side more indexes.
    env = {"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": ""}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        requirements, matrix = folder / "requirements.txt", folder / "matrix.toml"
        requirements.write_text("\n".join([f"torch=={TORCH}", *PACKAGES.split()]))
        image = {"apt": ["git"], "requirements": [requirements.name]}
        matrix.write_text(tomli_w.dumps({"image": image, "matrix": [{"torch": TORCH, "cuda": CUDA}]}))
        target = ("--python-version", "3.11.2", "--python-platform", "x86_64-manylinux_2_36")

        def both(*options: str) -> tuple[Cost, Cost]:
            shutil.rmtree(folder / "images", ignore_errors=True)
            ours = measure([sys.executable, "-m", "builder", "lock", "-f", str(matrix), *options], env)
            return ours, measure([find_uv_bin(), "pip", "compile", str(requirements), *target, *options], env)

        first, _ = both()
        lock = Lock.read(next(folder.glob("images/cells/*/lock.json")))
        print(f"{len(lock.versions)} packages, {len(lock.sources)} of them from source")
        print(f"The first lock, which warms the caches: {first.seconds:.1f} s, {human_size(first.peak_bytes)}")
        # Where the index is slow, waiting for it hides what `lock` adds. Offline, nothing does.
        routes = {"With the index": (), "Offline": ("--offline",)}
        held = [report(title, [both(*options) for _ in range(arguments.repeat)]) for title, options in routes.items()]
    return int(not all(held))


def report(title: str, runs: list[tuple[Cost, Cost]]) -> bool:
    ours, theirs = (statistics.median(cost.seconds for cost in side) for side in zip(*runs, strict=True))
    peak = max(cost.peak_bytes for cost, _ in runs)
    print(
        f"{title}: lock {ours:.2f} s, uv {theirs:.2f} s, {ours / theirs:.1f}x (limit {RATIO_LIMIT}x); "
        f"{human_size(peak)} (limit {human_size(MEMORY_LIMIT_BYTES)})"
    )
    return ours <= RATIO_LIMIT * theirs and peak <= MEMORY_LIMIT_BYTES


if __name__ == "__main__":
    sys.exit(main())
