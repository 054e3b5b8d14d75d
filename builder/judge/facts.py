"""What is known of an image without running it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from builder.documents import Record
from builder.judge.order import Arrival
from builder.judge.status import TargetStatus
from builder.judge.withdrawal import Withdrawal
from builder.rules.findings import Finding
from builder.rules.hardware import Node
from builder.rules.policy import Place
from builder.rules.verdict import Stack
from builder.rules.versions import is_within


class NodeFindings(Record):
    node: Node
    findings: tuple[Finding, ...]


class AuditFindings(Record):
    """What an audit found, before any waiver."""

    everywhere: tuple[Finding, ...] = ()
    on_nodes: tuple[NodeFindings, ...] = ()

    def at(self, place: Place) -> list[Finding] | None:
        """The findings that are particular to the place, or None if no node like its own was audited."""
        alike = [
            audited
            for audited in self.on_nodes
            if _essence(audited.node) == _essence(place.nodes[0]) and is_within(audited.node.driver or "", place.driver)
        ]
        # Another release of the same driver branch stands in only where none of the pool's own was audited.
        own = [audited for audited in alike if any(audited.node.driver == node.driver for node in place.nodes)]
        return [found for audited in own or alike for found in audited.findings] if alike else None


@dataclass(frozen=True)
class Facts:
    # Advice uses this name for the image, so it is what the user would type.
    name: str
    # A cell that is not built has no digest, and an image without a CUDA build of torch has no stack.
    digest: str | None
    stack: Stack | None
    audit: AuditFindings = field(default_factory=AuditFindings)
    # Release 0.1.0 stored no audit of each node and no policy, so what it concluded stands in for both.
    concluded: tuple[TargetStatus, ...] = ()
    has_only_conclusions: bool = False
    # These say when each attached run arrived, by its id.
    arrivals: Mapping[str, Arrival] = field(default_factory=dict)
    # An attachment is lost, and this is the sequence of the first one that was written in that knowledge.
    loss_seen_at: int = 0
    # Each of these is the reason why the image may be used nowhere.
    veto: str | None = None
    stale: str | None = None
    withdrawal: Withdrawal | None = None
    # Tags went back to this image, so the policy has the checks that it was published under at this time.
    checks_as_of: datetime | None = None

    @property
    def objections(self) -> list[str]:
        """What bars the image, apart from its audit."""
        return [it for it in (self.withdrawal.describe() if self.withdrawal else None, self.veto, self.stale) if it]


def has_compat(stack: Stack | None) -> bool:
    return stack is not None and stack.compat is not None


def _essence(node: Node) -> tuple[object, ...]:
    """The audit does not depend on how a GPU's name is spelled."""
    return node.gpu and node.gpu.capability, node.launcher, node.arch, node.network, node.toolkit, node.docker
