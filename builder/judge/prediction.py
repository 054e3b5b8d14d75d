"""What the tables say of an image on a node, before anything has run there."""

from datetime import date
from functools import lru_cache

from builder.judge.waivers import is_waived
from builder.rules.hardware import Node
from builder.rules.policy import Policy
from builder.rules.tables import Tables
from builder.rules.verdict import Stack, Verdict, judge, judge_driver


# The images of one repository mostly have the same few stacks.
@lru_cache(maxsize=4096)
def predict(stack: Stack | None, node: Node, tables: Tables) -> Verdict:
    """Where the node's GPU is not known, only its driver is judged."""
    if stack is None:
        return Verdict("unknown", "the image has no CUDA build of torch that could be read")
    return judge(stack, node, tables) if node.gpu else judge_driver(stack.cuda, stack.compat, node, tables)


def why_ruled_out(stack: Stack | None, node: Node, policy: Policy, today: date) -> str | None:
    """Why the image cannot run on this node, unless that is waived."""
    if stack is None:
        return None
    # A prediction names only the worst fault, and a waiver of that one must not hide the driver's.
    for verdict in (predict(stack, node, policy.tables), judge_driver(stack.cuda, stack.compat, node, policy.tables)):
        if verdict.rules_out and not is_waived(verdict.rule, policy.waivers, today):
            return verdict.reason
    return None
