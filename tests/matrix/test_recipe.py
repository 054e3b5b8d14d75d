from dataclasses import dataclass, fields, replace

import pytest

from builder.assemble.system import system_key
from builder.matrix.config import ImageSection
from builder.matrix.recipe import Recipe, Stage, _invalidates, recipe_of
from builder.wheels.lockfile import Inputs, Lock


@dataclass(frozen=True)
class LaterRecipe(Recipe):
    """A recipe with one more key, declared as the next one would be."""

    mirror: tuple[str, ...] = _invalidates(Stage.LOCK | Stage.SYSTEM, sorted)


def later(recipe, mirror):
    return LaterRecipe(*(getattr(recipe, each.name) for each in fields(recipe)), mirror)


def test_every_key_of_an_image_has_a_field_that_says_what_it_invalidates():
    assert set(ImageSection.model_fields) <= {each.name for each in fields(Recipe)}
    assert all(isinstance(each.metadata["stages"], Stage) for each in fields(Recipe))


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        ({"env": {"A": "1"}}, Stage.IMAGE),
        ({"run": ["true"]}, Stage.SYSTEM | Stage.IMAGE),
        ({"apt": ["git", "vim"]}, Stage.LOCK | Stage.SYSTEM | Stage.IMAGE),
        ({"packages": ["numpy"]}, Stage.LOCK | Stage.VERDICT | Stage.IMAGE),
        ({"build_env": {"A": "1"}}, Stage.LOCK | Stage.SOURCE_BUILD | Stage.IMAGE),
        ({"apt": ["git", "git"], "torch_index": "https://mirror.example.com"}, Stage(0)),
    ],
)
def test_a_change_invalidates_its_own_stages_and_no_others(project, change, stages):
    before = recipe_of(project.matrix.cells[0])
    project.write(change)
    after = recipe_of(project.matrix.cells[0])
    assert {stage for stage in Stage if before.settings(stage) != after.settings(stage)} == {
        stage for stage in Stage if stage in stages
    }


def test_one_new_field_reaches_the_lock_and_the_system_but_only_once_it_is_set(cli, project):
    cli("lock")
    lock, recipe = project.lock(), recipe_of(project.matrix.cells[0])
    unset, chosen = later(recipe, ()), later(recipe, ("b", "a"))
    assert (lock.stale_settings(unset), lock.stale_settings(chosen)) == ([], ["mirror"])
    assert system_key(recipe, lock.base) == system_key(unset, lock.base) != system_key(chosen, lock.base)

    renewed = Lock.from_json(lock.model_copy(update={"inputs": Inputs.of_recipe(chosen)}).to_json(), "A lock")
    assert renewed.stale_settings(replace(chosen, mirror=("a", "b"))) == []
    assert renewed.stale_settings(unset) == ["mirror"]
