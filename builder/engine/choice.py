"""The one place that decides which engine a command gets."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from builder.engine.docker.engine import DockerEngine
from builder.engine.docker.sdk import engine_errors
from builder.engine.protocol import Engine


@contextmanager
def open_engine() -> Iterator[Engine]:
    with open_docker() as engine:
        yield engine


@contextmanager
def open_docker() -> Iterator[DockerEngine]:
    """For what only Docker has, such as the images that `docker-daemon:` names."""
    with ExitStack() as cleanup, engine_errors():
        yield DockerEngine(cleanup)
