"""The causes that a failed check can name. The builder holds the fix for each."""

from __future__ import annotations

from enum import Enum
from typing import Any


class Rule(str, Enum):
    CUDA_COMPAT = "cuda-compat"
    DRIVER_TOO_OLD = "driver-too-old"
    STUB_LIBCUDA = "stub-libcuda"
    DRIVER_LIBS_IN_IMAGE = "driver-libs-in-image"
    GPU_NOT_INJECTED = "gpu-not-injected"
    FABRIC_MANAGER = "fabric-manager"
    ARCH_MISMATCH = "arch-mismatch"
    PTX_UNSUPPORTED = "ptx-unsupported"
    CPU_TORCH = "cpu-torch"
    GPU_BINDING = "gpu-binding"
    SHM_TOO_SMALL = "shm-too-small"
    MEMLOCK = "memlock"
    NCCL_SKEW = "nccl-skew"
    EFA_FALLBACK = "efa-fallback"
    IB_FALLBACK = "ib-fallback"
    MISSING_ADAPTER = "missing-adapter"
    SLOW_NODE = "slow-node"
    EFA_FORK_ENOMEM = "efa-fork-enomem"
    RANK_DESYNC_TIMEOUT = "rank-desync-timeout"
    FSDP_CHECKPOINT_HANG = "fsdp-checkpoint-hang"
    SAMPLER = "sampler"
    JIT_TOOLCHAIN = "jit-toolchain"
    NONROOT = "nonroot"
    GPU_FAULT = "gpu-fault"
    COLLECTIVE_MISMATCH = "collective-mismatch"
    LOW_BANDWIDTH = "low-bandwidth"
    FSDP_MISMATCH = "fsdp-mismatch"
    RANK_CRASHED = "rank-crashed"
    USER_CHECK = "user-check"
    GPU_BUSY = "gpu-busy"
    GPU_UNHEALTHY = "gpu-unhealthy"
    GPU_OUT_OF_MEMORY = "gpu-out-of-memory"
    BAD_VARIABLE = "bad-variable"
    MISSING_LIBRARY = "missing-library"
    UNDEFINED_SYMBOL = "undefined-symbol"
    LIBRARY_FAULT = "library-fault"
    NO_TORCH = "no-torch"
    PACKAGE_IMPORT = "package-import"
    NETWORK_UNREACHABLE = "network-unreachable"
    PORT_IN_USE = "port-in-use"
    SELFTEST_ERROR = "selftest-error"


# A run that fails for one of these says nothing about the image.
NODE_FAULTS = (Rule.GPU_BUSY, Rule.GPU_UNHEALTHY, Rule.MISSING_ADAPTER, Rule.SLOW_NODE)


class Failure(Exception):
    """A fault whose cause is known. Keyword arguments become the check's `data`."""

    def __init__(self, rule: Rule, detail: str, **data: Any) -> None:
        super().__init__(detail)
        self.rule = rule
        self.detail = detail
        self.data = data
