"""Shards a model over all ranks, with either generation of FSDP."""

from __future__ import annotations

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from gpu_selftest.reference.model import Block


def has_fsdp2(device: torch.device) -> bool:
    # On the CPU, FSDP2 crashes in torch 2.6. In 2.8 it trains wrongly: gloo sums when asked to average.
    serves_device = device.type == "cuda" or torch.__version__ >= "2.9"
    return serves_device and hasattr(torch.distributed.fsdp, "fully_shard")


def has_bf16(device: torch.device) -> bool:
    # `is_bf16_supported` also says yes where torch only emulates it.
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)


def shard_with_fsdp2(model: nn.Module, device: torch.device, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Computes in `dtype`, but keeps weights and sums gradients in float32.

    Needs torch 2.6 on a GPU, and 2.9 on the CPU.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    # Blocks first, then the root with what is left: only one block at a time is whole in memory.
    for module in [*(m for m in model.modules() if isinstance(m, Block)), model]:
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def shard_with_fsdp1(model: nn.Module, device: torch.device, dtype: torch.dtype = torch.float32) -> nn.Module:
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    precision = MixedPrecision(param_dtype=dtype, reduce_dtype=torch.float32)
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        mixed_precision=None if dtype == torch.float32 else precision,
        device_id=device,
        use_orig_params=True,
    )
