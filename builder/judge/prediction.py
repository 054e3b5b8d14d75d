"""What the tables say of an image on a node, before anything has run there."""

from builder.rules.hardware import Node
from builder.rules.tables import Tables
from builder.rules.verdict import Stack, Verdict, judge, judge_driver


def predict(stack: Stack | None, node: Node, tables: Tables) -> Verdict:
    """Where the node's GPU is not known, only its driver is judged."""
    if stack is None:
        return Verdict("unknown", "the image has no CUDA build of torch that could be read")
    return judge(stack, node, tables) if node.gpu else judge_driver(stack.cuda, stack.compat, node, tables)


def why_not_to_test(stack: Stack | None, node: Node, tables: Tables) -> str | None:
    """Why a test on this node would be wasted, or None if it is worth its GPUs."""
    verdict = predict(stack, node, tables)
    return verdict.reason if verdict.rules_out else None
