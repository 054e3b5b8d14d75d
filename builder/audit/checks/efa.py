"""Whether NCCL can use EFA. When it cannot, it takes TCP sockets and says nothing."""

import posixpath
from collections.abc import Iterator

from builder.audit.linking import gaps
from builder.audit.simulation import Simulation, image_failures
from builder.audit.wording import some_of
from builder.loader.process import Opened, Process
from builder.rules.findings import Finding, Severity, finding

_DEFAULT_PLUGIN = "libnccl-net.so"
_FALSE = ("0", "false", "no", "off")


def check_efa(job: Simulation) -> Iterator[Finding]:
    """Errors on a node with EFA. Elsewhere warnings, and only if the image is meant for EFA."""
    plugins = [path for path in sorted(job.inventory.shared_objects) if "/libnccl-net" in path]
    if not (job.node.efa or any("ofi" in path for path in plugins)):
        return
    severity: Severity = "error" if job.node.efa else "warning"
    if problem := _plugin_problem(job, plugins):
        yield finding("efa-fallback", f"NCCL falls back to sockets: {problem}.", severity=severity)
    if job.inventory.env.get("FI_EFA_USE_HUGE_PAGE", "").lower() not in _FALSE:
        message = "FI_EFA_USE_HUGE_PAGE is not 0, so on EFA, starting DataLoader workers can fail with ENOMEM."
        yield finding("efa-fork-enomem", message, severity=severity)


def _plugin_problem(job: Simulation, plugins: list[str]) -> str | None:
    setting = job.inventory.env.get("NCCL_NET_PLUGIN", "")
    if setting.lower() == "none":
        return "NCCL_NET_PLUGIN is none"
    names = [name for word in setting.split(",") if word for name in (word, f"libnccl-net-{word}.so")]
    problems = []
    for name in names or [_DEFAULT_PLUGIN]:
        process = job.process.fork()
        opened = process.dlopen(name, job.libnccl)
        if opened.scope or opened.failures[0].path:
            problems.append(_load_problem(job, process, opened))
    if problems:
        return problems[0] if all(problems) else None
    wanted = names[-1] if names else _DEFAULT_PLUGIN
    if not plugins:
        return "the image has no aws-ofi-nccl plugin"
    if any(job.inventory.files.find(f"{posixpath.dirname(path)}/{wanted}") for path in plugins):
        return f"the loader does not search the folder of {some_of(plugins)}"
    return f"it opens {wanted}, and the image has only {some_of(plugins)}; NCCL_NET_PLUGIN chooses the name"


def _load_problem(job: Simulation, process: Process, opened: Opened) -> str | None:
    for failure in image_failures(opened):
        if failure.path:
            return f"{failure.path} cannot be loaded: {failure.problem}"
        needer = failure.needed_by.path if failure.needed_by else "the plugin"
        return f"{needer} needs {failure.name}, which the loader does not find"
    for library in opened.new:
        for gap in gaps(process, library, [*process.global_scope, *opened.scope]):
            return gap.describe(job).rstrip(".")
    plugin = opened.scope[0]
    known = job.libnccl.elf.nccl_plugin_symbols if job.libnccl else ()
    if known and not plugin.elf.defined.intersection(known):
        return f"{plugin.path} offers none of the interfaces of NCCL {job.nccl_version}: {', '.join(known)}"
    return None
