from dataclasses import dataclass

import pytest

from builder.evidence.candidates import Candidate, save_candidate
from builder.evidence.folder import evidence_path
from builder.oci.image import find_image
from builder.oci.layout import LocalStore, is_attachment_tag
from builder.transports import open_store
from tests.support.projects import CELL, Project
from tests.support.results import make_evidence
from tests.support.small_images import torch_image


@dataclass
class Shop:
    """Stands in for `build` and `test`, so that publishing can be tested alone."""

    project: Project

    def build(self, version="1", cell=CELL, files=None, provenance=None, **options):
        image = torch_image({"/version": version.encode(), **(files or {})}, **options)
        candidate = Candidate(
            cell=cell, digest=image.digest, lock_hash="", location=str(LocalStore()), provenance=provenance
        )
        save_candidate(self.project.matrix.workspace, candidate)
        return image

    def test(self, image, *arguments, **options):
        evidence = make_evidence(getattr(image, "digest", image), *arguments, **options)
        return self.keep(evidence)

    def keep(self, evidence):
        evidence.write(evidence_path(self.project.matrix.workspace, evidence))
        return evidence

    def tags(self):
        matrix = self.project.matrix
        store = open_store(matrix.workspace.repository(matrix.config.publish.repository))
        return {tag: find_image(store, tag, "amd64").digest for tag in store.tags() if not is_attachment_tag(tag)}


@pytest.fixture
def shop(project):
    return Shop(project)
