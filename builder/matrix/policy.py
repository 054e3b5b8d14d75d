"""Make the gate's policy from a matrix."""

from builder.hashing import fingerprint
from builder.matrix.config import SelftestSection
from builder.matrix.model import Matrix
from builder.matrix.pools import Target
from builder.rules.policy import Place, Policy
from builder.rules.suites import MINIMUM_SUITE_VERSION


def policy_of(matrix: Matrix, cell_name: str | None = None) -> Policy:
    """With a cell's name, the checks and the choice of pools are those of its block."""
    selftest, cell = matrix.selftest_for(cell_name), matrix.cell_named(cell_name)
    return Policy(
        tables=matrix.tables,
        places_by_branch=tuple(map(_place, matrix.targets(compat=False))),
        places_by_version=tuple(map(_place, matrix.targets(compat=True))),
        waivers=matrix.config.waivers,
        user_checks=user_checks_of(selftest),
        min_suite=selftest.min_suite or MINIMUM_SUITE_VERSION,
        max_slowdown=selftest.max_slowdown,
        excluded_pools=frozenset(pool.name for pool in matrix.pools if cell and not cell.is_for(pool.name)),
    )


def user_checks_of(settings: SelftestSection) -> tuple[str, ...]:
    """The checks are named by their hashes, because a command may hold what should not be published."""
    checks = [*(("import", name) for name in settings.imports), *(("command", text) for text in settings.commands)]
    return tuple(sorted(fingerprint(*check)[:16] for check in checks))


def _place(target: Target) -> Place:
    pool, settings = target.pool, target.pool.settings
    return Place(
        pool=pool.name,
        driver=target.driver,
        gpu=pool.gpu,
        launcher=settings.launcher,
        nodes=tuple(target.nodes),
        level=pool.level,
        accepts_docker=settings.accept_docker,
        min_bandwidth=settings.min_bandwidth,
        gpus=pool.gpus,
        accepts_inherited=settings.accept_inherited,
        accepts_sandbox=settings.accept_sandbox,
    )
