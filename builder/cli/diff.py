from dataclasses import asdict
from pathlib import Path

import click

from builder.cli.options import destination, file_option, json_option, only_option, optional_matrix
from builder.cli.output import print_changes, print_json
from builder.evidence.subjects import Subject, named_subject, subjects
from builder.outcomes import for_each
from builder.publish.diff import Difference, diff_images, diff_with_published


@click.command()
@click.argument("image", required=False)
@file_option
@only_option
@click.option("--against", metavar="IMAGE", help="The older image. [default: what the cell's tag names now]")
@json_option
def command(image: str | None, file: Path | None, only: tuple[str, ...], against: str | None, as_json: bool) -> int:
    """List the Python and system packages that changed in IMAGE, or in every candidate."""
    matrix = optional_matrix(file, only)
    old = named_subject(matrix, against) if against else None

    def compare(new: Subject) -> Difference:
        if old:
            return diff_images(matrix.tables, new, old)
        return diff_with_published(matrix, new, destination(matrix, None))

    outcomes = for_each(subjects(matrix, image), compare)
    if as_json:
        images = [{"image": name, **asdict(difference)} for name, difference in outcomes.results.items()]
        print_json(images=images, errors=outcomes.errors_as_json())
    else:
        for name, found in outcomes.results.items():
            summary = f"{len(found.changes)} changed since {found.against}" if found.against else "not published yet"
            print_changes(f"{name}: {summary}", found.changes)
    return outcomes.exit_code
