"""What an image takes over from its relatives, on the judge alone."""

from dataclasses import replace

import pytest

from builder.judge.inheritance import Inheritance, Relative
from builder.judge.makeup import Makeup
from builder.judge.status import complete_pools
from builder.judge.withdrawal import Withdrawal
from builder.rules.hardware import Node, find_gpu
from tests.publish.runs import H200, R580, R595, START, failed, hung, judged, on_cpu, passed, policy_with

POOL = {"gpu": "H100", "driver": R580, "accept_inherited": True}
SAME, OTHER = Makeup({}), Makeup(dict.fromkeys(["env A", "env B", "env C", "env D"], ""))


def relative(*runs, name="parent", pool=POOL, makeup=SAME, unread=None, added="", **facts):
    standing = judged(runs, policy_with({"p": pool}), **facts)
    return Relative(replace(standing, facts=replace(standing.facts, name=name)), makeup, SAME, unread, frozenset(added))


def heir(*relatives, runs=(), pool=POOL, **facts):
    return Inheritance(judged(runs, policy_with({"p": pool}), **facts), relatives)


def gaps(inheritance, *driver):
    return inheritance.gaps(inheritance.claims_on("p", *driver))


def test_an_heir_is_inherited_and_never_tested():
    found = heir(relative(passed(0)))
    [claim] = found.claims
    assert (claim.status.state, claim.status.run, claim.status.command) == ("inherited", None, None)
    assert claim.status.reason.startswith("from parent, which passed")
    assert (found.parents, gaps(found), found.near_miss, found.claims_on("other")) == (["parent"], [], None, [])
    assert found.own.refusals(cpu=False) and complete_pools([claim.status]) == []


def test_a_pool_takes_an_heir_only_if_it_says_so():
    [gap] = gaps(heir(relative(passed(0)), pool=POOL | {"accept_inherited": False}))
    assert "inherited: from parent" in gap and "accept_inherited = true under [pools.p]" in gap


def test_an_image_that_is_tested_itself_needs_no_parent():
    found = heir(relative(passed(0), failed(9)), runs=[passed(0)])
    assert (gaps(found), found.parents) == ([], [])
    assert gaps(heir(relative(makeup=OTHER), runs=[passed(0)])) == []


def test_each_target_is_inherited_by_itself_from_the_latest_pass():
    pool = POOL | {"driver": [R580, R595]}
    old, new = relative(passed(0), name="old", pool=pool), relative(passed(9), name="new", pool=pool)
    found = heir(old, new, pool=pool)
    assert found.parents == ["new"] and gaps(found, R580) == [] != gaps(found, R595)
    [gap] = gaps(found)
    assert gap.startswith("p@595 untested: it inherits nothing, since old is untested there") and "accept" not in gap
    assert heir(new, relative(passed(0, driver=R595), pool=pool), pool=pool).parents == ["new", "parent"]


@pytest.mark.parametrize(
    ("relatives", "own", "reason"),
    [
        ([], {}, "no run on"),
        ([relative(passed(0), failed(9))], {}, "parent is failed there"),
        ([relative(passed(0), hung(9))], {}, "parent is untested there"),
        ([relative(passed(0, gpu=H200))], {}, "parent is untested there"),
        ([relative(on_cpu(0))], {}, "parent is untested there"),
        ([relative(passed(0), veto="vetoed")], {}, "parent is blocked there"),
        ([relative(passed(0)), relative(failed(9), name="sibling")], {}, "sibling has failed there"),
        ([relative(passed(5)), relative(failed(0), name="sibling")], {}, "sibling has failed there"),
        ([relative(passed(0)), relative(hung(9), name="sibling")], {}, "sibling has failed there"),
        ([relative(passed(0))], {"runs": [failed(0)]}, "p@580 failed"),
        ([relative(passed(0))], {"runs": [failed(0, gpu=H200)]}, "it has failed itself"),
        ([relative(passed(0))], {"runs": [on_cpu(0, "failed")]}, "it has failed itself"),
        ([relative(passed(0))], {"loss_seen_at": 1}, "attachments is lost"),
        ([relative(passed(0))], {"veto": "vetoed"}, "blocked: vetoed"),
        ([relative(passed(0))], {"stale": "older recipe"}, "blocked: older recipe"),
        ([relative(passed(0), makeup=OTHER)], {}, "env C differs; and 1 more"),
    ],
)
def test_nothing_is_inherited_in_doubt(relatives, own, reason):
    found = heir(*relatives, **own)
    assert found.parents == [] and reason in "\n".join(gaps(found))


@pytest.mark.parametrize(
    "other",
    [
        relative(failed(0)),
        relative(failed(99), makeup=OTHER),
        relative(failed(99, gpu=H200)),
        relative(on_cpu(99, "failed")),
    ],
)
def test_a_failure_that_is_older_or_of_something_else_does_not_stand_in_the_way(other):
    found = heir(other, relative(passed(6)))
    assert gaps(found) == [] and found.near_miss is None


def test_a_relative_whose_files_were_not_read_is_no_parent():
    found = heir(relative(passed(0), unread="too large"))
    assert (found.parents, found.near_miss) == ([], "It does not inherit from parent: too large.")


def test_on_a_node_an_heir_is_at_best_predicted_and_breaks_where_its_parent_does():
    def outlook(*relatives):
        found = heir(*relatives)
        return found.outlook_on(Node(R580, find_gpu("H100", found.own.policy.tables))).state

    assert outlook(relative(passed(0))) == outlook(relative(failed(0), makeup=OTHER)) == "predicted"
    assert outlook(relative(failed(0))) == "breaks"


WITHDRAWN = {"name": "bad", "withdrawal": Withdrawal(id="1", reason="it leaks", at=START)}


@pytest.mark.parametrize(
    ("others", "is_refused"),
    [
        ([], True),
        ([relative(passed(0))], True),
        ([relative(passed(10))], True),
        ([relative(on_cpu(20))], True),
        ([relative(passed(20), makeup=OTHER)], True),
        ([relative(passed(20), **WITHDRAWN)], True),
        # Only the withdrawn image has the heir's layer b.
        ([relative(passed(20), added="ab")], True),
        ([relative(passed(0)), relative(passed(20), added="a")], False),
    ],
)
def test_an_heir_of_a_withdrawn_image_is_blocked_until_a_later_one_takes_its_place(others, is_refused):
    found = heir(relative(passed(1), passed(10), added="a", **WITHDRAWN), *others)
    [claim], outlook = found.claims, found.outlook_on(Node(R580, find_gpu("H100", found.own.policy.tables)))
    if is_refused:
        reason = "it inherits from bad, which was withdrawn on 2026-01-01: it leaks"
        assert (claim.status.state, claim.status.reason, claim.is_accepted) == ("blocked", reason, False)
        assert (outlook.state, outlook.reason) == ("breaks", reason)
    else:
        assert (found.parents, gaps(found), outlook.state) == (["parent"], [], "predicted")


def test_a_withdrawn_images_outdated_pass_still_dates_it():
    outdated = judged(
        [passed(10)], policy_with({"p": POOL}, selftest={"imports": ["new"]}), withdrawal=WITHDRAWN["withdrawal"]
    )
    assert heir(Relative(outdated, SAME, SAME), relative(passed(0))).withdrawn_parent


def test_a_withdrawal_does_not_reach_an_image_that_is_tested_itself_or_is_no_kin():
    assert gaps(heir(relative(passed(10), **WITHDRAWN), runs=[passed(0)])) == []
    assert heir(relative(passed(10), **WITHDRAWN), runs=[on_cpu(20)]).withdrawn_parent
    assert heir(relative(passed(10), makeup=OTHER, **WITHDRAWN), relative(passed(0))).parents == ["parent"]
