"""How an image's history grows, and what survives a race or a loss."""

import json
import shutil
from contextlib import nullcontext
from datetime import datetime, timezone

import pytest

from builder.evidence.subjects import named_subject
from builder.oci.layout import Layout
from builder.oci.reference import parse_reference
from builder.oci.referrers import attach
from builder.oci.registry.repository import Repository
from builder.publish import assessment, attesting, publisher
from builder.publish.attestation import STATEMENT_MEDIA_TYPE, Attestation, attached
from builder.rules.findings import finding
from builder.transports import open_store
from tests.publish.runs import H200, R580, failed, passed
from tests.support.projects import CELL

POOLS = {"p": {"gpu": "H100", "driver": R580}}
TAG = f"oci:dist:{CELL}"


@pytest.fixture
def image(cli, shop):
    shop.project.write(pools=POOLS)
    image = shop.build()
    shop.keep(passed(0, digest=image.digest))
    cli("publish")
    return image


@pytest.fixture
def dist(shop):
    return Layout(shop.project.folder / "dist")


def forget_runs(shop):
    shutil.rmtree(shop.project.folder / ".build-images/evidence")


def test_each_run_is_attached_once(cli, shop, image, dist):
    for minute in range(10, 60, 10):
        shop.keep(passed(minute, gpus=8, nodes=64, digest=image.digest))
        cli("publish")
    cli("publish")
    stored = attached(dist, image.digest)
    assert [len(attestation.runs) for attestation in stored] == [1] * 6
    sizes = [len(json.dumps(attestation.to_json())) for attestation in stored[1:]]
    assert max(sizes) < 1.01 * min(sizes)


def test_a_long_history_is_attached_in_parts_with_its_failures_first(cli, shop, image, dist, monkeypatch):
    monkeypatch.setattr(attesting, "_MOST_BYTES_OF_RUNS", 1)
    for run in (passed(10, digest=image.digest), failed(20, gpu=H200, digest=image.digest)):
        shop.keep(run)
    cli("publish", expect=1)
    assert [[run.passed for run in it.runs] for it in attached(dist, image.digest)] == [[True], [False], [True]]
    forget_runs(shop)
    assert len(cli("verify", TAG, "--pool", "p", "--json").json["passes"]) == 2


@pytest.mark.parametrize("is_killed", [False, True])
def test_two_publishers_that_race_lose_no_failure(cli, shop, registry, monkeypatch, is_killed):
    """The first has read the list and is about to write it when the second publishes a failure."""
    name = f"{registry}/raced"
    shop.project.write(pools=POOLS, publish={"repository": name})
    image, put, waiting = shop.build(), Repository.put_manifest, [True]
    shop.keep(passed(0, digest=image.digest))
    cli("publish")
    failure, fallback = failed(20, digest=image.digest), image.digest.replace(":", "-")

    def publish():
        matrix = shop.project.matrix
        return publisher.Publisher(matrix, parse_reference(name)).publish(named_subject(matrix, CELL))

    def overtaken(store, content, tag=None):
        is_the_moment = tag == fallback and waiting and waiting.pop()
        if is_the_moment:
            forget_runs(shop)
            shop.keep(failure)
            publish()
            forget_runs(shop)
        put(store, content, tag)
        if is_the_moment and is_killed:
            raise InterruptedError

    # They are on two machines, so they share no lock.
    monkeypatch.setattr(publisher, "taking_turns", lambda repository: nullcontext())
    monkeypatch.setattr(Repository, "put_manifest", overtaken)
    shop.keep(passed(10, digest=image.digest))
    with pytest.raises(InterruptedError) if is_killed else nullcontext():
        publish()
    assert not waiting and "p@580 failed" in cli("verify", f"{name}:{CELL}", "--pool", "p", expect=1).err
    listed = json.loads(open_store(parse_reference(name)).get_manifest(fallback))["manifests"]
    assert sum(entry["artifactType"] == STATEMENT_MEDIA_TYPE for entry in listed) == (2 if is_killed else 3)


def test_a_lost_attachment_voids_earlier_passes_until_a_new_one_is_published(cli, shop, image, dist):
    before = set(dist.tags())
    shop.keep(failed(10, digest=image.digest))
    cli("publish", expect=1)
    [pin] = set(dist.tags()) - before
    shop.keep(passed(20, gpu=H200, digest=image.digest))
    cli("publish", expect=1)
    forget_runs(shop)
    next(dist.root.glob(f"blobs/sha256/{pin[-16:]}*")).unlink()
    for command in (("verify", TAG), ("verify", TAG, "--pool", "p"), ("publish",)):
        assert "an attachment of this image is lost" in cli(*command, expect=1).out
    assert "is lost" in cli("report", "--json").json["cells"][0]["refusals"][0]
    shop.keep(passed(30, digest=image.digest))
    cli("publish")
    forget_runs(shop)
    assert len(cli("verify", TAG, "--pool", "p", "--json").json["passes"]) == 1


def test_the_first_release_is_shown_nothing_that_it_would_count_wrongly(cli, shop, image, dist):
    """It reads `evidence` by the clocks alone, takes `blocked` targets as they are, and heeds errors."""
    failure, easier = failed(10, gpus=8, digest=image.digest), passed(20, gpus=2, digest=image.digest)
    ahead = passed(999 * 525_600, gpu=H200, digest=image.digest)
    for run in (failure, easier, ahead):
        shop.keep(run)
    cli("publish", expect=1)
    latest = attached(dist, image.digest)[-1]
    assert (latest.evidence, latest.set_aside, latest.targets[0].state) == ((failure,), (easier, ahead), "failed")
    shop.keep(failed(-10, digest=image.digest))
    cli("publish", expect=1)
    assert attached(dist, image.digest)[-1].targets[0].state == "blocked"
    shop.project.write(pools=POOLS, publish={"veto": ["false"]})
    shop.keep(passed(60, gpus=8, after=[failure], gpu=H200, digest=image.digest))
    cli("publish", expect=1)
    assert attached(dist, image.digest)[-1].findings[0].severity == "error"


def test_a_waiver_that_the_first_release_applied_expires_too(cli, shop, dist, monkeypatch):
    image = shop.build()
    waived = finding("cpu-torch", "It has no CUDA. Waived until 2999-01-01: it runs", severity="info")
    runs = (passed(0, digest=image.digest),)
    old = Attestation(
        sequence=1, fields={"cell": CELL}, signed=False, stack=None, findings=(waived,), targets=(), evidence=runs
    )
    dist.put_manifest(image.manifest_bytes, CELL)
    attach(dist, image, STATEMENT_MEDIA_TYPE, old.statement(CELL, image.digest))
    (shop.project.folder / "matrix.toml").unlink()
    assert cli("verify", TAG, "--json").json["findings"] == [waived.model_dump()]
    monkeypatch.setattr(assessment, "now", lambda: datetime(2999, 1, 2, tzinfo=timezone.utc))
    assert "Its waiver expired on 2999-01-01" in cli("verify", TAG, expect=1).err
