"""Collect what the report shows, for each cell: its candidate, else what is published, else only the plan."""

from typing import Literal

from builder import progress
from builder.documents import Record
from builder.errors import EnvironmentFault, InputError
from builder.evidence.candidates import has_candidate
from builder.evidence.record import Evidence
from builder.evidence.result import Throughput
from builder.evidence.subjects import candidate_subject
from builder.judge.advice import Remedy
from builder.judge.status import TargetStatus
from builder.judge.throughput import throughputs
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.matrix.policy import policy_of
from builder.network import redact
from builder.oci.image import Image
from builder.oci.reference import Reference
from builder.oci.store import Store
from builder.publish.assessment import Assessment, assess, planned_standing, recorded_standing
from builder.publish.attestation import attached
from builder.publish.ledger import Ledger
from builder.publish.tags import cell_fields, earned_tags, published_cell
from builder.rules.findings import Finding
from builder.rules.versions import major
from builder.transports import open_store

Mark = Literal["tested", "predicted", "unknown", "failing", "cannot run"]

_MARKS: dict[str, Mark] = {"tested": "tested", "failed": "failing", "blocked": "failing", "cannot-serve": "cannot run"}


class Square(Record):
    """A cell on a target."""

    status: TargetStatus
    mark: Mark

    @property
    def column(self) -> tuple[str, int]:
        return self.status.pool, major(self.status.driver)


class LayerRow(Record):
    title: str
    size: int


class CellReport(Record):
    name: str
    digest: str | None = None
    squares: tuple[Square, ...]
    runs: tuple[Evidence, ...] = ()
    findings: tuple[Finding, ...] = ()
    layers: tuple[LayerRow, ...] = ()
    # The names under which this digest is published.
    published: tuple[str, ...] = ()
    # These say why it earns no tag. It is barred if no run could change that.
    refusals: tuple[str, ...] = ()
    is_barred: bool = False
    remedies: tuple[Remedy, ...] = ()
    throughput: tuple[Throughput, ...] = ()

    @property
    def size(self) -> int:
        return sum(layer.size for layer in self.layers)

    @property
    def standing(self) -> str:
        if self.digest is None:
            return "not built"
        if not all(run.passed for run in self.runs) or self.is_barred:
            return "failing"
        if not self.runs:
            return "not tested"
        return "CPU only" if all(run.on_cpu for run in self.runs) else "tested"


class Column(Record):
    pool: str
    branch: int
    gpu: str
    launcher: str


class Report(Record):
    repository: str
    in_registry: bool
    columns: tuple[Column, ...]
    cells: tuple[CellReport, ...]
    # This says why the repository could not be read, in which case the report has only the work folder's runs.
    unreachable: str | None = None


def gather(matrix: Matrix, repository: Reference) -> Report:
    store, policy = open_store(repository), policy_of(matrix)
    columns = [
        Column(pool=place.pool, branch=major(place.driver), gpu=str(place.gpu), launcher=place.launcher)
        for place in policy.places_by_branch
    ]
    unreachable = None
    try:
        cells = tuple(_cell_report(matrix, cell, repository, store) for cell in matrix.cells)
    except EnvironmentFault as error:
        unreachable = redact(str(error))
        cells = tuple(_cell_report(matrix, cell, repository, None) for cell in matrix.cells)
    return Report(
        repository=str(repository),
        in_registry=repository.transport == "registry",
        columns=tuple(columns),
        cells=cells,
        unreachable=unreachable,
    )


def _cell_report(matrix: Matrix, cell: Cell, repository: Reference, store: Store | None) -> CellReport:
    workspace, templates = matrix.workspace, matrix.config.publish.tags
    notes: list[Finding] = []
    if candidate := _assessed_candidate(matrix, cell, store):
        image, assessment = candidate
        standing = assessment.standing
        by_node = assessment.audit.under(standing.policy.waivers).on_node
        on_nodes = [by_node[node] for place in standing.places for node in place.nodes]
        # An error on one node shows in that node's square instead.
        notes = list(dict.fromkeys(found for on_node in on_nodes for found in on_node if found.severity != "error"))
    elif (
        store
        and (live := published_cell(workspace, templates, cell, repository))
        and (ledger := Ledger(attached(store, live.image.digest)))
    ):
        image = live.image
        standing = recorded_standing(matrix, str(repository.at(image.digest)), image.digest, ledger)
    else:
        standing = planned_standing(matrix, cell)
        return CellReport(name=cell.name, squares=tuple(map(_square, standing.targets)))
    failures = standing.history.failures
    tags = [
        tag.name
        for cpu in (False, True)
        for tag in earned_tags(workspace, templates, cell_fields(cell), image.digest, standing.policy.pools, cpu)
    ]
    return CellReport(
        name=cell.name,
        digest=image.digest,
        squares=tuple(map(_square, standing.targets)),
        runs=(*failures, *standing.history.passes),
        findings=(*standing.findings, *notes, *(found for run in failures for found in run.findings())),
        refusals=tuple(standing.refusals(cpu=False)),
        is_barred=bool(standing.bars),
        remedies=tuple(standing.remedies),
        throughput=tuple(throughputs(standing.history)),
        layers=_layers(image),
        published=tuple(
            str(repository.tagged(tag)) for tag in tags if store and store.get_manifest(tag) == image.manifest_bytes
        ),
    )


def _assessed_candidate(matrix: Matrix, cell: Cell, store: Store | None) -> tuple[Image, Assessment] | None:
    if not has_candidate(matrix.workspace, cell):
        return None
    try:
        subject = candidate_subject(matrix.workspace, cell)
        return subject.image, assess(matrix, subject, Ledger(attached(store, subject.image.digest) if store else ()))
    except (InputError, EnvironmentFault) as error:
        # Without the repository, a candidate that is staged beside it is likely to be out of reach too.
        if store and isinstance(error, EnvironmentFault):
            raise
        progress.warn(str(error))
        return None


def _square(status: TargetStatus) -> Square:
    mark = _MARKS.get(status.state) or ("unknown" if status.predicted == "unknown" else "predicted")
    return Square(status=status, mark=mark)


def _layers(image: Image) -> tuple[LayerRow, ...]:
    steps = [str(step.get("created_by", "")) for step in image.config.history if not step.get("empty_layer")]
    titles = steps if len(steps) == len(image.layers) else [layer.blob.digest for layer in image.layers]
    return tuple(
        LayerRow(title=title.removeprefix("build-images: "), size=layer.blob.size)
        for title, layer in zip(titles, image.layers, strict=True)
    )
