"""Which of its two ways the NVIDIA Container Toolkit takes to put GPUs into a container: the legacy hook, or CDI."""

from builder.rules.hardware import Node
from builder.rules.versions import is_older

_TOOLKIT_DEFAULTS_TO_CDI = "1.18"
# Before this release, `docker run --gpus` calls the legacy hook itself, whatever the toolkit's default is.
DOCKER_TRIES_CDI = "29.2"


def docker_calls_hook(node: Node) -> bool:
    return node.launcher == "docker" and node.docker is not None and is_older(node.docker, DOCKER_TRIES_CDI)


def uses_legacy_hook(node: Node) -> bool | None:
    """None where a version that decides it is not known."""
    if node.launcher == "enroot" or docker_calls_hook(node):
        return True
    if node.toolkit and is_older(node.toolkit, _TOOLKIT_DEFAULTS_TO_CDI):
        return True
    return None if node.toolkit is None or (node.launcher == "docker" and node.docker is None) else False
