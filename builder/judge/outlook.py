"""What an image's standing means for one kind of node, which need not belong to any pool."""

from dataclasses import dataclass
from typing import Literal

from builder.evidence.record import Evidence
from builder.judge.facts import has_compat
from builder.judge.prediction import predict
from builder.judge.standing import Standing
from builder.rules.hardware import Node, is_same_model
from builder.rules.tables import Tables
from builder.rules.versions import same_driver


@dataclass(frozen=True)
class Outlook:
    """An image's prospects on one kind of node."""

    state: Literal["tested", "predicted", "unknown", "breaks"]
    reason: str


def outlook_on(node: Node, standing: Standing, tables: Tables) -> Outlook:
    def is_its_driver(driver: str | None) -> bool:
        return same_driver(node.driver or "", driver or "", exact=has_compat(standing.stack))

    def had_a_rank_on_it(run: Evidence) -> bool:
        return any(
            rank.gpu
            and is_its_driver(rank.driver)
            and (node.gpu is None or is_same_model(node.gpu, rank.gpu.name, rank.gpu.capability, tables))
            for rank in (run.result.ranks if run.result else ())
        )

    if standing.errors:
        return Outlook("breaks", standing.errors[0].message)
    verdict = predict(standing.stack, node, tables)
    if verdict.rules_out:
        return Outlook("breaks", verdict.reason)
    for status in standing.all_targets:
        is_its_gpu = node.gpu is None or node.gpu.capability == status.capability
        if status.state in ("blocked", "failed") and is_its_gpu and is_its_driver(status.driver):
            return Outlook("breaks", f"on {status.target}: {status.reason}")
    if run := next(filter(had_a_rank_on_it, (*standing.history.failures, *standing.history.passes)), None):
        return Outlook("tested", run.describe()) if run.passed else Outlook("breaks", f"failed: {run.describe()}")
    return Outlook("unknown" if verdict.outcome == "unknown" else "predicted", f"{verdict.outcome}: {verdict.reason}")
