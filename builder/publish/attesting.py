"""Write down what the repository does not know yet about an image."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import timezone

from builder.evidence.provenance import Provenance
from builder.evidence.record import Evidence
from builder.judge.facts import has_compat
from builder.judge.standing import Standing
from builder.judge.status import TargetStatus
from builder.publish.assessment import Assessment, now
from builder.publish.attestation import Attestation, PublishedPolicy, PublishedWaiver
from builder.publish.ledger import Ledger
from builder.rules.findings import Finding

# Release 0.1.0 refuses an attachment of more than 32 MiB.
_MOST_BYTES_OF_RUNS = 8 << 20
_BOOKKEEPING = {"sequence", "evidence", "set_aside", "written", "after"}


def new_attestations(
    assessment: Assessment,
    ledger: Ledger,
    fields: dict[str, str],
    pool_tags: Mapping[str, str],
    *,
    signed: bool,
    moving_tags: Sequence[str] = (),
    provenance: Provenance | None = None,
    takes_a_tag: bool = False,
) -> list[Attestation]:
    """What to attach, in order. The list is empty if there is no news, and no tag is taken from another image."""
    standing = assessment.standing
    visible = visible_part(ledger, signed=signed)
    known = {run.id for run in visible.runs}
    # Failures go first, so that a publish that is killed between two parts has hidden none behind a pass.
    news = sorted((run for run in assessment.evidence if run.id not in known), key=lambda run: run.passed)
    summary = Attestation(
        sequence=ledger.latest.sequence + 1 if ledger else 1,
        fields=fields,
        signed=signed,
        stack=standing.facts.stack,
        findings=_findings_for_the_first_release(standing),
        targets=tuple(_targets_for_the_first_release(standing, ledger)),
        evidence=(),
        audit=standing.facts.audit,
        policy=_published_policy(standing),
        cell=assessment.cell,
        veto=standing.facts.veto,
        pool_tags=dict(pool_tags),
        written=now().astimezone(timezone.utc),
        lost=ledger.lost,
        provenance=provenance,
        moving_tags=tuple(moving_tags),
        rollback=standing.facts.checks_as_of is not None,
        withdrawals=tuple(ledger.withdrawals),
        undone=ledger.undone,
    )
    if not (news or takes_a_tag) and len(visible.head_ids) == 1 and _gist(summary) == _gist(ledger.latest):
        return []
    misleading, after, parts = _misleading_passes(standing, news), visible.head_ids, []
    for runs in _in_parts(news):
        evidence = tuple(run for run in runs if run.id not in misleading)
        set_aside = tuple(run for run in runs if run.id in misleading)
        parts.append(summary.model_copy(update={"evidence": evidence, "set_aside": set_aside, "after": after}))
        after = (parts[-1].id,)
    return parts


def visible_part(ledger: Ledger, *, signed: bool) -> Ledger:
    """`verify --key` sees only what is signed, so that must be whole by itself."""
    return Ledger([it for it in ledger.attestations if it.signed]) if signed else ledger


def with_conclusions(notice: Attestation, standing: Standing, ledger: Ledger) -> Attestation:
    """Release 0.1.0 believes the latest attestation, so a notice must say where the image stands after it."""
    targets = tuple(_targets_for_the_first_release(standing, ledger))
    return notice.model_copy(update={"findings": _findings_for_the_first_release(standing), "targets": targets})


def _gist(attestation: Attestation) -> object:
    return attestation.model_dump(mode="json", exclude=_BOOKKEEPING)


def _in_parts(runs: Sequence[Evidence]) -> list[list[Evidence]]:
    parts: list[list[Evidence]] = [[]]
    filled = 0
    for run in runs:
        size = len(json.dumps(run.to_json()))
        if filled and filled + size > _MOST_BYTES_OF_RUNS:
            parts.append([])
            filled = 0
        parts[-1].append(run)
        filled += size
    return parts


def _published_policy(standing: Standing) -> PublishedPolicy:
    policy = standing.policy
    return PublishedPolicy(
        places=policy.places(has_compat(standing.facts.stack)),
        waivers=tuple(PublishedWaiver.model_validate(waiver, from_attributes=True) for waiver in policy.waivers),
        user_checks=policy.user_checks,
        min_suite=policy.min_suite,
        max_slowdown=policy.max_slowdown,
        excluded_pools=tuple(sorted(policy.excluded_pools)),
    )


def _misleading_passes(standing: Standing, runs: Sequence[Evidence]) -> set[str]:
    """Release 0.1.0 lets any pass with a later date clear a failure, and trusts every date."""
    history, tables = standing.history, standing.policy.tables
    counting, failed = {run.id for run in history.passes}, {failure.site for failure in history.open_failures}
    return {
        run.id
        for run in runs
        if run.passed
        and (
            run.id not in counting or any(it.includes(seen, tables) for it in failed for seen in history.sites[run.id])
        )
    }


def _findings_for_the_first_release(standing: Standing) -> tuple[Finding, ...]:
    """It knows no veto and no withdrawal, but heeds an error."""
    withdrawal = standing.facts.withdrawal
    bars = [
        ("withdrawn", withdrawal.describe() if withdrawal else None, "Use another image."),
        ("veto", standing.facts.veto, "Mend what the command reports, and publish again."),
    ]
    errors = (Finding(rule=rule, severity="error", owner="image", message=it, fix=fix) for rule, it, fix in bars if it)
    return (*errors, *standing.findings)


def _targets_for_the_first_release(standing: Standing, ledger: Ledger) -> Iterator[TargetStatus]:
    """It judges a pool again by its own rules unless it is `blocked`, so that word guards it where they would err."""
    dates = [run.finished for it in ledger.attestations for run in it.evidence if run.passed]
    is_hidden = bool(dates) and any(run.finished < max(dates) for run in standing.history.failures[-1:])
    for status in standing.all_targets:
        would_err = (status.state == "failed" and is_hidden) or (status.state == "untested" and bool(ledger.lost))
        yield status.model_copy(update={"command": None, "state": "blocked" if would_err else status.state})
