"""Which GPUs a library is built for. `lock` and `audit` both ask here, so they cannot disagree."""

from collections.abc import Sequence

from builder.loader.fatbin import KernelGroup


def is_general(group: KernelGroup) -> bool:
    """Code such as sm_90a is made for one kind of GPU, and no other GPU calls it."""
    return any(code[-1].isdigit() for code in group.code)


def general_groups(groups: Sequence[KernelGroup]) -> Sequence[KernelGroup]:
    return list(filter(is_general, groups)) or groups


def common_kernels(groups: Sequence[KernelGroup]) -> tuple[str, ...]:
    """The code that most source files have. The union would list GPUs that a single kernel is built for."""
    general = general_groups(groups)
    total = sum(group.containers for group in general)
    codes = dict.fromkeys(code for group in general for code in group.code)
    return tuple(code for code in codes if 2 * sum(g.containers for g in general if code in g.code) > total)
