"""What an image's standing means for one kind of node, which need not belong to any pool."""

from dataclasses import dataclass
from typing import Literal

from builder.judge.prediction import predict, why_ruled_out
from builder.judge.standing import Standing
from builder.rules.hardware import Node
from builder.rules.versions import same_driver


@dataclass(frozen=True)
class Outlook:
    """An image's prospects on one kind of node."""

    state: Literal["tested", "predicted", "unknown", "breaks"]
    reason: str


def outlook_on(node: Node, standing: Standing) -> Outlook:
    stack, policy, driver = standing.facts.stack, standing.policy, standing.driver_of(node)
    if withdrawal := standing.facts.withdrawal:
        return Outlook("breaks", withdrawal.describe())
    if standing.bars:
        return Outlook("breaks", standing.errors[0].message if standing.errors else standing.bars[0])
    if reason := why_ruled_out(stack, node, policy, standing.today):
        return Outlook("breaks", reason)
    nearby = [
        status
        for status in standing.all_targets
        if (node.gpu is None or node.gpu.capability == status.capability)
        and same_driver(driver, status.driver, exact=True)
    ]
    # The audit sees only a GPU's capability, whereas a failure belongs to its model.
    if blocked := next((status for status in nearby if status.state == "blocked"), None):
        return Outlook("breaks", f"on {blocked.target}: {blocked.reason}")
    if failures := standing.failures_on(node.gpu, driver):
        reason = failures[0].run.describe_failure()
        where = next((f"on {status.target}" for status in nearby if status.reason == reason), "failed")
        return Outlook("breaks", f"{where}: {reason}")
    if passes := standing.passes_on(node):
        return Outlook("tested", passes[0].describe())
    verdict = predict(stack, node, policy.tables)
    is_unknown = verdict.outcome == "unknown" or verdict.rules_out
    return Outlook("unknown" if is_unknown else "predicted", f"{verdict.outcome}: {verdict.reason}")
