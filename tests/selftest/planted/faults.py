"""Each function breaks one thing in the process that calls it. Imports are late, to keep runs short."""

import errno
import os
import signal
import sys
import time
from datetime import timedelta

IS_LAST_RANK = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def _replace(owner, name):
    """Decorates a function that takes the original as its first argument."""

    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


def no_numpy():
    sys.modules["numpy"] = None


def cpu_torch():
    import torch

    torch.version.cuda = None


def wrong_matrix_product():
    import torch

    @_replace(torch, "matmul")
    def _(matmul, left, right):
        product = matmul(left, right)
        product[3, 5] += IS_LAST_RANK
        return product


def corrupt_broadcast():
    import torch.distributed as dist

    @_replace(dist, "broadcast")
    def _(broadcast, buffer, root):
        broadcast(buffer, root)
        buffer[-1] += IS_LAST_RANK


def mpi_sums_nothing():
    from gpu_selftest.checks import mpi

    mpi._MpiCommunicator.all_reduce = lambda self, buffer: None


def gradients_are_summed():
    """The reduction of FSDP2 forgets to divide by the number of ranks."""
    import torch.distributed as dist
    import torch.distributed.fsdp as fsdp

    @_replace(fsdp, "fully_shard")
    def _(fully_shard, module, **options):
        sharded = fully_shard(module, **options)
        sharded.set_all_reduce_hook(lambda gradient: gradient.mul_(dist.get_world_size()))
        return sharded


def checkpoint_loses_momentum():
    from torch.distributed.checkpoint import state_dict

    @_replace(state_dict, "set_state_dict")
    def _(set_state_dict, model, optimizer, **states):
        set_state_dict(model, optimizer, **states)
        optimizer.state.clear()


def old_sampler_padding():
    """As in torch 1.7: the padding is one slice of the indices, which can be too short."""
    from torch.utils.data import DistributedSampler

    @_replace(DistributedSampler, "__iter__")
    def _(iterate, sampler):
        indices = list(range(len(sampler.dataset)))
        indices += indices[: sampler.total_size - len(indices)]
        assert sampler.drop_last or len(indices) == sampler.total_size
        return iterate(sampler)


def padded_evaluation():
    """The usual loop, which counts every sample that the sampler gives it."""
    from torch.utils.data import TensorDataset

    from gpu_selftest.reference import evaluation

    @_replace(evaluation, "evaluate")
    def _(evaluate, model, dataset, *arguments):
        padding = -len(dataset) % int(os.environ["WORLD_SIZE"])
        padded = dataset[[*range(len(dataset)), *range(padding)]]
        return evaluate(model, TensorDataset(*padded), *arguments)


def fork_gives_enomem():
    """As with EFA's huge pages: only once the process group is live."""
    import torch.distributed as dist

    @_replace(os, "fork")
    def _(fork):
        if dist.is_initialized():
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        return fork()


def waiting_ranks_keep_the_short_timeout():
    import torch.distributed as dist

    @_replace(dist, "new_group")
    def _(new_group, **options):
        return new_group(**{**options, "timeout": timedelta(seconds=2)})


def _instead_of_broadcast(action):
    import torch.distributed as dist

    if IS_LAST_RANK:
        dist.broadcast = lambda *_: action()


def killed_rank():
    _instead_of_broadcast(lambda: os.kill(os.getpid(), signal.SIGKILL))


def stalled_rank():
    def stall():
        time.sleep(3600)

    _instead_of_broadcast(stall)


def broken_group():
    import torch.distributed as dist

    def refuse(*_, **__):
        raise dist.DistBackendError("NCCL error in: NCCLUtils.cpp:93\nFailed to initialize any NET plugin")

    dist.init_process_group = refuse


def all_to_all_keeps_its_own():
    import torch.distributed as dist

    @_replace(dist, "all_to_all_single")
    def _(all_to_all, received, sent):
        all_to_all(received, sent)
        if IS_LAST_RANK:
            received.copy_(sent)


def large_broadcast_is_cut_short():
    import torch.distributed as dist

    @_replace(dist, "broadcast")
    def _(broadcast, buffer, root):
        broadcast(buffer[: 1 << 20], root)


def compile_stays_eager():
    import torch

    torch.compile = lambda function, **_: function


def lstm_lacks_its_library():
    import torch

    def fail(*_):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE")

    torch.nn.LSTM.forward = fail


def wrong_fft():
    import torch

    @_replace(torch.fft, "rfft")
    def _(rfft, signals):
        return rfft(signals) * (1 if signals.dtype == torch.float64 else 1.1)


def cpu_plays_the_gpu():
    """With the stand-in driver, all but torch's own kernels then run as they do on a GPU."""
    import torch

    from gpu_selftest.checks import throughput
    from gpu_selftest.rank.context import Context

    Context.device = torch.device("cpu")
    throughput.workload_for = lambda _: throughput.Workload(2, torch.bfloat16, context=16, width=32, heads=2, words=64)


def last_gpu_is_small():
    from gpu_selftest.checks import throughput

    if IS_LAST_RANK:
        throughput.workload_for = lambda _: None


def driver_has_just_started():
    """NVML shows the scrubbing of memory as work, and here that has ended by the fourth reading."""
    from gpu_selftest.nvidia import nvml

    readings = iter(["100"] * 3)

    @_replace(nvml, "health")
    def _(health, uuid):
        os.environ["STANDIN_UTILIZATION"] = next(readings, "0")
        return health(uuid)


def gpu_refuses():
    """It raises what REFUSAL holds in every rank but the first TAKEN ones, where the GPU would be used."""
    from gpu_selftest.checks import devices

    def use_gpu(context):
        if context.driver and context.assignment.rank >= int(os.environ["TAKEN"]):
            raise RuntimeError(os.environ["REFUSAL"])

    devices._require_arithmetic = use_gpu


def slow_link():
    """The last rank is late for each exchange with one partner, so its links are slow and no other is."""
    import torch.distributed as dist

    @_replace(dist, "batch_isend_irecv")
    def _(exchange, operations):
        if IS_LAST_RANK and operations[0].peer == operations[1].peer:
            time.sleep(1.5)
        return exchange(operations)
