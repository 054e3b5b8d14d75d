"""The steps that make an image, in order. The assembler carries them out, and the Dockerfile spells them."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from builder.assemble.efa import efa_commands
from builder.assemble.settings import image_env, image_labels
from builder.matrix.recipe import Recipe
from builder.resources import script_commands
from builder.wheels.environments import BuildEnvironment, Installed
from builder.wheels.lockfile import Lock, LockedBase, LockedSource, LockedWheel
from builder.wheels.toolchain import build_env


@dataclass(frozen=True)
class StripCompat:
    """Remove the base's cuda-compat."""


@dataclass(frozen=True)
class CopyFiles:
    # This is the key of matrix.toml that the table is under.
    key: str
    table: Mapping[str, str]


@dataclass(frozen=True)
class InstallSystem:
    """One layer, made as root and with a network: our commands in one shell, then each of the user's in its own."""

    commands: Sequence[str]
    users_commands: Sequence[str]
    needs_efa_installer: bool


@dataclass(frozen=True)
class InstallPackages:
    wheels: Installed
    sources: Sequence[LockedSource]
    # torch is made to require this wheel, in place of the release that it pins.
    repin: LockedWheel | None


@dataclass(frozen=True)
class SetEnv:
    env: Mapping[str, str]


@dataclass(frozen=True)
class AddCompat:
    """Add the locked cuda-compat, and put it first on the loader's path."""


@dataclass(frozen=True)
class AddSelftest:
    """Add the gpu-selftest command."""


@dataclass(frozen=True)
class Configure:
    """Set how containers start. The base's entrypoint goes, because launchers would skip it."""

    labels: Mapping[str, str]
    user: str | None
    workdir: str | None
    command: Sequence[str] = ("/bin/bash",)


Step = StripCompat | CopyFiles | InstallSystem | InstallPackages | SetEnv | AddCompat | AddSelftest | Configure


def system_steps(recipe: Recipe, base: LockedBase) -> list[Step]:
    """From the base to the system image, which cells with the same system settings share."""
    return [
        StripCompat(),
        *([CopyFiles("system_files", recipe.system_files)] if recipe.system_files else []),
        InstallSystem(system_commands(recipe, base), recipe.run, needs_efa_installer=bool(recipe.efa)),
    ]


def image_steps(recipe: Recipe, lock: Lock) -> list[Step]:
    """From the system image to the cell's."""
    return [
        _install(recipe, Installed.of(lock.wheels), lock.sources),
        SetEnv(image_env(recipe, lock.base, lock.binaries)),
        *([AddCompat()] if recipe.compat else []),
        AddSelftest(),
        *([CopyFiles("files", recipe.files)] if recipe.files else []),
        *([SetEnv(recipe.env)] if recipe.env else []),
        Configure(image_labels(recipe, lock), recipe.user, recipe.workdir),
    ]


def workshop_steps(recipe: Recipe, base: LockedBase, environment: BuildEnvironment) -> list[Step]:
    """From the system image to the one that a source package is built in."""
    return [
        _install(recipe, environment.installed, ()),
        SetEnv(image_env(recipe, base, environment.binaries) | build_env(recipe, environment.binaries)),
    ]


def system_commands(recipe: Recipe, base: LockedBase) -> list[str]:
    settings = f"PYTHON={recipe.python} PACKAGES={shlex.quote(' '.join(sorted(set(recipe.apt))))}"
    trust = script_commands("trust.sh") if recipe.system_files else []
    return [*trust, *efa_commands(recipe, base), settings, *script_commands("debian.sh")]


def _install(recipe: Recipe, wheels: Installed, sources: Sequence[LockedSource]) -> InstallPackages:
    return InstallPackages(wheels, sources, wheels.nccl if recipe.nccl else None)
