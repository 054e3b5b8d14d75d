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

from benchmarks.audit import MEMORY_LIMIT_BYTES, measure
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
        ours, theirs = [], []
        for _ in range(1 + arguments.repeat):
            shutil.rmtree(folder / "images", ignore_errors=True)
            ours.append(measure([sys.executable, "-m", "builder", "lock", "-f", str(matrix)], env))
            theirs.append(measure([find_uv_bin(), "pip", "compile", str(requirements), *target], env))
        lock = Lock.read(next(folder.glob("images/cells/*/lock.json")))
    # The first run of each only warms its cache.
    seconds, peer = (statistics.median(cost.seconds for cost in costs[1:]) for costs in (ours, theirs))
    peak = max(cost.peak_bytes for cost in ours[1:])
    print(f"{len(lock.versions)} packages, {len(lock.sources)} of them from source")
    print(f"lock: {seconds:.2f} s, {human_size(peak)} (limit {human_size(MEMORY_LIMIT_BYTES)})")
    print(f"the first lock: {ours[0].seconds:.1f} s, {human_size(ours[0].peak_bytes)}")
    print(f"uv pip compile: {peer:.2f} s, so lock takes {seconds / peer:.1f}x (limit {RATIO_LIMIT}x)")
    return int(seconds > RATIO_LIMIT * peer or peak > MEMORY_LIMIT_BYTES)


if __name__ == "__main__":
    sys.exit(main())
