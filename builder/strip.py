"""The strip step: write a copy of an image without cuda-compat."""

from pathlib import Path

from builder.audit import audit_image
from builder.cuda_compat.strip import Stripped, strip_compat
from builder.errors import InputError
from builder.evidence.subjects import Subject
from builder.loader.abi import ARCHITECTURES
from builder.oci.image import Image
from builder.oci.reference import Reference
from builder.rules.findings import Finding, errors_among
from builder.rules.hardware import Gpu, Node
from builder.rules.tables import Tables
from builder.transports import open_store, write_image

_DRIVER_RULES = ("driver-libs-in-image", "stub-libcuda")


def write_stripped(
    source: Subject, destination: Reference, tables: Tables, driver: str | None = None, gpu: Gpu | None = None
) -> tuple[Stripped, Reference]:
    """Return what was removed and kept, and the most exact name of the copy."""
    if _overwrites(source.reference, destination):
        raise InputError(f"--output {destination} would replace the source. Choose another name or tag.")
    stripped = strip_compat(source.image, tables, driver, gpu)
    return stripped, write_image(stripped.image, destination)


def driver_errors(image: Image, tables: Tables, driver: str | None = None, gpu: Gpu | None = None) -> list[Finding]:
    """What still stands in the way of the node's libcuda, such as a stub, which `strip` does not remove."""
    if image.config.architecture not in ARCHITECTURES:
        return []
    node = Node(driver, gpu)
    audit = audit_image(image, [node], tables)
    return [found for found in errors_among([*audit.everywhere, *audit.on_node[node]]) if found.rule in _DRIVER_RULES]


def _overwrites(source: Reference, destination: Reference) -> bool:
    def identity(reference: Reference) -> tuple[object, ...]:
        if reference.transport == "docker-daemon":
            return (reference.location.removesuffix(":latest"),)
        if reference.transport == "registry":
            return reference.location, reference.tag or reference.digest or "latest"
        path = Path(reference.location).resolve()
        return (path,) if reference.transport == "docker-archive" else (path, reference.tag or "latest")

    if source.transport == "oci" and not (source.tag or source.digest):
        # A folder named alone means its only image, under whatever tags that has.
        tags = open_store(source).tags()
        return any(_overwrites(source.tagged(tag), destination) for tag in tags)
    return source.transport == destination.transport and identity(source) == identity(destination)
