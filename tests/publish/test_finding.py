"""Which image to use on a pool, asked from an empty folder."""

import pytest

from builder.oci.layout import Layout
from builder.oci.reference import parse_reference
from builder.transports import open_store
from tests.support.projects import CELL
from tests.support.results import H100

G5 = {"gpu": "A10G", "driver": "580.95.05"}
POOLS = {"g5": G5, "p5": {"gpu": "H100", "driver": "580.95.05"}}


@pytest.fixture
def release(cli, shop):
    shop.project.write(pools=POOLS)

    def release(version, *options, files=None, **run):
        image = shop.build(version, files=files)
        shop.test(image, **run)
        cli("publish", *options)
        return image

    return release


@pytest.fixture
def elsewhere(cli, tmp_path, monkeypatch):
    """Runs a command in an empty folder."""

    def run(*arguments, **options):
        (tmp_path / "empty").mkdir(exist_ok=True)
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / "empty")
            return cli(*arguments, **options)

    return run


@pytest.fixture
def dist(tmp_path):
    return f"oci:{tmp_path}/dist"


def digests(rows):
    return [row["digest"] for row in rows]


def test_the_images_that_stand_come_newest_first_and_no_layer_is_read(release, elsewhere, dist, tmp_path):
    first, second, other = release("1"), release("2"), release("3", "--allow-narrowing", gpu=H100)
    for blob in (blob for image in (first, second, other) for blob in image.manifest.layers):
        Layout(tmp_path / "dist").path_of(blob.digest).unlink(missing_ok=True)
    found = elsewhere("verify", dist, "--pool", "g5", "--json").json
    assert digests(found["images"]) == [second.digest, first.digest]
    assert found["pick"] == found["image"] == f"{dist}@{second.digest}" and found["validated"]
    assert f"{CELL}-g5" in found["images"][0]["tags"]
    assert found["images"][0]["published"] > found["images"][1]["published"]
    assert digests(found["passed_over"]) == [other.digest]
    text = elsewhere("verify", dist, "--pool", "g5").out
    assert f"build-images run {dist}@{second.digest}" in text and found["images"][0]["published"][:10] in text
    assert elsewhere("verify", dist, "--pool", "p5", "--json").json["pick"].endswith(other.digest)
    survey = elsewhere("verify", dist, "--driver", "580.95.05").out
    assert sorted((first, second, other), key=lambda it: survey.index(it.descriptor.hex[:12])) == [other, second, first]


def test_no_image_for_the_pool_is_a_failure_with_its_reason(release, elsewhere, dist):
    release("1"), release("2")
    refused = elsewhere("verify", dist, "--pool", "p5", expect=1)
    assert "no run on H100" in refused.out and "is validated for p5" in refused.err
    assert elsewhere("verify", dist, "--pool", "p5", "--json", expect=1).json["pick"] is None
    assert "Did you mean 'g5'" in elsewhere("verify", dist, "--pool", "g55", expect=1).err
    assert "has no tags" in elsewhere("verify", "oci:nothing", "--pool", "g5", expect=2).err


def test_after_a_rollback_the_pick_is_the_image_that_has_the_tag(cli, release, elsewhere, dist):
    old, new = release("1"), release("2")
    cli("publish", f"{dist}@{old.digest}")
    found = elsewhere("verify", dist, "--pool", "g5", "--json").json
    assert digests(found["images"]) == [new.digest, old.digest] and found["pick"].endswith(old.digest)


def test_an_image_for_the_pools_former_driver_does_not_stand(shop, release, elsewhere, dist):
    old = release("1")
    shop.project.write(pools={"g5": G5 | {"driver": "595.45.04", "launcher": "enroot", "accept_docker": True}})
    new = release("2", "--allow-narrowing", driver="595.45.04")
    found = elsewhere("verify", dist, "--pool", "g5", "--json").json
    assert digests(found["images"]) == [new.digest] and digests(found["passed_over"]) == [old.digest]
    assert found["pull"] == f"build-images export {dist}@{new.digest} --format sqsh"


def test_in_a_registry_the_name_alone_still_means_its_latest_tag(shop, release, elsewhere, registry):
    name = f"{registry}/train"
    shop.project.write(pools=POOLS, publish={"repository": name})
    on_g5, on_p5 = release("1"), release("2", "--allow-narrowing", gpu=H100)
    assert f"docker pull {name}@{on_g5.digest}" in elsewhere("verify", name, "--pool", "g5").out
    open_store(parse_reference(name)).put_manifest(on_p5.manifest_bytes, "latest")
    found = elsewhere("verify", name, "--pool", "g5", "--json", expect=1).json
    assert found["image"].endswith(on_p5.digest) and found["pick"].endswith(on_g5.digest)
