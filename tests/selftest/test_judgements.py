"""Decisions that are functions of plain data: error texts, losses and sampler output."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.torch_version import TorchVersion
from torch.utils.data import DistributedSampler

from gpu_selftest.checks import fsdp, sampler, throughput
from gpu_selftest.checks.eval import DISTINCT_SAMPLES, held_out, train_alike
from gpu_selftest.diagnose import diagnose
from gpu_selftest.reference.model import build_model
from gpu_selftest.rules import Failure, Rule


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("CUDA error: no kernel image is available for execution on the device", "arch-mismatch"),
        ("CUDA error: the provided PTX was compiled with an unsupported toolchain.", "ptx-unsupported"),
        ("Error 802: system not yet initialized", "fabric-manager"),
        ("Error 803: system has unsupported display driver / cuda driver combination", "cuda-compat"),
        ("The NVIDIA driver on your system is too old (found version 12040).", "driver-too-old"),
        ("NCCL WARN Error: failed to extend /dev/shm/nccl-Ab3 to 9637892 bytes", "shm-too-small"),
        ("It is possible that dataloader's workers are out of shared memory.", "shm-too-small"),
        ("NCCL WARN Cuda failure 101 'invalid device ordinal'", "gpu-binding"),
        ("NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "memlock"),
        ("NCCL WARN Error: network Libfabric not found.", "efa-fallback"),
        ("NCCL WARN Error: network IB not found.", "ib-fallback"),
        ("CUDA out of memory. Tried to allocate 64.00 MiB.", "gpu-out-of-memory"),
        ("NCCL WARN Cuda failure 2 'out of memory'", "gpu-out-of-memory"),
        ("Expected 'True' or 'False' at index 2 in ConfigTokenizer but got 'true'", "bad-variable"),
        ("Error : no algorithm/protocol available for function AllGather with datatype ncclInt8.", "bad-variable"),
        ("nvrtc: error: failed to open libnvrtc-builtins.so.13.0.", "missing-library"),
        ("Error in dlopen: libcusolver.so.12: cannot open shared object file", "missing-library"),
        ("[enforce fail at device.cc:84] ifa != nullptr. Unable to find address for: ens5", "network-unreachable"),
        ("NCCL WARN Bootstrap : no socket interface found", "network-unreachable"),
        ("ModuleNotFoundError: No module named 'torch'", "no-torch"),
        ("KeyError: 'getpwuid(): uid not found: 1234'", "nonroot"),
        ("ZeroDivisionError: division by zero", "selftest-error"),
    ],
)
def test_an_error_text_gives_its_rule(text, rule):
    assert diagnose(text, Rule.SELFTEST_ERROR) == rule


LOSSES = [4.0, 3.5, 3.0, 2.5, 2.0, 1.5, 1.2, 1.0]
HEALTHY = {
    "parameters_by_rank": [51, 49],
    "losses": LOSSES,
    "resumed_losses": LOSSES[5:],
    "bf16_losses": [loss * 1.001 for loss in LOSSES],
}


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"parameters_by_rank": [100, 100]}, "not sharded"),
        ({"parameters_by_rank": [100, 0]}, "not sharded"),
        ({"losses": [*LOSSES[:-1], float("nan")]}, "at step 8"),
        ({"bf16_losses": [4.0] * 8}, "bf16 and float32 losses differ"),
        ({"bf16_losses": LOSSES}, "it was not used"),
    ],
)
def test_what_is_wrong_with_a_training(change, problem):
    assert fsdp.find_problem(HEALTHY, LOSSES, parameters=100) is None
    assert problem in fsdp.find_problem({**HEALTHY, **change}, LOSSES, parameters=100)


def test_a_loss_that_does_not_fall_even_unsharded():
    flat = [4.0] * 8
    assert "does not fall" in fsdp.find_problem({**HEALTHY, "losses": flat}, flat, parameters=100)


@pytest.mark.parametrize(
    ("version", "device", "generations"),
    [("2.8.0", "cpu", ["FSDP1"]), ("2.8.0", "cuda", ["FSDP2", "FSDP1"]), ("2.10.0+cu128", "cpu", ["FSDP2", "FSDP1"])],
)
def test_fsdp2_is_left_out_where_torch_cannot_run_it_on_the_cpu(monkeypatch, version, device, generations):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert list(fsdp.sharding_methods(torch.device(device))) == generations


TINY = throughput.Workload(2, torch.bfloat16, context=16, width=32, heads=2, words=64)


def test_throughput_is_the_tokens_of_a_step_over_its_time(monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.count(step=0.5).__next__)
    monkeypatch.setattr(throughput, "time", clock)
    assert throughput.tokens_per_second(TINY, torch.device("cpu")) == 2 * 16 / 0.5


def test_a_training_that_learns_nothing_has_no_throughput(monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: None)
    with pytest.raises(Failure, match="does not fall"):
        throughput.tokens_per_second(TINY, torch.device("cpu"))


@pytest.mark.parametrize(
    ("mib", "capability", "ending"),
    [
        (81000, (9, 0), "16 x 2048 tokens, bfloat16"),
        (22500, (8, 6), "4 x 2048 tokens, bfloat16"),
        (14900, (7, 5), "2 x 2048 tokens, float16"),
        (8000, (8, 6), "None"),
    ],
)
def test_the_workload_is_sized_to_the_gpu(monkeypatch, mib, capability, ending):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=mib << 20))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert str(throughput.workload_for(torch.device("cuda"))).endswith(ending)


class IgnoresTheEpoch(DistributedSampler):
    def set_epoch(self, epoch):
        pass


class ShufflesByRank(DistributedSampler):
    def set_epoch(self, epoch):
        super().set_epoch(epoch + 100 * self.rank)


class DoesNotPad(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, len(self.dataset), self.num_replicas))


class PadsWithTheLastSample(DistributedSampler):
    def __iter__(self):
        return (min(i, len(self.dataset) - 1) for i in range(self.rank, self.total_size, self.num_replicas))


class NeverRepeatsAnOrder(DistributedSampler):
    calls = 0

    def set_epoch(self, epoch):
        self.calls += 1
        super().set_epoch(self.calls)


@pytest.mark.parametrize(
    ("broken", "problem"),
    [
        (IgnoresTheEpoch, "set_epoch does not change the order"),
        (ShufflesByRank, "is repeated before all others are dealt"),
        (DoesNotPad, "each rank should get 6 samples"),
        (PadsWithTheLastSample, "the padding does not repeat the first samples"),
        (NeverRepeatsAnOrder, "one epoch gives two different orders"),
    ],
)
def test_what_is_wrong_with_a_sampler(monkeypatch, broken, problem):
    case = sampler.Case(samples=21, replicas=4, shuffle=True, drop_last=False)

    def judge():
        return sampler.find_problem(case, [sampler.deal(case, rank) for rank in range(4)])

    assert judge() is None
    monkeypatch.setattr(sampler, "DistributedSampler", broken)
    assert problem in judge()


def test_no_prediction_of_the_evaluated_model_is_close_enough_to_a_tie_for_rounding_to_flip_it():
    device = torch.device("cpu")
    model = train_alike(build_model(device), device)
    best_two = model(held_out(DISTINCT_SAMPLES)[:, :-1]).topk(2).values
    assert (best_two[..., 0] - best_two[..., 1]).min() > 1e-3
