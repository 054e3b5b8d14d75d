"""Which image to use on a pool, what is in it and what changed, asked from an empty folder."""

import json

from builder.oci.reference import parse_reference
from builder.oci.referrers import attach
from builder.publish.sbom import SBOM_MEDIA_TYPE
from builder.transports import open_store, write_image
from tests.publish.finding import COMMIT, G5, POOLS, delete_layers, holding
from tests.support.projects import CELL
from tests.support.results import H100

PATCHED = "3.0.17-1~deb12u2"
THE_PATCH = [{"name": "deb/debian/openssl", "old": "3.0.15-1~deb12u1", "new": PATCHED}]


def digests(rows):
    return [row["digest"] for row in rows]


def test_the_images_that_stand_come_newest_first_and_no_layer_is_read(release, elsewhere, dist, tmp_path):
    first, second, other = release("1"), release("2"), release("3", "--allow-narrowing", gpu=H100)
    delete_layers(tmp_path / "dist", first, second, other)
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
    assert "pass --pool or --driver" in elsewhere("verify", dist, expect=2).err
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
    picks = elsewhere("report", "--repository", name, "--json").json["picks"]
    assert [pick["pull"] for pick in picks] == [f"docker pull {name}@{image.digest}" for image in (on_g5, on_p5)]


def test_a_pool_that_moved_to_an_untested_driver_has_no_pick(cli, shop, release, elsewhere, dist):
    old, _ = release("1"), release("2")
    shop.project.write(pools={"g5": G5 | {"driver": "595.45.04"}})
    cli("publish", expect=None)
    assert "driver 595.45.04" in elsewhere("verify", dist, "--pool", "g5", expect=1).out
    elsewhere("publish", f"{dist}@{old.digest}", "--repository", dist, expect=None)
    assert elsewhere("verify", dist, "--pool", "g5", "--json", expect=1).json["pick"] is None


def test_the_commit_a_withdrawal_and_a_rollback_are_shown(cli, release, elsewhere, dist):
    good, bad = release("1", origin={"commit": COMMIT, "is_clean": False}), release("2")
    cli("publish", f"{dist}@{bad.digest}", "--withdraw", "it leaks a key")
    text = elsewhere("verify", dist, "--pool", "g5").out
    assert f"{COMMIT[:12]}-dirty" in text and "it leaks a key" in text and f"run {dist}@{good.digest}" in text
    found = elsewhere("verify", dist, "--pool", "g5", "--json").json
    assert found["provenance"]["commit"] == COMMIT and digests(found["images"]) == [good.digest]
    assert found["passed_over"][0]["withdrawal"]["reason"] == "it leaks a key"
    text = elsewhere("verify", f"{dist}:{CELL}").out
    assert f"from commit {COMMIT[:12]}, with uncommitted changes" in text and "judged by the checks that" in text
    assert elsewhere("verify", f"{dist}@{bad.digest}", "--json", expect=1).json["withdrawal"]["reason"]


def test_packages_are_listed_without_a_layer_and_a_scanners_list_does_not_replace_ours(
    shop, release, elsewhere, dist, tmp_path
):
    second_numpy = {"/usr/lib/python3/dist-packages/numpy-1.24.dist-info/METADATA": "Name: numpy\nVersion: 1.24\n"}
    image = shop.build("1", files=holding() | second_numpy)
    theirs = json.dumps({"components": [{"purl": "pkg:deb/debian/openssl@1?arch=amd64"}]}).encode()
    attach(open_store(parse_reference(dist)), image, SBOM_MEDIA_TYPE, theirs)
    release("1", files=holding() | second_numpy), release("2", "--allow-narrowing", gpu=H100)
    delete_layers(tmp_path / "dist", image)
    for question in ([f"{dist}@{image.digest}"], [dist, "--pool", "g5"]):
        packages = elsewhere("verify", *question, "--packages", "--json").json["packages"]
        assert {"name": "deb/debian/openssl", "version": "3.0.15-1~deb12u1"} in packages
        assert {"name": "pypi/numpy", "version": "1.24, 2.0"} in packages
        assert "deb/debian/openssl 3.0.15" in " ".join(elsewhere("verify", *question, "--packages").out.split())
    assert "of one image" in elsewhere("verify", dist, "--driver", "580.95.05", "--packages", expect=2).err


def test_diff_shows_a_patch_before_and_after_it_is_published(cli, shop, release, elsewhere, dist, tmp_path):
    first = release("1", files=holding())
    shop.build("1", files=holding(PATCHED))
    assert cli("diff", "--json").json["images"][0]["changes"] == THE_PATCH
    patched, _ = release("1", files=holding(PATCHED)), release("1", files=holding(PATCHED, numpy="2.1"))
    assert "They are one image" in cli("diff").out
    [found] = elsewhere("diff", f"{dist}@{patched.digest}", "--json").json["images"]
    assert (found["against"], found["changes"]) == (f"{dist}@{first.digest}", THE_PATCH)
    assert found["files"] == [{"path": "/var/lib/dpkg/status", "change": "changed"}]
    assert "is the first build" in elsewhere("diff", f"{dist}@{first.digest}", expect=2).err
    write_image(first, parse_reference(f"oci:{tmp_path}/copy"))
    assert "no published build" in elsewhere("diff", f"oci:{tmp_path}/copy", expect=2).err


def test_the_packages_of_two_repositories_are_compared_without_a_layer(release, elsewhere, dist, tmp_path):
    old = release("1", files=holding())
    new = release("2", "--repository", "oci:other", files=holding(PATCHED))
    delete_layers(tmp_path / "dist", old), delete_layers(tmp_path / "other", new)
    answer = elsewhere("diff", f"oci:{tmp_path}/other:{CELL}", "--against", f"{dist}:{CELL}", "--packages", "--json")
    assert answer.json["images"][0]["changes"] == THE_PATCH and not answer.err
