"""`gpu-selftest example`: runs the training program in `reference/`, or copies it out to be edited."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

_PROGRAM = "gpu-selftest example"
_PACKAGE = "gpu_selftest.reference"


def run_example(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(_PROGRAM, add_help=False, allow_abbrev=False)
    parser.add_argument("--copy-to", type=Path, metavar="FOLDER")
    args, for_training = parser.parse_known_args(argv)
    if args.copy_to is None:
        from gpu_selftest.reference.train import main

        main(for_training, f"{_PROGRAM} [--copy-to FOLDER]")
        return 0
    if for_training:
        parser.error(f"--copy-to trains nothing, so it does not take {for_training[0]}")
    try:
        _copy_sources(args.copy_to)
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}")
    print(f"Start it with: torchrun --nproc-per-node=gpu {args.copy_to / 'train.py'}")
    return 0


def _copy_sources(folder: Path) -> None:
    """The copies import each other as neighbours, so they need nothing of the self-test."""
    sources = {
        folder / file.name: file.read_text("utf-8").replace(f"from {_PACKAGE}.", "from ")
        for file in resources.files(_PACKAGE).iterdir()
        if file.name.endswith(".py") and file.name != "__init__.py"
    }
    for path in filter(Path.exists, sources):
        raise FileExistsError(0, "it exists already", str(path))
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in sources.items():
        path.write_text(text, "utf-8")
