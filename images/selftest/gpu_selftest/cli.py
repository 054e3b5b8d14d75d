"""The command line."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from gpu_selftest.catalogue import BY_NAME
from gpu_selftest.example import run_example
from gpu_selftest.launchers import find_task
from gpu_selftest.options import NETWORK_NAMES, Options, UsageError
from gpu_selftest.report import print_result, progress
from gpu_selftest.result import Result
from gpu_selftest.supervisor.task import run_task


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["example"]:
        return run_example(argv[1:])
    parser = _parser()
    args = parser.parse_args(argv)
    if args.adapters and not args.network:
        parser.error("--adapters needs --network")
    options = Options(
        cpu=args.cpu,
        deadline=args.deadline,
        checks=args.only or list(BY_NAME),
        expect_nccl=args.expect_nccl,
        min_busbw=args.min_busbw,
        network=args.network,
        adapters=args.adapters,
        imports=args.imports,
        commands=args.commands,
        packages=args.packages,
        skip_imports=args.skip_imports,
        keep_network=args.keep_network,
    )
    try:
        task = find_task(os.environ, args.nodes)
    except UsageError as error:
        parser.error(str(error))
    output = args.output if task.index == 0 else None
    if output and (output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK)):
        parser.error(f"cannot write {output}")

    def publish(result: Result) -> None:
        print_result(result)
        if output:
            output.write_text(json.dumps(result.to_json(), indent=2) + "\n")

    try:
        return run_task(task, options, publish)
    except (OSError, KeyboardInterrupt) as error:
        progress(str(error) or "interrupted")
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpu-selftest",
        description="Test that this image can train on these GPUs. Run it alone, or under torchrun, "
        "srun, mpirun or a Kubernetes Indexed Job. `gpu-selftest example` is a training program to start from.",
        epilog="Exit status: 0 passed, 1 failed, 2 wrong call, 3 a node is at fault.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--cpu", action="store_true", help="use gloo ranks on the CPU instead of GPUs")
    add(
        "--deadline",
        type=_positive,
        default=1200.0,
        metavar="SECONDS",
        help="limit for the whole run (default: %(default).0f)",
    )
    add("--only", action="append", choices=list(BY_NAME), metavar="CHECK", help="run only: %(choices)s")
    add(
        "--expect-nccl",
        type=_nccl_release,
        default=os.environ.get("BUILD_IMAGES_NCCL_VERSION") or None,
        metavar="VERSION",
        help="the NCCL that must be loaded (default: $BUILD_IMAGES_NCCL_VERSION)",
    )
    add("--min-busbw", type=_positive, metavar="GB_PER_S", help="lowest all-reduce bus bandwidth that passes")
    add("--network", choices=list(NETWORK_NAMES), help="traffic between nodes must use this network")
    add("--efa", dest="network", action="store_const", const="efa", help="the same as --network efa")
    add("--adapters", type=_count, metavar="N", help="NCCL must find this many adapters of that network in each node")
    add("--keep-network", action="store_true", help="use the image's network settings even on one machine")
    add("--package", dest="packages", action="append", default=[], metavar="NAME", help="import its modules")
    add("--skip-import", dest="skip_imports", action="append", default=[], metavar="NAME", help="of --package")
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="must be importable")
    add("--command", dest="commands", action="append", default=[], metavar="SHELL_TEXT", help="must exit 0")
    add("--nodes", type=_count, metavar="N", help="this is one of the N pods of a Kubernetes Indexed Job")
    add("--output", type=Path, metavar="FILE", help="also write the result to FILE, as JSON")
    return parser


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number below 1e9")
    return number


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _nccl_release(text: str) -> str:
    # Packages add suffixes (`2.18.5-1`, `2.27.5.post1`) that the library does not report.
    release = re.match(r"\d+\.\d+\.\d+", text)
    if not release:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version such as 2.27.5")
    return release[0]
