"""The judge alone, on plain values, and the facts that are stored for it."""

import re
from datetime import date, timedelta
from pathlib import Path

import pytest

import builder.judge
from builder.judge.facts import AuditFindings, Conclusions, Facts, NodeFindings
from builder.judge.standing import standing_of
from builder.matrix.config import Config
from builder.matrix.model import matrix_from
from builder.matrix.policy import policy_of
from builder.oci.layout import Layout
from builder.publish.attestation import attached
from builder.rules.findings import finding
from builder.rules.verdict import Stack
from tests.support.results import make_evidence

DIGEST = "sha256:" + "0" * 64
STACK = Stack("2.14.1", "13.0", kernels=("sm_86",))
G5 = {"gpu": "A10G", "driver": "580.95.05"}
LAST_DAY = date(2001, 1, 1)
DAY_AFTER = LAST_DAY + timedelta(days=1)


def policy_with(waived=(), **pools):
    waivers = [{"rule": rule, "reason": "it runs", "expires": LAST_DAY} for rule in waived]
    return policy_of(matrix_from(Config.model_validate({"pools": pools, "waivers": waivers})))


def states(standing):
    return [status.state for status in standing.all_targets]


@pytest.mark.parametrize(("today", "state"), [(LAST_DAY, "tested"), (DAY_AFTER, "blocked")])
@pytest.mark.parametrize("is_everywhere", [True, False])
def test_a_finding_is_waived_up_to_the_last_day_that_the_judge_is_told(today, state, is_everywhere):
    policy, errors = policy_with(["efa-fallback"], g5=G5), (finding("efa-fallback", "No plugin."),)
    on_node = NodeFindings(node=policy.nodes[0], findings=() if is_everywhere else errors)
    audit = AuditFindings(everywhere=errors if is_everywhere else (), on_nodes=(on_node,))
    standing = standing_of(Facts("image", DIGEST, STACK, audit), [make_evidence(DIGEST)], policy, today)
    assert states(standing) == [state]
    is_refused = is_everywhere and state == "blocked"
    assert standing.refusals(cpu=False) == ["efa-fallback: No plugin. Its waiver expired on 2001-01-01."] * is_refused


@pytest.mark.parametrize(("today", "state"), [(LAST_DAY, "untested"), (DAY_AFTER, "cannot-serve")])
def test_so_is_a_verdict_of_the_tables(today, state):
    policy = policy_with(["arch-mismatch"], old=G5 | {"gpu": "V100"})
    assert states(standing_of(Facts("image", DIGEST, STACK), [], policy, today)) == [state]


def test_a_pool_that_the_policy_lacks_is_tested_only_while_its_run_counts():
    passed, failed = make_evidence(DIGEST), make_evidence(DIGEST, statuses={"fsdp": "failed"})
    then = standing_of(Facts("image", DIGEST, STACK), [passed], policy_with(g5=G5), LAST_DAY)
    facts = Facts("image", DIGEST, STACK, earlier=Conclusions(targets=tuple(then.targets)))
    assert states(standing_of(facts, [passed], policy_with(), LAST_DAY)) == ["tested"]
    assert states(standing_of(facts, [passed, failed], policy_with(), LAST_DAY)) == ["untested"]


def test_the_judge_never_reads_the_clock():
    """The import contract cannot see this, since the judge needs `datetime` for its dates."""
    sources = "".join(path.read_text() for path in Path(builder.judge.__file__).parent.glob("*.py"))
    assert "def standing_of" in sources
    assert not re.findall(r"\.(?:today|now|utcnow)\(|\.holds\b|import time\b|from time\b", sources)


def test_the_attachment_holds_enough_to_judge_again_after_a_waiver_has_expired(cli, shop):
    expires, rules = date(2999, 1, 1), ("efa-fallback", "efa-fork-enomem")
    waivers = [{"rule": rule, "reason": "the node brings it", "expires": str(expires)} for rule in rules]
    shop.project.write(pools={"g5": G5 | {"efa": True, "require": "gpu"}}, waivers=waivers)
    image = shop.build()
    shop.test(image)
    cli("publish")
    [stored] = attached(Layout(shop.project.folder / "dist"), image.digest)
    facts, policy = Facts("image", image.digest, stored.stack, stored.audit), policy_of(shop.project.matrix)
    assert "Waived" not in stored.audit.model_dump_json()
    assert standing_of(facts, stored.evidence, policy, expires).targets == list(stored.targets)
    assert states(standing_of(facts, stored.evidence, policy, expires + timedelta(days=1))) == ["blocked"]
