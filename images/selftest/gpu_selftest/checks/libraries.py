"""One small operation for each library that torch opens only when it is first needed, compared with the CPU."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_selftest.diagnose import describe, diagnose
from gpu_selftest.rank.context import Context
from gpu_selftest.result import Outcome, passed
from gpu_selftest.rules import Failure, Rule

# The error is the norm of the difference from float64, over the norm of that result. On an H200, bf16 gave 3e-3.
_TOLERANCE = 3e-2
# This is how torch declines a kind of attention that it does not have for a GPU.
_NOT_OFFERED = re.compile("No available kernel|No viable backend")


@dataclass(frozen=True)
class Operation:
    name: str
    function: Callable[..., Tensor]
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype = torch.float32
    is_differentiated: bool = True


def run(context: Context) -> Outcome:
    device = context.device
    errors, not_offered, problems, rules = {}, [], [], []
    for operation in operations(device):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                errors[operation.name] = error = _error_of(operation, device)
        except RuntimeError as problem:
            if _NOT_OFFERED.search(str(problem)):
                not_offered.append(operation.name)
            else:
                problems.append(f"{operation.name}: {describe(problem)}")
                rules.append(diagnose(str(problem), Rule.LIBRARY_FAULT))
        else:
            if not error < _TOLERANCE:
                problems.append(f"{operation.name} differs from float64 on the CPU by {error:.2g}")
    if problems:
        raise Failure(rules[0] if rules else Rule.LIBRARY_FAULT, "; ".join(problems))
    detail = f"{len(errors)} operations match float64 on the CPU to {max(errors.values()):.0e}"
    return passed(detail + "".join(f"; torch has no {name} here" for name in not_offered), errors=errors)


def operations(device: torch.device) -> Iterator[Operation]:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    short = torch.bfloat16 if capability and capability >= (8, 0) else torch.float32
    square, images, heads = (256, 256), [(8, 16, 32, 32), (16, 16, 3, 3)], (2, 4, 256, 64)
    yield Operation("matrix product (cuBLAS)", torch.matmul, [square] * 2, short)
    yield Operation("product with a bias (cuBLASLt)", functional.linear, [square, square, (256,)], short)
    yield Operation("convolution (cuDNN)", functional.conv2d, [*images])
    yield Operation("batch norm (cuDNN)", _batch_norm, [(8, 16, 8, 8)], is_differentiated=False)
    yield Operation("LSTM (cuDNN)", _lstm, [(8, 4, 16)])
    yield Operation("FFT (cuFFT)", _fft, [(8, 1000)])
    yield Operation("singular values (cuSOLVER)", torch.linalg.svdvals, [(64, 64)], is_differentiated=False)
    yield Operation("sparse product (cuSPARSE)", _sparse_product, [(64, 64)] * 2, is_differentiated=False)
    yield Operation("run-time kernel (NVRTC)", _doubled, [(256,)], is_differentiated=False)
    backends = {"flash": SDPBackend.FLASH_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}
    # Only there does torch choose cuDNN's attention by itself. Elsewhere its faults would harm no one's work.
    if capability and capability[0] in (9, 10) and torch.__version__ >= "2.9":
        backends["cuDNN"] = SDPBackend.CUDNN_ATTENTION
    for name, backend in backends.items():
        yield Operation(f"{name} attention", partial(_attention, backend), [heads] * 3, short)


def _error_of(operation: Operation, device: torch.device) -> float:
    """The largest among the output and the gradients, or NaN if any is that."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(operation.dtype) for shape in operation.shapes]
    got = _results(operation, [tensor.to(device, copy=True) for tensor in inputs])
    expected = _results(operation, [tensor.double() for tensor in inputs])
    errors = [(got[index] - exact).norm() / exact.norm() for index, exact in enumerate(expected)]
    return torch.stack(errors).max().item()


def _results(operation: Operation, inputs: list[Tensor]) -> list[Tensor]:
    inputs = [tensor.requires_grad_(operation.is_differentiated) for tensor in inputs]
    output = operation.function(*inputs)
    gradients = torch.autograd.grad(output.square().sum(), inputs) if operation.is_differentiated else ()
    return [tensor.detach().double().cpu() for tensor in (output, *gradients)]


def _attention(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH if query.dtype == torch.float64 else backend):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def _batch_norm(images: Tensor) -> Tensor:
    """Without a weight and a bias, torch would not ask cuDNN."""
    channels = images[0, :, 0, 0]
    return functional.batch_norm(images, None, None, torch.ones_like(channels), torch.zeros_like(channels), True)


def _lstm(sequences: Tensor) -> Tensor:
    torch.manual_seed(1)
    output: Tensor = torch.nn.LSTM(16, 16).to(sequences.device, sequences.dtype)(sequences)[0]
    return output


def _fft(signals: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.rfft(signals))


def _sparse_product(left: Tensor, right: Tensor) -> Tensor:
    return left.relu().to_sparse_csr() @ right


def _doubled(values: Tensor) -> Tensor:
    """torch's own run-time kernels, such as erfcx, take over ten seconds to compile, and this one a tenth."""
    if not values.is_cuda:
        return values + values
    doubled: Tensor = torch.cuda.jiterator._create_jit_fn("template <typename T> T doubled(T x) { return x + x; }")(
        values
    )
    return doubled
