"""A changed line reaches a running job on each cluster, in an image that was never tested.

The parent's pass is made up, since these clusters have no GPU.
"""

import pytest

from builder.evidence.folder import evidence_path
from builder.matrix.model import load_matrix
from builder.oci.image import copy_image, make_image
from builder.oci.layout import Layout
from builder.oci.reference import parse_reference
from builder.transports import open_store
from tests.cluster.small_image import sightings
from tests.support.layers import store_layer
from tests.support.results import make_evidence
from tests.support.training_images import wheel

pytestmark = pytest.mark.engine

TORCHRUN = """#!/opt/venv/bin/python
import runpy, sys
runpy.run_path(sys.argv[-1])
"""
TRAIN = """
import importlib.metadata, json, os, lab
versions = [it.version for it in importlib.metadata.distributions(name="lab")]
print("SAW", json.dumps([{!r}, lab.RATE, versions, sorted(os.listdir("/app"))]))
"""


@pytest.fixture
def images(small, tmp_path):
    """The parent, and a sibling with a changed line in its script and its package, a new version and a file less."""
    store = Layout(tmp_path / "images")
    below = [*copy_image(small, store).layers, store_layer(store, {"/opt/venv/bin/torchrun": TORCHRUN})]

    def with_code(line, version, more):
        origin = {f"lab-{version}.dist-info/direct_url.json": '{"dir_info": {}}'}
        code = wheel("lab", version, {"lab/__init__.py": f"RATE = {version}", **origin})
        layer = store_layer(store, {"/app/train.py": TRAIN.format(line), **code, **more})
        return copy_image(make_image(store, small.config, [*below, layer]), store, line)

    return with_code("old", "1.0", {"/app/gone/a.py": ""}), with_code("new", "1.1", {})


def validate(cli, image, launcher):
    evidence = make_evidence(image.digest, launcher, level="multi-gpu")
    evidence.write(evidence_path(load_matrix().workspace, evidence))
    cli("publish", "oci:images:old", "--name", "lab")


@pytest.mark.cluster
def test_on_kubernetes(cli, kubectl, write_pool, images):
    parent, heir = images
    publish = {"publish": {"repository": f"{kubectl.registry}/train"}}
    write_pool(publish, launcher="kubernetes", accept_inherited=True, kubernetes={"host_network": True})
    validate(cli, parent, "kubernetes")
    staged = parse_reference(f"{kubectl.registry}/staging@{heir.digest}")
    copy_image(heir, open_store(staged), "candidate-heir")
    job = cli("deploy", "kubernetes", staged, "--pool", "p", "--cpu", "--", "/app/train.py").out
    kubectl("apply", "--filename=-", stdin=job)
    kubectl("wait", "job/train", "--for=condition=Complete", "--timeout=10m")
    assert sightings(kubectl("logs", "job/train")) == [["new", 1.1, ["1.1"], ["train.py"]]]


def test_on_slurm_over_the_file_of_the_parent(cli, slurm, shared, write_pool, images, tmp_path):
    settings = {"folder": str(shared), "compression": "lz4", "options": "--output=train.log"}
    write_pool(launcher="apptainer", accept_inherited=True, slurm=settings)
    validate(cli, images[0], "apptainer")
    cli("export", "oci:images:old", "--pool", "p")
    deploy = ("deploy", "slurm", "oci:images:new", "--pool", "p", "--cpu", "--", "/app/train.py")
    script = cli(*deploy).out
    state, log = slurm.run_batch(script)[1], (tmp_path / "train.log").read_text()
    assert (state, sightings(log)) == ("COMPLETED", [["new", 1.1, ["1.1"], ["train.py"]]]), log
    [overlay] = shared.glob("*.over-*.sqsh")
    assert overlay.stat().st_size < 20_000
    inode = overlay.stat().st_ino
    assert (cli(*deploy).out, overlay.stat().st_ino) == (script, inode)
    overlay.write_bytes(overlay.read_bytes() + b"\0")
    assert slurm.run_batch(script)[1] == "FAILED"
    assert "changed since it was exported" in (tmp_path / "train.log").read_text()
