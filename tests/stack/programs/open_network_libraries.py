"""Opens what NCCL and its plugin open by name, and has libibverbs look at an adapter that is only files."""

import ctypes
import json
import os
from pathlib import Path

import torch

ADAPTER = {
    "/tmp/sys/class/infiniband_verbs/abi_version": "6",
    "/tmp/sys/class/infiniband_verbs/uverbs0/abi_version": "1",
    "/tmp/sys/class/infiniband_verbs/uverbs0/dev": "231:192",
    "/tmp/sys/class/infiniband_verbs/uverbs0/ibdev": "mlx5_0",
    "/tmp/sys/class/infiniband/mlx5_0/node_type": "1: CA",
    # These are the PCI ids of a ConnectX-6.
    "/tmp/sys/class/infiniband/mlx5_0/device/modalias": "pci:v000015B3d0000101Bsv000015B3sd00000007bc02sc07i00",
    "/dev/infiniband/uverbs0": "",
}
for name, text in ADAPTER.items():
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(f"{text}\n")
os.environ["SYSFS_PATH"] = "/tmp/sys"

verbs = ctypes.CDLL("libibverbs.so.1")
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_get_device_name.restype = ctypes.c_char_p
count = ctypes.c_int()
devices = verbs.ibv_get_device_list(ctypes.byref(count))
adapters = [verbs.ibv_get_device_name(ctypes.c_void_p(device)).decode() for device in devices[: count.value]]

ctypes.CDLL("libcudart.so")
mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libcudart" in line}
print(json.dumps({"adapters": adapters, "runtimes": sorted(mapped), "cuda": torch.version.cuda}))
