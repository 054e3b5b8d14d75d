"""The lock step: pin each cell, and write its lock, requirements and Dockerfile."""

from collections.abc import Collection
from dataclasses import dataclass

from builder import progress
from builder.assemble.base import pin_base
from builder.assemble.compat import compat_files
from builder.assemble.dockerfile import generated_files
from builder.assemble.efa import with_installer_pinned
from builder.assemble.source_pins import SourcePinner
from builder.engine.connect import Engine, engine_errors, open_engine
from builder.files import write_atomically
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.matrix.requirements import requests_of
from builder.outcomes import Outcomes, for_each
from builder.rules.verdict import judge_alone
from builder.rules.versions import Change, changes_between
from builder.wheels.lockfile import Inputs, Lock, current_lock, lock_path, read_lock, stack_of
from builder.wheels.resolve import Keep, resolve_cell, resolver_for


@dataclass(frozen=True)
class Upgrade:
    """Which pins may move. Others move only where a change in matrix.toml forces them to."""

    everything: bool = False
    packages: Collection[str] = ()


@dataclass(frozen=True)
class Locked:
    lock: Lock
    is_new: bool
    changes: list[Change]


def lock_cells(matrix: Matrix, upgrade: Upgrade | None = None, *, locked: bool = False) -> Outcomes[Locked]:
    """With `locked`, a missing or stale lock is an error and nothing is written."""
    with open_engine() as engine:
        return for_each(matrix.cells, lambda cell: lock_cell(matrix, cell, engine, upgrade, locked=locked))


def lock_cell(
    matrix: Matrix, cell: Cell, engine: Engine, upgrade: Upgrade | None = None, *, locked: bool = False
) -> Locked:
    """The engine is used only for a source package that must run to name its dependencies."""
    if locked:
        return Locked(current_lock(matrix, cell), False, [])
    lock = old = read_lock(matrix, cell)
    changed = old.changed_settings(cell) if old else []
    if changed:
        progress.say(f"The lock of {cell.name} is stale: {matrix.path} changed {', '.join(changed)}")
    if lock is None or changed or upgrade:
        with progress.task(f"Lock {cell.name}"), engine_errors():
            lock = _resolve(matrix, cell, engine, old, upgrade or Upgrade())
        for verdict in judge_alone(stack_of(cell, lock)):
            progress.warn(f"{cell.name} cannot run anywhere: {verdict.reason}")
        lock.write(lock_path(matrix, cell))
    files = generated_files(cell, lock)
    for path in matrix.workspace.cell_folder(cell).glob("tools-*.txt"):
        if path.name not in files:
            path.unlink()
    for name, text in files.items():
        path = matrix.workspace.cell_folder(cell) / name
        if not path.exists() or path.read_bytes() != text.encode():
            write_atomically(path, text)
    return Locked(lock, old is None, changes_between(_pins(old), _pins(lock)) if old else [])


def _resolve(matrix: Matrix, cell: Cell, engine: Engine, old: Lock | None, upgrade: Upgrade) -> Lock:
    kept = None if upgrade.everything else old
    base = kept.base if kept and kept.inputs.base == cell.image.base else pin_base(matrix, cell)
    base = with_installer_pinned(matrix, cell, base, kept)
    inputs, requests = Inputs.of(cell), requests_of(cell)
    pinner = SourcePinner(matrix, cell, base, engine, kept, upgrade.packages)
    pinned = [pinner.pin(name, asked) for name, asked in requests.to_build.items()]
    wheels, binaries = resolve_cell(
        cell,
        resolver_for(matrix, cell, base),
        requests,
        Keep(kept, upgrade.packages),
        {pin.name: metadata for pin, metadata in pinned},
    )
    torchs = {wheel for wheel in wheels if wheel.for_torch}
    sources = tuple(pin.without_tools(torchs) for pin, _ in pinned)
    compat = compat_files(matrix, cell, base).library if cell.compat else None
    return Lock(inputs=inputs, base=base, binaries=binaries, compat=compat, wheels=tuple(wheels), sources=sources)


def _pins(lock: Lock) -> dict[str, str | None]:
    commits = {pin.name: f"{pin.version} ({pin.commit[:12]})" for pin in lock.sources if pin.commit}
    return {"(base)": lock.base.digest} | lock.versions | commits
