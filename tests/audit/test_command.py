import json

import pytest

from builder.oci.layout import Layout
from builder.oci.manifest import DOCKER_MANIFEST, Index, Platform
from builder.oci.reference import parse_reference
from builder.transports import write_image
from tests.support.layers import image_of
from tests.support.training_images import ENV, SITE, cuda_base, libnccl, stock_requirement, system, torch_wheels

G5 = ("--driver", "550.127.05", "--gpu", "A10G")
POOLS = """
[pools.g5]
instance = "g5.8xlarge"
driver = ["535.104.05", "550.127.05"]
launcher = "kubernetes"

[pools.p5]
instance = "p5.48xlarge"
driver = "535.104.05"
launcher = "enroot"
efa = true
"""


@pytest.fixture
def reported(tmp_path):
    """The image of the report that started the project: cuda-compat 535 on LD_LIBRARY_PATH."""
    env = ENV | {
        "LD_LIBRARY_PATH": "/usr/local/cuda/compat:/usr/local/nvidia/lib64",
        "NVIDIA_REQUIRE_CUDA": stock_requirement("12.2", 470, 525),
    }
    return image_of(tmp_path / "reported", system(), cuda_base(), torch_wheels(cuda="12.1"), env=env)


def findings(outcome, severity="error"):
    return [found for found in json.loads(outcome.out)["findings"] if found["severity"] == severity]


def test_the_reported_failure_is_caught_and_repaired(cli, reported):
    before = " ".join(cli("audit", "oci:reported", *G5, expect=1).out.split())
    assert "libcuda.so.1: cuda-compat 535.104.05" in before
    assert "error cuda-compat (image) cuda-compat 535.104.05 is older than driver 550.127.05" in before

    cli("strip", "oci:reported", "--output", "oci:repaired")

    after = cli("audit", "oci:repaired", *G5).out
    assert "libcuda.so.1: the node's 550.127.05" in after
    assert "Errors: 0. Warnings: 0." in after


def test_json_says_what_loads_and_where_each_finding_holds(cli, reported, tmp_path):
    (tmp_path / "matrix.toml").write_text(POOLS)
    outcome = cli("audit", "oci:reported", "--json", expect=1)
    assert [(found["rule"], found["pool"], found["driver"]) for found in findings(outcome)] == [
        ("cuda-compat", "g5", "550.127.05"),
        ("efa-fallback", "p5", "535.104.05"),
    ]
    assert {"rule", "severity", "owner", "message", "fix"} < findings(outcome)[0].keys()
    result = json.loads(outcome.out)
    assert (result["schema"], result["images"][0]["digest"]) == (1, reported.digest)
    assert [(load["library"], load["version"]) for load in result["loads"] if load["pool"] == "p5"] == [
        ("libcuda.so.1", "535.104.05"),
        ("libnccl.so.2", "2.30.7"),
    ]


def test_options_narrow_or_replace_the_pools(cli, reported, tmp_path):
    (tmp_path / "matrix.toml").write_text(POOLS)
    assert "p5" not in cli("audit", "oci:reported", "--pool", "g5", "--driver", "535.104.05").out
    assert "g5" not in cli("audit", "oci:reported", "--driver", "535.104.05").out


def test_a_waiver_comes_from_the_matrix(cli, reported, tmp_path):
    (tmp_path / "matrix.toml").write_text('[[waivers]]\nrule = "cuda-compat"\nreason = "known"\nexpires = 2999-01-01')
    assert [found["rule"] for found in findings(cli("audit", "oci:reported", *G5, "--json"), "info")] == ["cuda-compat"]


def test_without_a_node_only_what_holds_everywhere_is_an_error(cli, reported, tmp_path):
    outcome = cli("audit", "oci:reported", "--json")
    assert [found["rule"] for found in findings(outcome, "warning")] == ["cuda-compat", "arch-mismatch"]

    old_nccl = {f"{SITE}/nvidia/nccl/lib/libnccl.so.2": libnccl("2.29.3", [])}
    image_of(tmp_path / "broken", system(), torch_wheels(), old_nccl, env=ENV | {"NVIDIA_VISIBLE_DEVICES": None})
    outcome = cli("audit", "oci:broken", "--json", expect=1)
    assert [(found["rule"], found["launcher"]) for found in findings(outcome)] == [("nccl-skew", None)]
    assert ("gpu-not-injected", "enroot") in [(it["rule"], it["launcher"]) for it in findings(outcome, "warning")]


@pytest.mark.parametrize("form", ["docker-archive:image.tar", "{registry}/team/image:v1"])
def test_takes_archives_and_registries(cli, reported, request, form):
    name = form.format(registry=request.getfixturevalue("registry")) if "{" in form else form
    write_image(reported, parse_reference(name))
    assert findings(cli("audit", name, *G5, "--json", expect=1))[0]["rule"] == "cuda-compat"
    cli("strip", name, "--output", "docker-archive:repaired.tar")
    cli("audit", "docker-archive:repaired.tar", *G5)


def test_takes_a_docker_manifest_from_a_multi_platform_index(cli, reported, tmp_path):
    store = Layout(tmp_path / "reported")
    manifest = reported.manifest_bytes.replace(b"oci.image.manifest.v1", b"docker.distribution.manifest.v2")
    manifest = manifest.replace(b"oci.image.layer.v1.tar+gzip", b"docker.image.rootfs.diff.tar.gzip")
    entries = {"arm64": image_of(store.root, {}, architecture="arm64").descriptor}
    entries["amd64"] = store.put_bytes(manifest, DOCKER_MANIFEST)
    listed = [it.model_copy(update={"platform": Platform(architecture=cpu, os="linux")}) for cpu, it in entries.items()]
    store.put_manifest(Index(manifests=tuple(listed)).to_bytes(), "multi")
    outcome = cli("audit", "oci:reported:multi", *G5, "--launcher", "pyxis", "--json", expect=1)
    assert [found["rule"] for found in json.loads(outcome.out)["findings"]] == ["cuda-compat"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--launcher", "dokcer"], "Did you mean 'docker'?"),
        (["--driver", "latest"], "is not a driver"),
        (["--gpu", "H1OO"], "not a known GPU"),
        (["--toolkit", "new"], "is not a version"),
        (["--pool", "g5"], "has no pool 'g5'"),
    ],
)
def test_a_wrong_option_is_named(cli, reported, arguments, message):
    assert message in cli("audit", "oci:reported", *arguments, expect=2).err


def test_names_in_an_image_need_not_be_text(cli, tmp_path):
    image_of(tmp_path / "odd", system(), {"/opt/caf\udce9\x1b[2J/libx.so": libnccl()[:700]})
    assert "/opt/caf??[2J/libx.so cannot be loaded" in cli("audit", "oci:odd", *G5).out
    assert findings(cli("audit", "oci:odd", *G5, "--json"), "warning")[0]["rule"] == "malformed-elf"


def test_a_damaged_blob_is_named(cli, reported, tmp_path):
    blob = Layout(tmp_path / "reported").path_of(reported.layers[1].blob.digest)
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes()[:-50])
    assert f"{reported.layers[1].blob.digest} in oci:reported is damaged" in cli("audit", "oci:reported", expect=2).err


def test_a_finding_is_printed_once_with_the_targets_that_it_holds_for(cli, tmp_path):
    drivers = 'driver = ["550.127.05", "570.86.15", "580.95.05"]'
    pools = {"old-a": "P100", "old-b": "P100", "new": "H100"}
    (tmp_path / "matrix.toml").write_text("".join(f'[pools.{n}]\ngpu = "{g}"\n{drivers}\n' for n, g in pools.items()))
    image_of(tmp_path / "image", system(), torch_wheels(), env=ENV)

    printed = cli("audit", "oci:image", expect=1).out

    assert printed.count("arch-mismatch") == printed.count("libnccl.so.2:") == printed.count("libcuda.so.1:") == 1
    assert "On old-a; old-b\n  error arch-mismatch" in printed
    assert "On old-a; old-b; new\n  libcuda.so.1: the node's" in printed
    assert "Errors: 1." in printed
    assert len(findings(cli("audit", "oci:image", "--json", expect=1))) == 6
