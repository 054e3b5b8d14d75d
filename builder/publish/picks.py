"""Which of a repository's images stand for a pool, and which of those to use."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from builder.errors import InputError
from builder.judge.facts import has_compat
from builder.judge.status import TargetStatus
from builder.matrix.model import Matrix
from builder.oci.reference import Reference
from builder.publish.ledger import Ledger
from builder.publish.tags import CPU_SUFFIX, cell_fields, earned_tags
from builder.publish.verify import Verification
from builder.rules.policy import Place
from builder.rules.spellings import Launcher
from builder.rules.versions import major, numbers

_UNDATED = datetime.min.replace(tzinfo=timezone.utc)
_FILE_FORMATS = {"enroot": "sqsh", "apptainer": "sif"}


@dataclass(frozen=True)
class PoolImages:
    pool: str
    # This is the pool as it is today. It is empty if only release 0.1.0 has published for the pool.
    places: Sequence[Place]
    # Both have the newest image first. Each one that does not stand comes with the first target that it lacks.
    standing: Sequence[Verification]
    passed_over: Sequence[tuple[Verification, TargetStatus]]

    @property
    def pick(self) -> Verification | None:
        """Tags come before age, since a rollback or a held tag is the team's word against a newer image."""

        def merit(found: Verification) -> tuple[object, ...]:
            has_pool_tag = any(found.ledger.pool_of_tag(tag) == self.pool for tag in found.tags)
            stack = found.attestation.stack
            versions = (numbers(stack.torch), numbers(stack.cuda)) if stack else ()
            return has_pool_tag, bool(found.moving_tags), versions

        return max(self.standing, key=merit, default=None)

    @property
    def pull(self) -> str | None:
        launcher = self.places[0].launcher if self.places else "docker"
        return pull_command(self.pick.image, launcher) if self.pick else None

    @property
    def hardware(self) -> str:
        if not self.places:
            return ""
        drivers = " and ".join(dict.fromkeys(str(node.driver) for place in self.places for node in place.nodes))
        return f"{self.places[0].gpu}, driver {drivers}, under {self.places[0].launcher}"


def newest_first(by_tag: Mapping[str, Verification | None]) -> list[Verification]:
    """Each image that has evidence, once."""
    images = {found.image.digest: found for found in by_tag.values() if found}
    return sorted(images.values(), key=lambda found: found.published, reverse=True)


def builds_by_name(images: Iterable[Verification]) -> dict[str, list[Verification]]:
    """The images of each cell or --name, in the order given. One that was published under two names is in both."""
    builds = defaultdict(list)
    for found in images:
        for name in {attestation.fields["cell"] for attestation in found.ledger.attestations}:
            builds[name].append(found)
    return dict(sorted(builds.items()))


def live_image(matrix: Matrix, name: str, builds: Sequence[Verification]) -> Verification | None:
    """What the cell's tag names, or else its -cpu-tested one. The templates may have changed, or be unknown here."""
    cell, spelled = matrix.cell_named(name), set()
    with suppress(InputError):
        fields = cell_fields(cell) if cell else builds[0].ledger.fields | {"cell": name}
        tags = earned_tags(matrix.workspace, matrix.config.publish.tags, fields, "0" * 64, [], cpu=False)
        spelled = {tag.name for tag in tags if tag.kind == "cell"}

    def merit(found: Verification, tag: str) -> tuple[bool, ...]:
        return tag.removesuffix(CPU_SUFFIX) in spelled, not tag.endswith(CPU_SUFFIX), not found.ledger.pool_of_tag(tag)

    tagged = ((found, tag) for found in builds for tag in found.moving_tags)
    best = max(tagged, key=lambda pair: merit(*pair), default=None)
    return best[0] if best else None


def pools_of(images: Iterable[Verification]) -> list[str]:
    return sorted({status.pool for found in images for status in found.targets})


def images_for_pool(pool: str, images: Sequence[Verification], own_places: Iterable[Place]) -> PoolImages:
    """`own_places` are those of matrix.toml. Where it lacks the pool, its latest publisher describes it."""
    own = [place for place in own_places if place.pool == pool]
    places = own or _as_last_published(pool, images)
    standing, passed_over = [], []
    for found in images:
        statuses = [status for status in found.targets if status.pool == pool]
        if not statuses:
            continue
        if not own:
            # The pool may have had another driver when this image was published.
            statuses += map(found.standing.status_at, _regrouped(places, exact=has_compat(found.attestation.stack)))
        if gap := next((status for status in statuses if status.state != "tested"), None):
            passed_over.append((found, gap))
        else:
            standing.append(found)
    return PoolImages(pool, places, standing, passed_over)


def pull_command(image: Reference, launcher: Launcher = "docker") -> str:
    name = shlex.quote(str(image))
    if launcher in _FILE_FORMATS:
        return f"build-images export {name} --format {_FILE_FORMATS[launcher]}"
    return f"docker pull {name}" if image.transport == "registry" else f"build-images run {name}"


def _as_last_published(pool: str, images: Iterable[Verification]) -> list[Place]:
    described = (it for found in images for it in _descriptions(pool, found.ledger))
    return max(described, key=lambda it: it[0], default=(_UNDATED, []))[1]


def _descriptions(pool: str, ledger: Ledger) -> Iterator[tuple[datetime, list[Place]]]:
    """A rollback from an empty folder repeats an old image's pools under a new date, which says nothing of today."""
    before: list[Place] = []
    for attestation in ledger.attestations:
        places = [place for place in attestation.policy.places if place.pool == pool] if attestation.policy else []
        if places and (attestation.runs or places != before):
            yield attestation.written or _UNDATED, places
        before = places or before


def _regrouped(places: Iterable[Place], *, exact: bool) -> list[Place]:
    """An image with cuda-compat has a place for each driver version, and any other one for each branch."""
    by_driver = defaultdict(list)
    for place in places:
        for node in place.nodes:
            by_driver[str(node.driver if exact else major(node.driver or ""))].append((place, node))
    return [
        replace(pairs[0][0], driver=driver, nodes=tuple(node for _, node in pairs))
        for driver, pairs in by_driver.items()
    ]
