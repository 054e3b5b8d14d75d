"""All the steps in order, on this machine."""

from dataclasses import dataclass

from builder import progress
from builder.build import Builder
from builder.errors import EnvironmentFault
from builder.evidence.subjects import candidate_subject
from builder.judge.prediction import why_not_to_test
from builder.judge.standing import Standing
from builder.matrix.cells import Cell
from builder.matrix.own_work import warn_of_unchecked_code
from builder.matrix.policy import policy_of
from builder.publish.assessment import assess
from builder.publish.publisher import Publication, Publisher
from builder.rules.findings import Finding
from builder.rules.hardware import Node
from builder.runners.probe import probe_node
from builder.runners.request import Request
from builder.runners.selftest import Tested, run_selftest


@dataclass(frozen=True)
class Released:
    findings: list[Finding]
    tested: Tested | None
    # Why this machine could not test the cell.
    not_tested: str | None
    publication: Publication

    @property
    def is_success(self) -> bool:
        return self.publication.is_success


class Releaser:
    def __init__(self, builder: Builder, publisher: Publisher, request: Request) -> None:
        self._builder, self._publisher, self._request = builder, publisher, request
        self._matrix = builder.matrix
        # The machine is probed first, so that one without a GPU does not build for minutes in vain.
        self._local_nodes = [] if request.cpu else self._probe()

    def release(self, cell: Cell) -> Released:
        self._builder.build(cell)
        subject = candidate_subject(self._matrix.workspace, cell)
        warn_of_unchecked_code(self._matrix, cell)
        progress.say(f"Auditing {cell.name}")
        standing = assess(self._matrix.workspace, policy_of(self._matrix), subject).standing
        not_tested = self._obstacle(standing)
        tested = None if not_tested else run_selftest(self._matrix, subject, self._request, self._builder.engine)
        return Released(list(standing.findings), tested, not_tested, self._publisher.publish(subject))

    def _probe(self) -> list[Node]:
        if self._builder.engine.is_remote:
            return []
        try:
            return [probed.node for probed in probe_node(self._matrix.tables)]
        except EnvironmentFault as error:
            raise EnvironmentFault(f"{error} Without a GPU, use --cpu.") from None

    def _obstacle(self, standing: Standing) -> str | None:
        if standing.errors:
            return "the audit found errors"
        reasons = [why_not_to_test(standing.stack, node, self._matrix.tables) for node in self._local_nodes]
        return f"this machine cannot run it: {reasons[0]}" if reasons and all(reasons) else None
