"""The one place that decides which engine a command gets."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from builder.engine.docker.connection import is_within_reach
from builder.engine.docker.engine import DockerEngine
from builder.engine.docker.sdk import engine_errors
from builder.engine.protocol import ENGINE_CHOICES, Engine
from builder.engine.sandbox import bubblewrap
from builder.engine.sandbox.engine import SandboxEngine
from builder.errors import InputError, did_you_mean

_VARIABLE = "BUILD_IMAGES_ENGINE"


@contextmanager
def open_engine(name: str | None = None) -> Iterator[Engine]:
    """`name` is auto, docker or sandbox. Without one, BUILD_IMAGES_ENGINE decides."""
    chosen = name or os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    if chosen not in ENGINE_CHOICES:
        origin = "" if name else f"{_VARIABLE}: "
        raise InputError(f"{origin}'{chosen}' is not an engine. {did_you_mean(chosen, ENGINE_CHOICES)}")
    if chosen == "auto":
        chosen = "docker" if is_within_reach() or not bubblewrap.is_installed() else "sandbox"
    with open_docker() as docker:
        yield docker if chosen == "docker" else SandboxEngine(layer_maker=docker)


@contextmanager
def open_docker() -> Iterator[DockerEngine]:
    """For what only Docker has, such as the images that `docker-daemon:` names."""
    with ExitStack() as cleanup, engine_errors():
        yield DockerEngine(cleanup)
