"""Spell tags from the templates in matrix.toml."""

import re
from dataclasses import dataclass
from typing import Literal

from builder.errors import InputError, did_you_mean
from builder.evidence.subjects import Subject
from builder.matrix.cells import Cell
from builder.matrix.config import TagTemplates
from builder.matrix.model import Matrix
from builder.oci.image import find_image
from builder.oci.layout import is_attachment_tag
from builder.oci.manifest import hex_of
from builder.oci.reference import TAG_PATTERN, Reference
from builder.transports import open_store
from builder.workspace import Workspace

CPU_SUFFIX = "-cpu-tested"

Kind = Literal["build", "cell", "pool"]


@dataclass(frozen=True)
class Tag:
    name: str
    kind: Kind
    pool: str | None = None


def cell_fields(cell: Cell) -> dict[str, str]:
    return {
        "cell": cell.name,
        "torch": cell.torch,
        "cuda": cell.cuda,
        "python": cell.python,
        "nccl": cell.nccl or "bundled",
    }


def earned_tags(
    workspace: Workspace, templates: TagTemplates, fields: dict[str, str], digest: str, pools: list[str], cpu: bool
) -> list[Tag]:
    """The tags come in the order to write them, so the one that never moves is first."""
    suffix = CPU_SUFFIX if cpu else ""
    tags = [
        Tag(_spell(workspace, templates, "build", fields | {"digest": hex_of(digest)[:12]}, suffix), "build"),
        Tag(_spell(workspace, templates, "cell", fields, suffix), "cell"),
    ]
    if not cpu:
        tags += [Tag(_spell(workspace, templates, "pool", fields | {"pool": pool}, ""), "pool", pool) for pool in pools]
    return tags


def published_cell(workspace: Workspace, templates: TagTemplates, cell: Cell, repository: Reference) -> Subject | None:
    """What the cell's moving tag names now, or failing that its -cpu-tested one."""
    store = open_store(repository)
    for suffix in ("", CPU_SUFFIX):
        tag = _spell(workspace, templates, "cell", cell_fields(cell), suffix)
        if image := find_image(store, tag, cell.image.arch):
            return Subject(str(repository.tagged(tag)), repository.tagged(tag), image)
    return None


def check_templates(matrix: Matrix) -> None:
    """Refuse templates that give two things one tag, before anything is built or sent."""
    templates = matrix.config.publish.tags
    if "{digest}" not in templates.build:
        raise InputError(f"{matrix.path}: publish.tags.build: needs {{digest}}, because that tag never moves.")
    owners: dict[str, str] = {}
    pools = [pool.name for pool in matrix.pools]
    for number, cell in enumerate(matrix.all_cells):
        for tag in earned_tags(matrix.workspace, templates, cell_fields(cell), f"{number:012x}", pools, cpu=False):
            owner = f"{cell.name} on {tag.pool}" if tag.pool else f"{cell.name} ({tag.kind} tag)"
            if owners.setdefault(tag.name, owner) != owner:
                raise InputError(
                    f"{matrix.path}: publish.tags: '{tag.name}' would name both {owners[tag.name]} and {owner}."
                )


def _spell(workspace: Workspace, templates: TagTemplates, kind: Kind, fields: dict[str, str], suffix: str) -> str:
    place = f"{workspace.path}: publish.tags.{kind}"

    def fill(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in fields:
            raise InputError(f"{place}: {placeholder[0]} has no value here. {did_you_mean(placeholder[1], fields)}")
        return fields[placeholder[1]]

    name = re.sub(r"\{([^{}]*)\}", fill, getattr(templates, kind))
    if not re.fullmatch(TAG_PATTERN, name + suffix):
        raise InputError(
            f"{place}: '{name + suffix}' is not a valid tag: use up to 128 letters, digits, '_', '.' and '-'."
        )
    if name.endswith(CPU_SUFFIX) or is_attachment_tag(name):
        raise InputError(f"{place}: '{name}' looks like a tag that build-images reserves.")
    return name + suffix
