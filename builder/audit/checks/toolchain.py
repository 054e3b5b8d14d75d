"""What Triton compiles with while a job runs."""

from collections.abc import Iterator

from builder.audit.inventory import Inventory
from builder.loader.python import which
from builder.rules.findings import Finding, finding

_TRITONS_SOURCES = ("triton/backends/nvidia/driver.c", "triton/backends/nvidia/include/cuda.h")


def check_toolchain(inventory: Inventory) -> Iterator[Finding]:
    """Warnings, because a job that uses neither torch.compile nor a Triton kernel never notices."""
    files, env, python = inventory.files, inventory.env, inventory.python
    if not any(files.find(f"{site}/triton") for site in python.sites):
        return
    compilers = env.get("CC", "").split()[:1] or ["gcc", "clang"]
    if not which(files, env, *compilers):
        message = f"Triton needs a C compiler when it runs, and PATH has no {' or '.join(compilers)}."
        yield finding("jit-toolchain", message, severity="warning")
    # Trimming a wheel's headers and sources is harmless, except for these.
    triton = inventory.distribution("triton")
    for path in _TRITONS_SOURCES:
        if triton and path in inventory.records[triton] and not files.find(f"{triton.site}/{path}"):
            message, fix = f"Triton compiles its {path} when it runs, and that is gone.", "Spare it when trimming."
            yield finding("jit-toolchain", message, severity="warning", fix=fix).about(triton.name)
    # A virtual environment has no headers of its own.
    prefixes = [files.real_path(python.program).rpartition("/bin/")[0]] if python.program else []
    prefixes += [python.home.removesuffix("/bin")] if python.home else []
    folders = [f"{prefix}/include/python{python.version or '3.*'}" for prefix in prefixes or ("/usr", "/usr/local")]
    elsewhere = [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in env.get(name, "").split(":") if folder]
    if not any(files.glob(f"{folder}/Python.h") for folder in (*folders, *elsewhere)):
        message = f"Triton needs Python.h when it runs, and there is none in {folders[-1]}."
        yield finding("jit-toolchain", message, severity="warning")
