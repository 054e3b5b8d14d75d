"""torch.compile builds a kernel, with Triton on a GPU and with the C++ compiler on the CPU."""

from __future__ import annotations

import os

import torch
from torch import Tensor
from torch._inductor import config as inductor_config

from gpu_selftest.rank.context import Context
from gpu_selftest.result import Outcome, not_applicable, passed
from gpu_selftest.rules import Failure, Rule

_OLDEST_TRITON_GPU = (7, 0)
_OFF_SWITCHES = ("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE")


def _function(values: Tensor) -> tuple[Tensor, bool]:
    return (values.sin() * values + 1).relu(), torch.compiler.is_compiling()


def run(context: Context) -> Outcome:
    if switch := next((name for name in _OFF_SWITCHES if os.environ.get(name) == "1"), None):
        return not_applicable(f"{switch}=1 switches torch.compile off, so no compiler was tested")
    device = context.device
    if os.statvfs(context.assignment.scratch).f_flag & os.ST_NOEXEC:
        detail = "every writable folder is mounted noexec, so no compiled kernel can be loaded"
        raise Failure(Rule.NONROOT, f"{detail}: mount /tmp with exec, or set TMPDIR")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _OLDEST_TRITON_GPU:
        raise Failure(Rule.ARCH_MISMATCH, "Triton needs a GPU of compute capability 7.0 or later")

    values = torch.linspace(-4, 4, 1024, device=device)
    expected, _ = _function(values)
    # A scalar C++ kernel: finding the CPU's vector instructions takes one compiler run for each kind.
    # Not through `options`, where older releases refuse to change this setting's type.
    inductor_config.cpp.vec_isa_ok = False
    got, was_compiled = torch.compile(_function, fullgraph=True)(values)
    # With TORCHDYNAMO_SUPPRESS_ERRORS, a broken compiler makes torch.compile run the plain function.
    if not was_compiled:
        raise Failure(Rule.JIT_TOOLCHAIN, "torch.compile fell back to eager mode, and built no kernel")
    if not torch.allclose(got, expected, atol=1e-5):
        error = (got - expected).abs().max().item()
        raise Failure(Rule.GPU_FAULT, f"the compiled kernel differs from eager mode by {error:g}")
    return passed(f"a {'Triton' if device.type == 'cuda' else 'C++'} kernel was built, and matches eager mode")
