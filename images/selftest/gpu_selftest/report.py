"""Prints progress and a table for people on stderr, and one line for programs on stdout."""

from __future__ import annotations

import json
import signal
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

from gpu_selftest.result import Result, Run

RESULT_PREFIX = "GPU-SELFTEST-RESULT "
_MOST_NODES_NAMED = 6


def progress(message: str) -> None:
    print(f"gpu-selftest: {message}", file=sys.stderr, flush=True)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def name_nodes(nodes: Iterable[str]) -> str:
    """`gpu-7`, or `gpu-7, gpu-9`. A long list ends with a count."""
    names = sorted(set(nodes))
    rest = len(names) - _MOST_NODES_NAMED
    return ", ".join(names[:_MOST_NODES_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"


def print_result(result: Result) -> None:
    verdict = "PASSED" if result.passed else "FAILED"
    lines = [line for run in result.runs for line in _table(run)]
    lines.append(f"\n{verdict}: level {result.level}, started by {result.started_by}, {result.seconds:.1f} s")
    print("\n".join(lines), file=sys.stderr, flush=True)
    # One write, so that a launcher that merges many streams keeps the line whole.
    sys.stdout.write(f"{RESULT_PREFIX}{json.dumps(result.to_json())}\n")
    sys.stdout.flush()


def _table(run: Run) -> Iterator[str]:
    kinds = Counter(f"{r.gpu.name} (driver {r.driver})" if r.gpu else "no GPU" for r in run.ranks)
    ranks = ", ".join(f"{count} with {kind}" for kind, count in kinds.items()) or "none started"
    yield f"\n{run.device} ranks: {len(run.ranks) if run.device == 'cpu' else ranks}"
    yield from (f"  Note: {note}." for note in run.notes)
    for check in run.checks:
        outcome = check.outcome
        rule = f"[{outcome.rule}] " if outcome.rule else ""
        yield f"  {check.name:<12}{outcome.status:<15}{check.seconds:6.1f} s  {rule}{outcome.detail}"
    for check in run.checks:
        for heading, text in (check.outcome.data.get("output", {}) | check.outcome.data.get("stacks", {})).items():
            yield f"\n{check.name}, {heading}:\n{textwrap.indent(text.rstrip(), '  ')}"
