"""What is known of an image without running it."""

from dataclasses import dataclass

from builder.documents import Record
from builder.judge.status import TargetStatus
from builder.rules.findings import Finding
from builder.rules.hardware import Node
from builder.rules.verdict import Stack


class NodeFindings(Record):
    node: Node
    findings: tuple[Finding, ...]


class AuditFindings(Record):
    """What an audit found, before any waiver."""

    everywhere: tuple[Finding, ...] = ()
    on_nodes: tuple[NodeFindings, ...] = ()

    def on(self, node: Node) -> tuple[Finding, ...]:
        """The findings that are particular to this node, which must be one of those that were audited."""
        return {audited.node: audited.findings for audited in self.on_nodes}[node]


@dataclass(frozen=True)
class Conclusions:
    """What the judge said when the image was last published, under the pools and the waivers of that day."""

    findings: tuple[Finding, ...] = ()
    targets: tuple[TargetStatus, ...] = ()


@dataclass(frozen=True)
class Facts:
    # Advice uses this name for the image, so it is what the user would type.
    name: str
    # A cell that is not built has no digest, and an image without a CUDA build of torch has no stack.
    digest: str | None
    stack: Stack | None
    # Where the image's files were not read, the earlier conclusions stand in for the audit.
    audit: AuditFindings | None = None
    earlier: Conclusions = Conclusions()


def has_compat(stack: Stack | None) -> bool:
    return stack is not None and stack.compat is not None
