"""Names the cause of an error that torch, CUDA or NCCL reported only as text."""

from __future__ import annotations

import re

from gpu_selftest.rules import Rule

_LONGEST_DESCRIPTION = 1000
# The first match wins, so a cause comes before the symptoms that it also produces.
_SIGNATURES = {
    Rule.NCCL_SKEW: r"undefined symbol: p?nccl|libnccl\.so\S*: cannot open|Mismatched NCCL version",
    Rule.CUDA_COMPAT: r"unsupported display driver / cuda driver|forward compatibility was attempted",
    Rule.FABRIC_MANAGER: r"system not yet initialized",
    Rule.STUB_LIBCUDA: r"driver is a stub library",
    Rule.DRIVER_TOO_OLD: r"driver version is insufficient|driver on your system is too old|newer CUDA driver",
    Rule.ARCH_MISMATCH: r"no kernel image is available|CUBLAS_STATUS_ARCH_MISMATCH",
    Rule.PTX_UNSUPPORTED: r"PTX was compiled with an unsupported toolchain",
    Rule.GPU_BINDING: r"Duplicate GPU detected|Ranks are using the same GPU|invalid device ordinal|busy or unavailable",
    Rule.SHM_TOO_SMALL: (
        r"out of shared memory|unable to (allocate shared memory|write to file </torch_)"
        r"|(creating shared memory segment|failed to extend) \S*nccl-"
    ),
    Rule.MEMLOCK: r"ibv_(reg_mr|create_cq|create_qp)\w* failed|Failure to post internal receive buffers",
    Rule.EFA_FORK_ENOMEM: r"os\.fork\(\)[\s\S]*\[Errno 12\]",
    Rule.IB_FALLBACK: r"network IB not found",
    Rule.EFA_FALLBACK: r"network (AWS )?Libfabric not found|Failed to initialize any NET plugin",
    Rule.GPU_OUT_OF_MEMORY: r"CUDA (error: )?out of memory|Cuda failure (2 )?'out of memory'|_ALLOC_FAILED",
    Rule.GPU_FAULT: r"uncorrectable (ECC|NVLink) error",
    Rule.BAD_VARIABLE: (
        r"ConfigTokenizer|CachingAllocator option|Unrecognized key .* allocator|argument for expandable_segments"
        r"|no algorithm/protocol available|Unrecognized element token|Invalid value for environment variable"
    ),
    Rule.NETWORK_UNREACHABLE: r"Unable to find address for|no socket interface found|NET/Socket : no interface found",
    Rule.MISSING_LIBRARY: (
        r"cannot open shared object file|SUBLIBRARY_(UNAVAILABLE|LOADING_FAILED)|failed to open libnvrtc"
        r"|lib\S+ not found in the system path"
    ),
    Rule.UNDEFINED_SYMBOL: r"undefined symbol",
    Rule.NO_TORCH: r"No module named 'torch'",
    Rule.NONROOT: (r"getpwuid\(\)|No username set|Read-only file system|\[Errno 13\]|failed to map segment"),
    Rule.RANK_DESYNC_TIMEOUT: (r"Timed out waiting \d+ms|collective operation timeout|failed to pass monitoredBarrier"),
}


def diagnose(text: str, default: Rule) -> Rule:
    return next((rule for rule, pattern in _SIGNATURES.items() if re.search(pattern, text)), default)


def describe(error: BaseException) -> str:
    """The error on one line. NVRTC prints a whole kernel before its reason, so a long one keeps its end too."""
    text, half = " ".join(f"{type(error).__name__}: {error}".split()), _LONGEST_DESCRIPTION // 2
    return text if len(text) <= _LONGEST_DESCRIPTION else f"{text[:half]} ... {text[-half:]}"


def is_echo(text: str) -> bool:
    """Whether an error only says that another rank went away."""
    return bool(
        re.search(
            r"Connection (closed|reset) by peer|remote process exited|Broken pipe|Connection was likely closed", text
        )
    )
