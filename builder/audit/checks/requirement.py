"""NVIDIA_REQUIRE_* against what the image really needs."""

from collections.abc import Iterator, Mapping

from builder.audit.checks.driver import driver_verdict
from builder.audit.simulation import Simulation
from builder.rules.compat import compat_obstacle
from builder.rules.findings import Finding, Severity, finding
from builder.rules.hardware import Node
from builder.rules.requirement import REQUIRE_CUDA, InvalidRequirement, admits
from builder.rules.toolkit import DOCKER_TRIES_CDI, docker_calls_hook, uses_legacy_hook
from builder.rules.verdict import judge_driver
from builder.rules.versions import major_minor

_SHOWN_CHARACTERS = 60


def check_requirements(job: Simulation) -> Iterator[Finding]:
    node, inventory = job.node, job.inventory
    if node.driver is None or not (requirements := _enforced(inventory.env, node)):
        return
    answers = []
    for name, expression in requirements.items():
        try:
            answer = admits(expression, node.driver, node.gpu, inventory.tables)
        except InvalidRequirement as error:
            yield _refusal(node, f"{name} stops the container: {error}", certain=True)
            return
        answers.append(answer)
        if not answer and _would_run(job):
            verb = "may refuse, depending on the GPU and the exact driver," if answer is None else "refuses"
            message = f"{name} ({_short(expression)}) {verb} driver {node.driver}, which runs the image"
            yield _refusal(node, message, certain=answer is False)
    verdict = driver_verdict(job)
    if all(answers) and verdict and verdict.rule == "driver-too-old":
        name, expression = next(iter(requirements.items()))
        message = f"{name} ({_short(expression)}) admits driver {node.driver}, so the job starts and then fails."
        yield finding("require-cuda", message, severity="warning")


def _enforced(env: Mapping[str, str], node: Node) -> dict[str, str]:
    disabled = env.get("NVIDIA_DISABLE_REQUIRE", "")
    named = {name: value for name, value in env.items() if name.startswith("NVIDIA_REQUIRE_") and value}
    if node.launcher == "enroot":
        return {} if disabled else named
    if node.launcher in ("apptainer", "sandbox") or disabled.lower() in ("1", "t", "true"):
        return {}
    if REQUIRE_CUDA not in named and (cuda := major_minor(env.get("CUDA_VERSION", ""))):
        named["The requirement that the toolkit derives from CUDA_VERSION"] = f"cuda>={cuda}"
    return {name: value for name, value in named.items() if not name.startswith("NVIDIA_REQUIRE_JETPACK")}


def _would_run(job: Simulation) -> bool:
    """A cuda-compat that only the launcher switches on is a fault of its own, and no reason to refuse."""
    inventory, node, compat = job.inventory, job.node, job.libcuda.compat
    if inventory.cuda is None:
        return not (compat and compat_obstacle(compat, node.driver or "", node.gpu))
    ways = (compat, None) if job.launcher_chose_compat else (compat,)
    outcomes = {judge_driver(inventory.cuda, way, node, inventory.tables).outcome for way in ways}
    return bool(outcomes & {"native", "minor-version"})


def _refusal(node: Node, message: str, certain: bool) -> Finding:
    """CDI checks no requirement."""
    legacy = uses_legacy_hook(node)
    uses_cdi = legacy is False
    if uses_cdi:
        message += f", wherever toolkit {node.toolkit} runs in legacy mode instead of its default"
    elif docker_calls_hook(node):
        message += f". Docker {node.docker} has it checked for `--gpus`, whatever the toolkit's version"
    elif legacy is None and node.toolkit:
        message += f". Docker before {DOCKER_TRIES_CDI} has it checked; if yours is later, set its launcher_version"
    severity: Severity = "error" if certain and not uses_cdi else "warning"
    return finding("require-cuda", f"{message}.", severity=severity)


def _short(expression: str) -> str:
    return expression if len(expression) <= _SHOWN_CHARACTERS else f"{expression.split(' ')[0]} ..."
