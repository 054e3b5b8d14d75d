"""How NCCL would start in a job: its settings, and the network plugin that it opens."""

import posixpath
import re
from typing import NamedTuple

from builder.audit.inventory import Inventory
from builder.audit.linking import gaps
from builder.audit.simulation import Simulation, image_failures
from builder.audit.wording import some_of
from builder.loader.contents import text_of
from builder.loader.process import Failure, Opened, Process

_DEFAULT_PLUGIN = "libnccl-net.so"
_CUDART = "libcudart.so"


class NcclSetting(NamedTuple):
    name: str
    value: str
    # This is the file that sets it, or None for the image's ENV.
    file: str | None = None

    def __str__(self) -> str:
        return f"{self.name}={self.value}" + (f" in {self.file}" if self.file else "")


def nccl_settings(inventory: Inventory) -> dict[str, NcclSetting]:
    """The first to set a name wins: the environment, the user's file, and then the system's. NCCL trims nothing."""
    env = inventory.env
    settings = {name: NcclSetting(name, value) for name, value in env.items() if name.startswith("NCCL_")}
    # Without HOME in the image, the launcher decides whose file is read.
    users_file = env.get("NCCL_CONF_FILE") or (env.get("HOME") and f"{env['HOME']}/.nccl.conf")
    for file in filter(None, (users_file, "/etc/nccl.conf")):
        for name, value in re.findall(r"^(NCCL_\w+)=(.*?)\r?$", text_of(inventory.files, file), re.MULTILINE):
            settings.setdefault(name, NcclSetting(name, value, file))
    return settings


def net_plugins(inventory: Inventory) -> list[str]:
    return [path for path in sorted(inventory.shared_objects) if "/libnccl-net" in path]


def plugin_problem(job: Simulation) -> str | None:
    """Why NCCL gets no network plugin, if it gets none."""
    setting = nccl_settings(job.inventory).get("NCCL_NET_PLUGIN")
    chosen = setting.value if setting else ""
    if chosen.lower() == "none":
        return "NCCL_NET_PLUGIN is none"
    names = [name for word in chosen.split(",") if word for name in (word, f"libnccl-net-{word}.so")]
    problems = []
    for name in names or [_DEFAULT_PLUGIN]:
        process = job.process.fork()
        opened = process.dlopen(name, job.libnccl)
        if opened.scope or opened.failures[0].path:
            problems.append(load_problem(job, process, opened) or _start_problem(job, process, opened))
    if problems:
        return problems[0] if all(problems) else None
    wanted = names[-1] if names else _DEFAULT_PLUGIN
    if not (plugins := net_plugins(job.inventory)):
        return "the image has no aws-ofi-nccl plugin"
    if any(job.inventory.files.find(f"{posixpath.dirname(path)}/{wanted}") for path in plugins):
        return f"the loader does not search the folder of {some_of(plugins)}"
    return f"it opens {wanted}, and the image has only {some_of(plugins)}; NCCL_NET_PLUGIN chooses the name"


def load_problem(job: Simulation, process: Process, opened: Opened) -> str | None:
    """Why the call to dlopen fails, if it does."""
    for failure in image_failures(opened):
        if failure.path:
            return f"{failure.path} cannot be loaded: {failure.problem}"
        needer = failure.needed_by.path if failure.needed_by else "the plugin"
        return f"{needer} needs {failure.name}, which the loader does not find"
    for library in opened.new:
        for gap in gaps(process, library, [*process.global_scope, *opened.scope]):
            return gap.describe(job).rstrip(".")
    return None


def _start_problem(job: Simulation, process: Process, opened: Opened) -> str | None:
    plugin = opened.scope[0]
    known = job.libnccl.elf.nccl_plugin_symbols if job.libnccl else ()
    if known and not plugin.elf.defined.intersection(known):
        return f"{plugin.path} offers none of the interfaces of NCCL {job.nccl_version}: {', '.join(known)}"
    for library in opened.scope:
        if _CUDART in library.elf.named_libraries and isinstance(process.search(_CUDART, library), Failure):
            return (
                f"{library.path} opens {_CUDART} by that name, which the loader does not find. The wheels have only "
                f"{_CUDART}.N, so a link to it is needed in a folder on LD_LIBRARY_PATH"
            )
    return None
