"""Which packages differ between an image and the one that it would replace."""

import json
from dataclasses import dataclass
from urllib.parse import unquote

from builder.audit import audit_image
from builder.errors import InputError
from builder.evidence.subjects import Subject
from builder.matrix.model import Matrix
from builder.oci.image import Image
from builder.oci.reference import Reference
from builder.oci.referrers import attachments
from builder.oci.store import Store
from builder.publish.sbom import SBOM_MEDIA_TYPE, sbom
from builder.publish.tags import published_cell
from builder.rules.tables import Tables
from builder.rules.versions import Change, changes_between


@dataclass(frozen=True)
class Difference:
    # There is nothing to compare against when the cell is not published yet.
    against: str | None
    changes: list[Change]


def diff_images(tables: Tables, new: Subject, old: Subject) -> Difference:
    return Difference(old.name, changes_between(_packages(tables, old.image), _packages(tables, new.image)))


def diff_with_published(matrix: Matrix, candidate: Subject, repository: Reference) -> Difference:
    cell = next((cell for cell in matrix.all_cells if cell.name == candidate.name), None)
    if cell is None:
        raise InputError("This image is no cell, so say what to compare it with: --against IMAGE")
    published = published_cell(matrix.workspace, matrix.config.publish.tags, cell, repository)
    return diff_images(matrix.tables, candidate, published) if published else Difference(None, [])


def _packages(tables: Tables, image: Image) -> dict[str, str]:
    # An attached bill of materials saves pulling the layers.
    attached = attachments(image.source, image.digest, SBOM_MEDIA_TYPE) if isinstance(image.source, Store) else iter(())
    document = next(attached, None) or sbom("", image.digest, audit_image(image, [], tables))
    try:
        purls = [component["purl"] for component in json.loads(document)["components"] if "purl" in component]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"The bill of materials attached to {image.digest} is not valid CycloneDX.") from None
    parts = (unquote(purl).removeprefix("pkg:").rpartition("@") for purl in purls)
    return {name: version for name, _, version in parts}
