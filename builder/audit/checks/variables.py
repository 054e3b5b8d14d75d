"""Values of CUDA's and torch's variables that cannot work, or that slow every job down."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from builder.audit.inventory import Inventory
from builder.errors import did_you_mean
from builder.rules.findings import Finding, finding
from builder.rules.versions import is_older, major_minor


class _Values(NamedTuple):
    described: str
    accepts: Callable[[str], object]


def _matching(described: str, pattern: str) -> _Values:
    return _Values(described, re.compile(pattern).fullmatch)


def _number(described: str, is_allowed: Callable[[float], bool]) -> _Values:
    """C++ reads a number from the start of the text, and does not mind what follows."""
    start = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
    return _Values(described, lambda text: (found := start.match(text)) and is_allowed(float(found[0])))


def _is_power_of_two(number: float) -> bool:
    return int(number).bit_count() == 1


_BOOLEAN = _matching("True or False", "True|False")
_NUMBER = _number("a number", lambda _: True)
_SWITCH = _matching("1, 0, true, false, yes or no", "(?i)[01tfyn]|true|false|yes|no")
_ANYTHING = _matching("a value", ".+")

# These follow c10/core/AllocatorConfig.cpp and c10/cuda/CUDAAllocatorConfig.cpp.
_ALLOCATOR_OPTIONS = {
    "backend": _matching("native or cudaMallocAsync", "native|cudaMallocAsync"),
    "garbage_collection_threshold": _number("a number between 0 and 1", lambda number: 0 < number < 1),
    "per_process_memory_fraction": _number("a number from 0 to 1", lambda number: 0 <= number <= 1),
    "max_split_size_mb": _number("20 or more", lambda number: number >= 20),
    "max_non_split_rounding_mb": _number("20 or more", lambda number: number >= 20),
    "pinned_num_register_threads": _number("a power of two up to 128", lambda n: _is_power_of_two(n) and n <= 128),
    "roundup_power2_divisions": _matching("a power of two, or a list in brackets", r"\[.*\]|1|2|4|8|16|32|64|\d{3,}"),
    **dict.fromkeys(["expandable_segments_reserve", "expandable_segments_reserve_by_class"], _ANYTHING),
    **dict.fromkeys(
        [
            "large_segment_size_mb",
            "pinned_max_cached_size_mb",
            "pinned_max_round_threshold_mb",
            "pinned_reserve_segment_size_mb",
        ],
        _NUMBER,
    ),
    **dict.fromkeys(
        [
            "expandable_segments",
            "graph_capture_record_stream_reuse",
            "pinned_free_catch_all",
            "pinned_use_background_threads",
            "pinned_use_cuda_host_register",
            "pinned_use_hip_host_register",
            "release_lock_on_cudamalloc",
            "release_lock_on_hipmalloc",
            "throw_on_cudamalloc_oom",
        ],
        _BOOLEAN,
    ),
}
# A later torch may have options that are not above.
_NEWEST_KNOWN_TORCH = "2.16"
_READS_ALLOC_CONF_SINCE = "2.10"

# These follow debug.cpp and ProcessGroupNCCL.cpp in torch/csrc/distributed/c10d.
_DISTRIBUTED = {
    "TORCH_DISTRIBUTED_DEBUG": _matching("OFF, INFO or DETAIL", "(?i)off|info|detail"),
    **{
        f"TORCH_NCCL_{name}": _SWITCH
        for name in ("BLOCKING_WAIT", "DESYNC_DEBUG", "DUMP_ON_TIMEOUT", "ENABLE_MONITORING", "NAN_CHECK")
    },
    **{
        f"TORCH_NCCL_{name}": _NUMBER for name in ("ASYNC_ERROR_HANDLING", "HEARTBEAT_TIMEOUT_SEC", "TRACE_BUFFER_SIZE")
    },
}
_DEBUGGING = {
    "CUDA_LAUNCH_BLOCKING": "waits for each kernel",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "asks the driver for each tensor's memory",
}
_DEVICE_ORDERS = ("FASTEST_FIRST", "PCI_BUS_ID")


def check_variables(inventory: Inventory) -> Iterator[Finding]:
    if not (inventory.torch and inventory.torch.cuda):
        return
    env = inventory.env
    yield from _check_allocator(env, major_minor(inventory.torch.version))
    yield from _check_devices(env)
    for name, values in _DISTRIBUTED.items():
        if name in env and not values.accepts(env[name]):
            yield finding("bad-variable", f"torch refuses {name}={env[name]}. It takes {values.described}.")
    for name, effect in _DEBUGGING.items():
        if env.get(name) == "1":
            message = f"With {name}=1, every job {effect}, and trains much more slowly."
            yield finding("bad-variable", message, severity="warning", fix="Set it only in the job that you debug.")


def _check_allocator(env: Mapping[str, str], torch: str) -> Iterator[Finding]:
    """torch reads only the first of the two variables that is set."""
    names = ["PYTORCH_CUDA_ALLOC_CONF", *([] if is_older(torch, _READS_ALLOC_CONF_SINCE) else ["PYTORCH_ALLOC_CONF"])]
    if (name := next((name for name in names if name in env), None)) is None:
        return
    lead = f"With {name}={env[name]}, CUDA does not start"
    for option in re.findall(r"(?:\[[^]]*\]|[^,])+", "".join(env[name].split())):
        key, colon, value = option.partition(":")
        if not colon or (":" in value and not value.startswith("[")):
            yield finding("bad-variable", f"{lead}: it takes OPTION:VALUE pairs between commas, and not '{option}'.")
        elif key in _ALLOCATOR_OPTIONS:
            if not (values := _ALLOCATOR_OPTIONS[key]).accepts(value):
                yield finding("bad-variable", f"{lead}: {key} takes {values.described}.")
        elif is_older(_NEWEST_KNOWN_TORCH, torch):
            yield finding("bad-variable", f"{lead}, unless torch {torch} has the option '{key}'.", severity="warning")
        else:
            hint = did_you_mean(key, _ALLOCATOR_OPTIONS)
            yield finding("bad-variable", f"{lead}: torch has no option '{key}'. {hint}")


def _check_devices(env: Mapping[str, str]) -> Iterator[Finding]:
    # CUDA takes the entries up to the first that names no device.
    if (visible := env.get("CUDA_VISIBLE_DEVICES")) is not None and not re.match(r"\s*\+?\d|GPU-|MIG-", visible):
        message = f"CUDA_VISIBLE_DEVICES={visible} hides every GPU, since it takes only their numbers or UUIDs."
        yield finding("bad-variable", message, fix="Unset it. The launcher chooses the GPUs.")
    if (order := env.get("CUDA_DEVICE_ORDER")) and order not in _DEVICE_ORDERS:
        message = f"CUDA_DEVICE_ORDER={order} is neither {' nor '.join(_DEVICE_ORDERS)}, so CUDA may not start."
        yield finding("bad-variable", message, severity="warning")
