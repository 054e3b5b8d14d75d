"""Which NCCL is loaded, and what it warned of."""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path

_MOST_WARNINGS = 10


def loaded_version(torch_libraries: Path) -> str | None:
    """The NCCL that torch's calls reach. `torch.cuda.nccl.version()` is only the one it was built with.

    Under LD_PRELOAD two copies are mapped, so this looks where the dynamic linker does, in its order:
    among the global symbols, then in the dependencies of libtorch_cuda.
    """
    for scope in (None, str(torch_libraries / "libtorch_cuda.so")):
        try:
            get_version = ctypes.CDLL(scope, mode=os.RTLD_NOLOAD).ncclGetVersion
        except (OSError, AttributeError):
            continue
        code = ctypes.c_int()
        if get_version(ctypes.byref(code)) == 0:
            return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
    return None


def warnings(log: str) -> list[str]:
    return re.findall(r"NCCL WARN .*", log)[-_MOST_WARNINGS:]
