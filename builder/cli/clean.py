import re

import click

from builder.cache import cache_dir
from builder.clean import remove_from_engine, trim_cache
from builder.cli.options import json_option
from builder.cli.output import print_json, print_line
from builder.engine.choice import open_engine
from builder.matrix.model import DEFAULT_FILE
from builder.progress import human_size
from builder.workspace import Workspace


def _size(text: str) -> int:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not parts or (float(parts[1]) and not parts[2]):
        raise ValueError(f"'{text}' is not a size such as 20GB, 500MiB or 0")
    return int(float(parts[1]) * (1024 if parts[3] else 1000) ** (" kmgt".index(parts[2] or " ")))


@click.command()
@click.option("--max-size", type=_size, default="20GB", show_default=True, metavar="SIZE", help="What to trim to.")
@click.option("--docker", is_flag=True, help="Also remove the images that were loaded into your Docker engine.")
@json_option
def command(max_size: int, docker: bool, as_json: bool) -> int:
    """Trim the cache, least recently used first. Candidates stay, as does what a running build uses."""
    images = 0
    if docker:
        with open_engine("docker") as engine:
            images = remove_from_engine(engine)
    trimmed = trim_cache(max_size, [Workspace(DEFAULT_FILE)])
    if as_json:
        print_json(
            cache=str(cache_dir()),
            freed=trimmed.freed,
            remaining=trimmed.remaining,
            docker_images=images,
            in_candidates=trimmed.in_candidates,
            unpacked=trimmed.unpacked,
        )
        return 0
    spared = ", because running commands use it" if trimmed.remaining > max(max_size, trimmed.in_candidates) else ""
    print_line(f"Freed {human_size(trimmed.freed)}. {cache_dir()} holds {human_size(trimmed.remaining)}{spared}.")
    if trimmed.unpacked:
        print_line(f"The sandbox's unpacked layers are {human_size(trimmed.unpacked)} of that.")
    if trimmed.projects and trimmed.remaining > max_size:
        print_line(
            f"Candidates keep {human_size(trimmed.in_candidates)} of that. To let them go, delete "
            f".build-images/candidates in {', '.join(map(str, trimmed.projects))}."
        )
    if docker:
        print_line(f"Removed {images} from Docker's images.")
    return 0
