from pathlib import Path

import click

from builder.cli.options import file_option, json_option
from builder.cli.output import print_json, print_line, program_name
from builder.engine.machine import machine_arch
from builder.errors import InputError
from builder.matrix.model import DEFAULT_FILE
from builder.starter import Starter


@click.command()
@file_option
@json_option
def command(file: Path | None, as_json: bool) -> int:
    """Write a starting matrix.toml from what its folder holds, and have git ignore the work files."""
    path = file or DEFAULT_FILE
    if path.exists():
        raise InputError(f"{path} already exists, and is left as it is.")
    starter = Starter(path.parent, machine_arch())
    written = starter.write(path)
    if as_json:
        print_json(path=str(path), written=list(map(str, written)), notes=starter.notes)
    else:
        print_line(f"Wrote {' and '.join(map(str, written))}.")
        for note in starter.notes:
            print_line(note)
        print_line(
            f"Next: {program_name()} release{f' -f {file}' if file else ''}   (add --cpu on a machine without a GPU)"
        )
    return 0
