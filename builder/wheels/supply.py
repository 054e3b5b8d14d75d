"""Bring the files that a lock names into the cache. Nothing here chooses a version."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import cached_property, partial

from builder.downloads import CachedFile
from builder.matrix.recipe import Recipe
from builder.progress import Advance
from builder.wheels.fetch import addresses, start_downloads
from builder.wheels.listing import ReadRange
from builder.wheels.lockfile import LockedBase, LockedSource, LockedWheel
from builder.wheels.sources import Source, fetch_source, pinned_sdist, read_source
from builder.wheels.uv import Resolver, resolver_for


@dataclass(frozen=True)
class Supply:
    recipe: Recipe
    base: LockedBase

    def start_downloads(
        self, wheels: Sequence[LockedWheel], pool: Executor, advance: Advance
    ) -> dict[str, Future[CachedFile]]:
        return start_downloads(wheels, self._resolver, self.recipe.variant_index, pool, advance) if wheels else {}

    def range_readers(self, wheels: Sequence[LockedWheel]) -> dict[LockedWheel, ReadRange]:
        urls = addresses(wheels, self._resolver, self.recipe.variant_index)
        return {wheel: partial(self._resolver.indexes.fetch_range, url) for wheel, url in urls.items()}

    def source(self, pin: LockedSource) -> Source:
        requests = self.recipe.requests.naming(pin.name)
        if requests and requests[0].location:
            return fetch_source(requests, self._resolver, pin)
        return read_source(pinned_sdist(pin, self._resolver), str(pin.file))

    @cached_property
    def _resolver(self) -> Resolver:
        return resolver_for(self.recipe, self.base)
