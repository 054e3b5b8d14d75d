"""Where a run took place and how hard it was. The judge compares runs by nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass

from builder.evidence.record import Evidence
from builder.evidence.result import Rank
from builder.rules.hardware import Gpu, is_same_model, may_be_same_model
from builder.rules.policy import Place
from builder.rules.spellings import Launcher, Network
from builder.rules.tables import Tables
from builder.rules.versions import is_within, major, same_driver


@dataclass(frozen=True)
class Site:
    """One kind of node that a run was on. A GPU or a driver that is None could have been any."""

    launcher: Launcher
    gpu: Gpu | None = None
    # This is a branch, or for an image with cuda-compat a whole version.
    driver: str | None = None
    on_cpu: bool = False
    # A run that saw no GPU is placed by the pool that it was sent to.
    is_assumed: bool = False

    @property
    def is_nowhere(self) -> bool:
        """Whether it saw no GPU and was sent to no pool, so that no target answers for it."""
        return self.gpu is None and not self.is_assumed

    @property
    def model(self) -> str | None:
        return self.gpu.name if self.gpu else None

    def includes(self, seen: "Site", tables: Tables) -> bool:
        """Whether a pass that was at `seen` may have been here."""
        if (self.launcher, self.on_cpu) != (seen.launcher, seen.on_cpu) or not self._has_driver(seen.driver):
            return False
        if self.is_assumed:
            return seen.vouches_for(self.gpu, "", tables)
        return self.gpu in (None, seen.gpu)

    def implicates(self, gpu: Gpu | None, driver: str, tables: Tables) -> bool:
        """Whether a failure here speaks against nodes with this GPU and driver, under any launcher."""
        if self.is_nowhere or not self._has_driver(driver):
            return False
        if self.gpu is None or gpu is None:
            return True
        if self.is_assumed:
            return may_be_same_model(gpu, self.gpu, tables)
        return is_same_model(gpu, self.gpu.name or "", self.gpu.capability, tables)

    def vouches_for(self, gpu: Gpu | None, driver: str, tables: Tables) -> bool:
        """Whether a pass here was on this GPU and driver, under any launcher. An empty driver stands for any."""
        if self.gpu is None or not is_within(self.driver or "", driver):
            return False
        return gpu is None or is_same_model(gpu, self.gpu.name or "", self.gpu.capability, tables)

    def counts_against(self, place: Place, tables: Tables) -> bool:
        return place.accepts(self.launcher) and self.implicates(place.gpu, place.driver, tables)

    def _has_driver(self, driver: str | None) -> bool:
        return self.driver is None or same_driver(self.driver, driver or "", exact=True)


@dataclass(frozen=True)
class Effort:
    """How hard a run was."""

    gpus: int
    nodes: int
    network: Network | None
    suite: int
    user_checks: frozenset[str]
    had_every_gpu: bool
    # Where a run gave no result, the number of its GPUs is only a lower bound.
    is_counted: bool

    def is_as_hard_as(self, failed: "Effort") -> bool:
        return (
            self.gpus >= failed.gpus
            and self.nodes >= failed.nodes
            and failed.network in (None, self.network)
            and self.suite >= failed.suite
            and self.user_checks >= failed.user_checks
            and (failed.is_counted or self.had_every_gpu >= failed.had_every_gpu)
        )


def driver_key(driver: str, exact: bool) -> str:
    return driver if exact else str(major(driver))


def sites_of(run: Evidence, exact_drivers: bool, gpus_of_pools: Mapping[str, Gpu]) -> frozenset[Site]:
    """`gpus_of_pools` places a run of release 0.1.0, which recorded only the name of the pool that it was sent to."""
    if run.on_cpu:
        return frozenset([Site(run.launcher, on_cpu=True)])

    def site(rank: Rank | None) -> Site:
        driver = (rank and rank.driver) or run.aimed_at_driver
        driver = driver_key(driver, exact_drivers) if driver else None
        if rank and rank.gpu:
            return Site(run.launcher, Gpu(rank.gpu.name, rank.gpu.capability), driver)
        aim = run.aimed_at_gpu or gpus_of_pools.get(run.aimed_at_pool or "")
        return Site(run.launcher, aim, driver, is_assumed=run.aimed_at_pool is not None)

    sites = frozenset(map(site, run.ranks or [None]))
    # A rank that saw no GPU is taken to be like the others on its driver that did.
    seen_on = {each.driver for each in sites if each.gpu and not each.is_assumed}
    explained = seen_on | {None} if seen_on else set()
    return frozenset(it for it in sites if (it.gpu and not it.is_assumed) or it.driver not in explained)


def effort_of(run: Evidence, required_checks: frozenset[str]) -> Effort:
    """A check that the team has since dropped is no part of the effort, or nothing could clear its failure."""
    return Effort(
        gpus=run.gpus,
        nodes=run.nodes,
        network=run.required_network,
        suite=run.result.suite_version if run.result else 0,
        user_checks=required_checks.intersection(run.user_checks),
        had_every_gpu=not run.on_some_gpus,
        is_counted=bool(run.ranks),
    )
