"""All that the builder takes from Docker's SDK to reach an engine: clients and their errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import docker
import requests
from docker import APIClient
from docker.context import ContextAPI
from docker.errors import APIError, DockerException, NotFound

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
