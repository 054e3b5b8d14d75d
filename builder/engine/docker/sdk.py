"""All that the builder takes from Docker's SDK: clients, their errors, and the rules of .dockerignore."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import docker
import requests
from docker import APIClient
from docker.context import ContextAPI
from docker.errors import APIError, DockerException, NotFound
from docker.utils.build import PatternMatcher

from builder.errors import EnvironmentFault

__all__ = ["APIClient", "APIError", "NotFound"]

DEFAULT_HOST = "unix:///var/run/docker.sock"
CONNECTION_ERRORS = (DockerException, requests.RequestException)

_PING_SECONDS = 10


@contextmanager
def engine_errors() -> Iterator[None]:
    try:
        yield
    except APIError as error:
        raise EnvironmentFault(f"Docker refused: {error.explanation or error}") from None
    except CONNECTION_ERRORS as error:
        raise EnvironmentFault(f"Lost the connection to the Docker engine: {error}") from None


def users_host() -> str:
    if host := os.environ.get("DOCKER_HOST"):
        return host
    context = _context()
    return DEFAULT_HOST if context.Name == "default" else str(context.Host)


def users_client(host: str) -> APIClient:
    tls = docker.utils.kwargs_from_env().get("tls") if os.environ.get("DOCKER_HOST") else _context().TLSConfig
    return APIClient(
        host, version="auto", timeout=_PING_SECONDS, tls=tls or False, use_ssh_client=host.startswith("ssh:")
    )


def _context() -> docker.context.Context:
    name = os.environ.get("DOCKER_CONTEXT")
    context = ContextAPI.get_context(name)
    if context is None:
        raise EnvironmentFault(f"The Docker context {name or 'in use'} does not exist. See `docker context ls`.")
    return context


class DockerIgnore:
    """The patterns of a .dockerignore."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._matcher = PatternMatcher([line for line in map(str.strip, lines) if line and not line.startswith("#")])
        # The matcher adds an exception for .dockerignore itself, which only Docker has a use for.
        self._matcher.patterns.pop()
        self.has_exceptions = any(pattern.exclusion for pattern in self._matcher.patterns)

    def matches(self, path: str) -> bool:
        return bool(self._matcher.matches(path))
