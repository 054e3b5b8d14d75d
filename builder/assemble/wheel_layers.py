"""The layers of a cell's wheels. Downloading, splicing and compiling all run at the same time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass

from builder import progress
from builder.assemble.bytecode import Compiler, source_batches
from builder.assemble.workbench import Workbench
from builder.cache import Memo, cache_dir
from builder.downloads import CachedFile
from builder.errors import EnvironmentFault
from builder.files import require_space
from builder.oci.image import Layer
from builder.oci.layer_memo import LayerMemo
from builder.oci.layout import LocalStore
from builder.parallel import TRANSFERS, cores, thread_pool
from builder.wheels.conflicts import refuse_other_nccl_pins, refuse_overwrites
from builder.wheels.environments import Installed
from builder.wheels.fetch import cached_wheel, missing_wheels
from builder.wheels.groups import Tier, layer_groups, tier_of
from builder.wheels.lockfile import LockedWheel
from builder.wheels.splice import LayerFile, splice_layer
from builder.wheels.supply import Supply
from builder.wheels.venv import Venv
from builder.wheels.wheel import Wheel
from builder.wheels.zips import BadWheel

# Raised whenever the same wheels would give other layer bytes.
LAYER_FORMAT = 1

_UP_TO_TORCH = (Tier.CUDA, Tier.CUDNN, Tier.TRITON, Tier.TORCH)
_ABOVE_TORCH = (Tier.NCCL, Tier.PACKAGES)
# Each worker holds a batch of sources in memory, and the disk is the limit long before this.
_MAX_WORKERS = 16


@dataclass(frozen=True)
class _Plan:
    title: str
    wheels: tuple[LockedWheel, ...]
    memo: LayerMemo
    is_bytecode: bool = False

    @property
    def size(self) -> int:
        return 0 if self.is_bytecode else sum(wheel.size for wheel in self.wheels)


def wheel_layers(
    installed: Installed,
    repin: LockedWheel | None,
    bench: Workbench,
    compiler: Compiler,
    on_layer: Callable[[Layer], None],
) -> list[tuple[str, Layer]]:
    """Each layer with a title, lowest first. `on_layer` hears of each new one as soon as it exists."""
    venv = Venv(bench.recipe.python)
    plans = [plan for tiers in (_UP_TO_TORCH, _ABOVE_TORCH) for plan in _plans(installed, repin, venv, compiler, tiers)]
    layers = {plan: layer for plan in plans if (layer := plan.memo.get())}
    todo = [plan for plan in plans if plan not in layers]
    checked = Memo("consistent", installed.hash, repin and repin.sha256)
    if todo or not checked.get():
        missing = missing_wheels(installed.wheels)
        layers_to_make = progress.counted(len(todo), "layer")
        title = f"Make {layers_to_make}"
        if missing:
            title = f"Download {progress.counted(len(missing), 'wheel')} and make {layers_to_make}"
        size = sum(wheel.size for wheel in missing) + sum(plan.size for plan in todo)
        require_space(cache_dir(), size)
        with (
            progress.task(title, size) as advance,
            _wheelhouse(installed, missing, venv, bench.supply, advance) as wheels,
            thread_pool(min(cores(), _MAX_WORKERS)) as pool,
        ):
            layers |= _Maker(installed, repin, wheels, compiler, pool, on_layer, advance).make_all(todo)
        checked.set(True)
    return [(plan.title, layers[plan]) for plan in plans]


def _plans(
    installed: Installed, repin: LockedWheel | None, venv: Venv, compiler: Compiler, tiers: Sequence[Tier]
) -> Iterator[_Plan]:
    groups = layer_groups(installed.wheels, tiers)
    for group in groups:
        overlay = installed.torch.sha256 if repin in group else None
        memo = LayerMemo("layers", LAYER_FORMAT, venv.python, [wheel.sha256 for wheel in group], overlay)
        yield _Plan(" ".join(f"{wheel.name}=={wheel.version}" for wheel in group), group, memo)
    # A layer of its own, because it depends on the interpreter and the wheels' layers do not.
    wheels = tuple(wheel for group in groups for wheel in group if tier_of(wheel) != Tier.NCCL)
    memo = LayerMemo("layers", LAYER_FORMAT, compiler.identity, [wheel.sha256 for wheel in wheels])
    yield _Plan("bytecode", wheels, memo, is_bytecode=True)


class _Wheelhouse:
    """Opens each wheel once, waiting for its download if need be."""

    def __init__(self, venv: Venv, downloads: dict[str, Future[CachedFile]]) -> None:
        self._venv, self._downloads = venv, downloads
        self._opened: dict[str, Wheel] = {}
        self._opening = threading.Lock()

    def open(self, wheel: LockedWheel) -> Wheel:
        file = self._downloads[wheel.name].result() if wheel.name in self._downloads else cached_wheel(wheel)
        with self._opening:
            if wheel.name not in self._opened:
                self._opened[wheel.name] = Wheel(file.path, self._venv)
            return self._opened[wheel.name]


@contextmanager
def _wheelhouse(
    installed: Installed, missing: Sequence[LockedWheel], venv: Venv, supply: Supply, advance: progress.Advance
) -> Iterator[_Wheelhouse]:
    with thread_pool(TRANSFERS) as pool:
        try:
            yield _Wheelhouse(venv, supply.start_downloads(missing, pool, advance))
        except BadWheel:
            if damaged := [wheel.file for wheel in installed.wheels if cached_wheel(wheel).drop_if_damaged()]:
                raise EnvironmentFault(
                    f"The cache's {damaged[0]} was damaged and is now dropped. Build again."
                ) from None
            raise


@dataclass(frozen=True)
class _Maker:
    installed: Installed
    repin: LockedWheel | None
    wheels: _Wheelhouse
    compiler: Compiler
    pool: Executor
    on_layer: Callable[[Layer], None]
    advance: progress.Advance

    def make_all(self, plans: Sequence[_Plan]) -> dict[_Plan, Layer]:
        # The largest go first, and the short compile jobs fill in at the end.
        spliced = sorted((plan for plan in plans if not plan.is_bytecode), key=lambda plan: -plan.size)
        futures = {plan: self.pool.submit(self._wheel_layer, plan) for plan in spliced}
        self._check_consistency()
        batches = {plan: self._start_compiling(plan) for plan in plans if plan.is_bytecode}
        layers = {
            plan: self._finish(plan, [file for batch in compiling for file in batch.result()])
            for plan, compiling in batches.items()
        }
        return layers | {plan: future.result() for plan, future in futures.items()}

    def _check_consistency(self) -> None:
        wheels = [self.wheels.open(wheel) for wheel in self.installed.wheels]
        refuse_overwrites(wheels)
        if self.repin:
            refuse_other_nccl_pins(wheels, self.repin)

    def _start_compiling(self, plan: _Plan) -> list[Future[list[LayerFile]]]:
        return [
            self.pool.submit(self.compiler.compile, wheel.sha256, batch)
            for wheel in plan.wheels
            for batch in source_batches(self.wheels.open(wheel))
        ]

    def _wheel_layer(self, plan: _Plan) -> Layer:
        files = [file for wheel in plan.wheels for file in self.wheels.open(wheel).files]
        if self.repin and self.repin in plan.wheels:
            # torch's changed metadata lies in this layer, so that torch's own layer serves every NCCL.
            files += self.wheels.open(self.installed.torch).files_requiring(self.repin.name, self.repin.version)
        return self._finish(plan, files)

    def _finish(self, plan: _Plan, files: Sequence[LayerFile]) -> Layer:
        layer = plan.memo.get_or_make(lambda: splice_layer(LocalStore(), files))
        self.advance(plan.size)
        self.on_layer(layer)
        return layer
