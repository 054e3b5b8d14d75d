"""Choose among this machine's GPUs. A sandbox sees only those whose device files it is given."""

from dataclasses import dataclass
from pathlib import Path

import pynvml

from builder.engine.protocol import Gpus
from builder.engine.sandbox.driver import Driver, find_driver
from builder.errors import EnvironmentFault, InputError

_DEVICES = Path("/dev")
_ALWAYS_NEEDED = ("nvidiactl", "nvidia-uvm")


@dataclass(frozen=True)
class GivenGpus:
    driver: Driver
    devices: tuple[Path, ...]


@dataclass(frozen=True)
class _Gpu:
    index: int
    uuid: str
    # It numbers the device file, and need not be the index.
    minor: int


def give_gpus(gpus: Gpus) -> GivenGpus:
    if gpus.cdi_devices:
        raise InputError("--cdi is for Docker. In the sandbox, choose GPUs with --gpus.")
    wanted = gpus.wanted
    version, present = _ask_nvml()
    names = [*(f"nvidia{gpu.minor}" for gpu in _chosen(wanted, present)), *_ALWAYS_NEEDED]
    devices = tuple(_DEVICES / name for name in dict.fromkeys(names))
    for missing in (device for device in devices if not device.exists()):
        raise EnvironmentFault(f"This machine has no {missing}. `nvidia-modprobe -u -c0` makes NVIDIA's device files.")
    return GivenGpus(find_driver(version), devices)


def _ask_nvml() -> tuple[str, list[_Gpu]]:
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return pynvml.nvmlSystemGetDriverVersion(), [
                _Gpu(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetMinorNumber(handle))
                for index, handle in enumerate(handles)
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise EnvironmentFault(
            f"The sandbox cannot give the container a GPU. NVML says: {error}. Without a GPU, test with --cpu."
        ) from None


def _chosen(wanted: int | tuple[str, ...] | None, present: list[_Gpu]) -> list[_Gpu]:
    if not isinstance(wanted, tuple):
        if len(present) < (wanted or 1):
            raise EnvironmentFault(f"This machine has {len(present)} GPUs, and --gpus asks for {wanted or 'some'}.")
        return present[:wanted]
    by_name = {name: gpu for gpu in present for name in (str(gpu.index), gpu.uuid)}
    for unknown in (name for name in wanted if name not in by_name):
        raise EnvironmentFault(f"This machine has no GPU '{unknown}'. See `nvidia-smi --list-gpus`.")
    return [by_name[name] for name in wanted]
