"""The libraries that torch, cuDNN and NVRTC open by name at their first use. No list of needs shows them."""

import re
from collections.abc import Iterator

from builder.audit.linking import failure_finding
from builder.audit.simulation import Simulation, image_failures
from builder.loader.contents import elf_of
from builder.loader.process import Library, Process
from builder.rules.findings import Finding, finding

_NO_NVRTC = "operators that torch compiles on first use fail"
# Each row says who opens what, and what fails without it. The names come from the opener's own constants, so they
# follow its release. cuDNN's engines are not here, since it chooses among those that it finds.
_OPENED_LATE = (
    ("libtorch_cuda.so", r"libtorch_cuda_linalg\.so", "linear algebra on the GPU fails"),
    ("libcudnn.so", r"libcudnn_graph\.so", "every call of cuDNN fails"),
    ("libcudnn.so", r"libcudnn_ops\w*\.so", "batch norm and recurrent layers fail"),
    ("libcudnn.so", r"libcudnn_cnn\w*\.so", "cuDNN's convolution calls fail"),
    ("libcudnn.so", r"libcudnn_adv\w*\.so", "recurrent layers and the CTC loss fail"),
    ("libnvrtc.so", r"libnvrtc-builtins\.so[.\d]+", _NO_NVRTC),
)


def check_late_libraries(job: Simulation) -> Iterator[Finding]:
    process = job.process.fork()
    for name in _nvrtc_names(job):
        if not process.loaded(name):
            yield from _check_opening(process, job.libtorch_cuda, name, _NO_NVRTC)
    for opener in process.libraries:
        for prefix, pattern, consequence in _OPENED_LATE:
            if opener.name.startswith(prefix):
                for name in filter(re.compile(pattern).fullmatch, opener.elf.named_libraries):
                    yield from _check_opening(process, opener, _with_version(name, opener), consequence)


def _nvrtc_names(job: Simulation) -> list[str]:
    """torch puts NVRTC's name together as it runs, but ships a small library that is linked to the same one."""
    torch = job.inventory.torch
    elf = torch and job.libtorch_cuda and elf_of(job.inventory.files, f"{torch.folder}/lib/libcaffe2_nvrtc.so")
    missed = {failure.name for step in job.torch_steps for failure in step.failures}
    return [name for name in elf.needed if name.startswith("libnvrtc") and name not in missed] if elf else []


def _with_version(name: str, opener: Library) -> str:
    """cuDNN adds its own major version to the names of its parts."""
    return name + (opener.elf.soname or "").partition(".so")[2] if name.endswith(".so") else name


def _check_opening(process: Process, opener: Library | None, name: str, consequence: str) -> Iterator[Finding]:
    for failure in image_failures(process.dlopen(name, opener)):
        if failure.name == name and not failure.path:
            who = opener.name if opener else "torch"
            message = f"{who} opens {name} by name, and the loader does not find it, so {consequence}."
            yield finding("missing-library", message)
        else:
            yield failure_finding(failure)
