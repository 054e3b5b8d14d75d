from pathlib import Path

import click

from builder.cli.options import file_option, optional_matrix
from builder.engine.choice import open_engine
from builder.engine.protocol import Gpus, Invocation
from builder.evidence.subjects import named_subject


@click.command()
@click.argument("image")
@click.argument("arguments", metavar="[-- COMMAND...]", nargs=-1)
@file_option
@click.option("--gpus", metavar="GPUS", help="The GPUs, as `docker run --gpus` takes them. [default: none]")
@click.option("-v", "--volume", "volumes", multiple=True, metavar="HOST:CONTAINER", help="Mount a folder. Repeatable.")
def command(
    image: str, arguments: tuple[str, ...], file: Path | None, gpus: str | None, volumes: tuple[str, ...]
) -> int:
    """Run COMMAND, or a shell, in IMAGE, and exit with its code.

    It is `docker run` for images that Docker cannot name, such as a cell or an OCI layout.
    """
    subject = named_subject(optional_matrix(file), image)
    invocation = Invocation(
        arguments, online=True, gpus=Gpus(gpus) if gpus else None, large_shared_memory=True, mounts=volumes
    )
    with open_engine() as engine:
        return engine.run_attached(subject.image, invocation)
