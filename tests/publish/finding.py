"""The pools and packages of the tests that look for an image in a repository."""

from builder.oci.layout import Layout
from tests.support.training_images import SITE, dpkg_status

G5 = {"gpu": "A10G", "driver": "580.95.05"}
POOLS = {"g5": G5, "p5": {"gpu": "H100", "driver": "580.95.05"}}
COMMIT = "c0ffee" + "1" * 34


def holding(openssl="3.0.15-1~deb12u1", numpy="2.0"):
    metadata = f"Name: numpy\nVersion: {numpy}\n"
    return {"/var/lib/dpkg/status": dpkg_status(openssl=openssl), f"{SITE}/numpy-{numpy}.dist-info/METADATA": metadata}


def delete_layers(folder, *images):
    for blob in (blob for image in images for blob in image.manifest.layers):
        Layout(folder).path_of(blob.digest).unlink(missing_ok=True)
