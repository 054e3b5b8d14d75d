"""Compile, link and load a CUDA kernel as a stack does at run time. Nothing here needs a GPU."""

from pathlib import Path

import torch
from deepspeed.ops.op_builder.builder import installed_cuda_version
from torch.utils.cpp_extension import load

Path("/tmp/twice.cu").write_text("""
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <cuda_fp16.h>
#include <torch/library.h>

__global__ void twice(__half* values) { values[threadIdx.x] = __hadd(values[threadIdx.x], values[threadIdx.x]); }

void run(at::Tensor values) { twice<<<1, values.numel()>>>(static_cast<__half*>(values.data_ptr())); }
int64_t cublas_major() { int major; cublasGetProperty(MAJOR_VERSION, &major); return major; }
int64_t nvcc_release() { return __CUDACC_VER_MAJOR__ * 10 + __CUDACC_VER_MINOR__; }
TORCH_LIBRARY(twice, library) { library.def("run", run).def("cublas", cublas_major).def("nvcc", nvcc_release); }
""")
load("twice", ["/tmp/twice.cu"], extra_ldflags=["-lcublas"], is_python_module=False)
print("RESULT", torch.ops.twice.nvcc(), torch.ops.twice.cublas(), installed_cuda_version())
