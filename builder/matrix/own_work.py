"""What a cell holds of the team's own work, and so what the self-test should try."""

from builder import progress
from builder.matrix.cells import Cell
from builder.matrix.config import SelftestSection
from builder.matrix.model import Matrix
from builder.matrix.recipe import recipe_of

_CODE = (".py", ".sh")


def named_packages(cell: Cell) -> tuple[str, ...]:
    """The packages that the matrix asks for by name. Every check of the self-test uses torch already."""
    recipe = recipe_of(cell)
    own = recipe.project.packages if recipe.project else []
    return tuple(
        sorted(
            {*(each.name for each in recipe.requests.wanted), *(each.name for each in own)}
            - {"torch", *cell.image.exclude}
        )
    )


def warn_of_unchecked_code(matrix: Matrix, cell: Cell) -> None:
    if code := unchecked_code(cell, matrix.selftest_for(cell.name)):
        progress.warn(
            f"{cell.name} has your own code ({', '.join(code)}), and no check runs it. "
            'Add one under [selftest], such as commands = ["python train.py --max-steps 2"].'
        )


def unchecked_code(cell: Cell, settings: SelftestSection) -> list[str]:
    """The team's code in the cell, if no check of their own would notice that it is broken."""
    if settings.commands or settings.imports:
        return []
    sources = {path: cell.folder / source for path, source in cell.image.files.items()}
    copied = [
        path for path, source in sources.items() if any(file.suffix in _CODE for file in (source, *source.rglob("*")))
    ]
    # A package from a repository or a file is probably their own, while one from an index or an address is not.
    recipe = recipe_of(cell)
    places = {request.name: request.location for request in recipe.requests.wanted if request.location}
    project = [recipe.project.root.name] if recipe.project else []
    return [*project, *copied, *(name for name, place in places.items() if place.is_git or place.path)]
