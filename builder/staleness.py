"""Whether a candidate is still the image that its cell describes."""

from builder.assemble.files import OwnFiles
from builder.assemble.project_layers import code_fingerprint
from builder.errors import EnvironmentFault, InputError
from builder.evidence.candidates import read_candidate
from builder.hashing import fingerprint
from builder.matrix.cells import Cell
from builder.matrix.recipe import Recipe, Stage, recipe_of
from builder.wheels.lockfile import read_lock
from builder.workspace import Workspace


def recipe_hashes(recipe: Recipe) -> dict[str, str]:
    """A hash for each setting, so that a refusal can name the one that changed without holding its value."""
    settings = recipe.settings(Stage.IMAGE)
    for key, table in {"files": recipe.files, "system_files": recipe.system_files}.items():
        if table:
            settings[key] = OwnFiles(recipe.folder, key, table).fingerprint
    if project := recipe.project:
        settings["the project's code"] = code_fingerprint(project)
    return {key: fingerprint(value)[:16] for key, value in settings.items()}


def why_stale(workspace: Workspace, cell: Cell) -> str | None:
    cause = _cause(workspace, cell)
    return cause and f"It was built from {cause}. Run: build-images build --only {cell.name}"


def _cause(workspace: Workspace, cell: Cell) -> str | None:
    candidate, lock, recipe = read_candidate(workspace, cell), read_lock(workspace, cell), recipe_of(cell)
    if lock is None and candidate.lock_hash:
        return "a lock that is gone"
    if lock and (lock.stale_settings(recipe) or lock.hash != candidate.lock_hash):
        return "an older lock"
    if not candidate.recipe:
        return None
    try:
        then, now = candidate.recipe, recipe_hashes(recipe)
    except (InputError, EnvironmentFault) as error:
        return f"files that cannot be read now ({str(error).removesuffix('.')})"
    changed = sorted(key for key in {*then, *now} if then.get(key) != now.get(key))
    return f"an older recipe, and {', '.join(changed)} changed since" if changed else None
