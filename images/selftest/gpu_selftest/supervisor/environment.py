"""Gives a rank what it needs to run as any user on a read-only root."""

from __future__ import annotations

import os

from gpu_selftest import network
from gpu_selftest.rank.assignment import Assignment
from gpu_selftest.rules import Failure, Rule
from gpu_selftest.supervisor.local_network import local_settings, shared_gpu_settings

# DataLoader workers put a Unix socket below the scratch folder, and its path must fit in 108 bytes.
_LONGEST_PARENT = 48


def scratch_parent() -> str:
    """A writable folder, if possible one from which a compiled kernel may be loaded."""
    candidates = [os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "/dev/shm"]
    writable = [
        folder
        for folder in candidates
        if folder.startswith("/") and len(folder) <= _LONGEST_PARENT and os.access(folder, os.W_OK | os.X_OK)
    ]
    if not writable:
        tried = ", ".join(filter(None, candidates))
        raise Failure(Rule.NONROOT, f"uid {os.getuid()} on {network.node_name()} can write none of {tried}")
    return min(writable, key=lambda folder: bool(os.statvfs(folder).f_flag & os.ST_NOEXEC))


def rank_environment(assignment: Assignment, keep_network: bool = False) -> dict[str, str]:
    scratch = assignment.scratch
    defaults = {
        # torch asks getpass for a name, which fails for a uid that has no passwd entry.
        "USER": f"uid{os.getuid()}",
        # Ranks share the cores of their node.
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # torch sets this before it starts CUDA, but here the driver is started before torch.
        "CUDA_MODULE_LOADING": "LAZY",
    }
    # Left alone, gloo takes whatever the host name resolves to: nothing, or a loopback address.
    if interface := network.interface_towards(assignment.lead_address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    env = {
        **defaults,
        **os.environ,
        "RANK": str(assignment.rank),
        "LOCAL_RANK": str(assignment.local_rank),
        "WORLD_SIZE": str(assignment.world_size),
        "TMPDIR": scratch,
        # Empty caches: a kernel from an earlier run would hide a broken compiler.
        "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor",
        "TRITON_CACHE_DIR": f"{scratch}/triton",
        "PYTORCH_KERNEL_CACHE_PATH": scratch,
        # Only NCCL's log says which transport it chose.
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV",
        "NCCL_DEBUG_FILE": str(assignment.nccl_log),
    }
    if assignment.shares_gpu:
        env |= shared_gpu_settings(assignment)
    if network.is_loopback(assignment.lead_address) and not keep_network:
        env |= local_settings()
    if assignment.device == "cpu":
        # Where torch sees a GPU, it adds NCCL to the gloo group of a device mesh.
        env["CUDA_VISIBLE_DEVICES"] = ""
    if not os.access(env.get("HOME", ""), os.W_OK):
        env["HOME"] = scratch
    # NGC images force TF32, whose rounding would blur the comparison with an unsharded model.
    env.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    return env
