"""Bring wheels into the cache. A lock has no addresses, so uv is asked for them when they are needed."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace

from builder import progress
from builder.downloads import CachedFile
from builder.errors import EnvironmentFault
from builder.matrix.requests import PackageRequest
from builder.network import is_offline
from builder.wheels.direct import fetch_direct
from builder.wheels.indexes import Indexes
from builder.wheels.lockfile import LockedWheel
from builder.wheels.uv import Offer, Problem, Resolver
from builder.wheels.uv_process import NoSolution


def cached_wheel(wheel: LockedWheel) -> CachedFile:
    return CachedFile(wheel.sha256, wheel.file)


def missing_wheels(wheels: Iterable[LockedWheel]) -> list[LockedWheel]:
    files = ((wheel, cached_wheel(wheel)) for wheel in wheels)
    return [wheel for wheel, file in files if not file.exists() or file.size != wheel.size]


def fetch_offer(offer: Offer, indexes: Indexes, advance: progress.Advance = lambda _: None) -> CachedFile:
    return indexes.fetch(offer.url, offer.file, offer.sha256, advance)


def start_downloads(
    wheels: Sequence[LockedWheel], resolver: Resolver, torch_index: str, pool: Executor, advance: progress.Advance
) -> dict[str, Future[CachedFile]]:
    """The downloads, by package name. The largest start first, since they finish last."""
    direct = {wheel.name: request for wheel in wheels if (request := _request_for(wheel, resolver))}
    indexed = [wheel for wheel in wheels if wheel.name not in direct]
    try:
        offers = _locate(indexed, resolver, torch_index)
    except EnvironmentFault:
        if not is_offline():
            raise
        offers = {}
    # A folder of wheels is within reach even offline.
    lacking = [wheel.file for wheel in indexed if wheel.name not in offers or offers[wheel.name].url[:5] != "file:"]
    if lacking and is_offline():
        raise EnvironmentFault(f"This run is offline, and the cache lacks {', '.join(lacking)}.")
    downloads = {}
    for wheel in sorted(wheels, key=lambda wheel: -wheel.size):
        # Another run may have brought it since it was missed, and be about to open it.
        cached_wheel(wheel).drop_if_damaged()
        if wheel.name in direct:
            downloads[wheel.name] = pool.submit(fetch_direct, direct[wheel.name], resolver.indexes, wheel.sha256)
        else:
            downloads[wheel.name] = pool.submit(fetch_offer, offers[wheel.name], resolver.indexes, advance)
    return downloads


def addresses(wheels: Sequence[LockedWheel], resolver: Resolver, torch_index: str) -> dict[LockedWheel, str]:
    """The address of each of the wheels that comes from an index or a folder of wheels."""
    indexed = [wheel for wheel in wheels if not _request_for(wheel, resolver)]
    offers = _locate(indexed, resolver, torch_index)
    return {wheel: offers[wheel.name].url for wheel in indexed}


def _request_for(wheel: LockedWheel, resolver: Resolver) -> PackageRequest | None:
    """The requirement that gives this very file an address. A build's tools can hold another release of it."""
    request = resolver.direct.get(wheel.name)
    return request if request and request.location and request.location.file == wheel.file else None


def _locate(wheels: Sequence[LockedWheel], resolver: Resolver, torch_index: str) -> dict[str, Offer]:
    if not wheels:
        return {}
    problem = Problem([f"{wheel.name}==={wheel.version}" for wheel in wheels], dependencies=False)
    # Only these can have come from torch's own index.
    torchs = {wheel.name for wheel in wheels if wheel.for_torch or "+cu" in wheel.version}
    while True:
        try:
            resolved = resolver.resolve(problem)
            break
        except NoSolution as error:
            if not (lacking := (error.words & torchs) - problem.from_index.keys()):
                raise EnvironmentFault(f"Your package indexes lack a locked wheel. uv says: {error}") from None
            problem = replace(problem, from_index={**problem.from_index, **dict.fromkeys(lacking, torch_index)})
    offers = {}
    for wheel in wheels:
        url = next((offer.url for offer in resolved[wheel.name].offers if offer.file == wheel.file), None)
        if url is None:
            raise EnvironmentFault(f"Your package indexes have {wheel.name} {wheel.version}, but not {wheel.file}.")
        offers[wheel.name] = Offer(wheel.file, url, wheel.size, wheel.sha256)
    return offers
