"""Times the judge on a long history, and `verify` on a layout with many tags. Fails if it misses a limit.

python -m benchmarks.gate [--runs N] [--tags N]

Each is timed at its size and at a tenth of it. The runs are copies of real results from an H100 and an H200.
"""

import argparse
import io
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from datetime import datetime, timedelta, timezone
from pathlib import Path

from builder.cli import main as build_images
from builder.evidence.record import Evidence
from builder.judge.facts import AuditFindings, Facts, NodeFindings
from builder.judge.standing import standing_of
from builder.matrix.config import Config
from builder.matrix.model import matrix_from
from builder.matrix.policy import policy_of
from builder.oci.image import ImageConfig, make_image
from builder.oci.layout import LAYOUT_MARKER, Layout
from builder.oci.manifest import Descriptor, Index, media_type_of
from builder.oci.referrers import attach
from builder.publish.attestation import STATEMENT_MEDIA_TYPE, Attestation, PublishedPolicy
from builder.rules.verdict import Stack

SECONDS_FOR_10_000_RUNS = 2
SECONDS_FOR_2_000_TAGS = 10
# Ten times the input may cost this many times as much, which leaves room for noise.
MOST_GROWTH = 15

RESULTS = Path(__file__).parents[1] / "tests/released/0.1.0/results"
START = datetime.now(timezone.utc) - timedelta(days=1000)
STACK = Stack("2.11.0", "13.0", kernels=("sm_90",))
POOLS = {gpu.lower(): {"gpu": gpu, "driver": ["580.178.04", "595.45.04"]} for gpu in ("H100", "H200")}
POLICY = policy_of(matrix_from(Config.model_validate({"pools": POOLS})))
AUDIT = AuditFindings(on_nodes=tuple(NodeFindings(node=node, findings=()) for node in POLICY.nodes))


def stored_runs(digest: str, count: int) -> list[str]:
    """They pass and fail at random, on two GPUs. Each follows the last, as in one work folder."""
    results = [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))]
    chance, texts, follows = random.Random(count), [], []
    for number in range(count):
        run = {
            "schema": 1,
            "digest": digest,
            "identified_by": "the benchmark",
            "finished": (START + timedelta(minutes=10 * number)).isoformat(),
            "launcher": "docker",
            "gpu_access": "--gpus",
            "result": chance.choice(results),
            "follows": follows,
        }
        texts.append(json.dumps(run))
        follows = [Evidence.from_json(run, "A run").id]
    return texts


def time_judging(count: int) -> float:
    """It includes hashing each run and working out whether it passed, but not reading it."""
    digest = "sha256:" + "0" * 64
    runs = [Evidence.parse(text, "A run") for text in stored_runs(digest, count)]
    started = time.perf_counter()
    standing = standing_of(Facts("image", digest, STACK, AUDIT), runs, POLICY, datetime.now(timezone.utc))
    assert standing.all_targets and (standing.remedies or not standing.refusals(cpu=False))
    return time.perf_counter() - started


class FillingLayout(Layout):
    """It writes its index once, at the end, so that making the input does not take longer than reading it."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.tagged: dict[str, Descriptor] = {}

    def put_manifest(self, content: bytes, tag: str | None = None) -> None:
        entry = self.add_blob([content], media_type_of(content))
        if tag:
            self.tagged[tag] = entry.model_copy(update={"annotations": {"org.opencontainers.image.ref.name": tag}})

    def get_manifest(self, tag_or_digest: str) -> bytes | None:
        entry = self.tagged.get(tag_or_digest)
        return super().get_manifest(entry.digest if entry else tag_or_digest)

    def finish(self) -> None:
        (self.root / "oci-layout").write_bytes(LAYOUT_MARKER)
        (self.root / "index.json").write_bytes(Index(manifests=tuple(self.tagged.values())).to_bytes())


def time_verifying(count: int) -> float:
    """Each tag names an image of its own, which is the slowest case."""
    with tempfile.TemporaryDirectory() as folder:
        layout = FillingLayout(Path(folder))
        for number in range(count):
            image = make_image(layout, ImageConfig().with_env({"NUMBER": str(number)}), [])
            attestation = Attestation(
                sequence=1,
                fields={"cell": "cell"},
                signed=False,
                stack=STACK,
                findings=(),
                targets=(),
                evidence=tuple(Evidence.parse(text, "A run") for text in stored_runs(image.digest, 1)),
                audit=AUDIT,
                policy=PublishedPolicy(places=POLICY.places_by_branch),
            )
            attach(layout, image, STATEMENT_MEDIA_TYPE, attestation.statement("cell", image.digest), pinned=True)
            layout.put_manifest(image.manifest_bytes, f"cell-{number}")
        layout.finish()
        started = time.perf_counter()
        with redirect_stdout(io.StringIO()) as printed:
            build_images(["verify", f"oci:{folder}", "--driver", "580.178.04", "--gpu", "H100", "--json"])
        seconds = time.perf_counter() - started
    rows = json.loads(printed.getvalue())["tags"]
    assert len(rows) == count and not any(row["state"] == "unknown" for row in rows)
    return seconds


def meets_limits(what: str, measure: Callable[[int], float], count: int, limit: float) -> bool:
    measure(10)
    tenth, whole = measure(count // 10), measure(count)
    print(
        f"{what}: {count // 10:,} in {tenth:.2f} s, {count:,} in {whole:.2f} s (limit {limit:g}), {whole / tenth:.1f}x"
    )
    return whole <= limit and whole / tenth <= MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--tags", type=int, default=2_000)
    asked = parser.parse_args()
    results = [
        meets_limits("Runs judged", time_judging, asked.runs, SECONDS_FOR_10_000_RUNS * asked.runs / 10_000),
        meets_limits("Tags verified", time_verifying, asked.tags, SECONDS_FOR_2_000_TAGS * asked.tags / 2_000),
    ]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
