"""Plain uv is the oracle: on real packages, a lock has the versions that uv picks, or fails where uv does."""

import os
import re
import subprocess

import pytest
from uv import find_uv_bin

from builder.assemble.source_builds import Workshop
from builder.assemble.workbench import Workbench
from builder.matrix.config import ImageSection
from builder.matrix.recipe import recipe_of
from builder.wheels.environments import BuildEnvironment
from builder.wheels.fetch import cached_wheel
from tests.support.projects import Project

pytestmark = pytest.mark.stack

# Every image gets these, whether or not the stack asks for them.
OURS = {"pip", "setuptools", "nvidia-ml-py"}
# Each kind of stack has its requirements, and the packages that must then come from source.
STACKS = {
    "wheels only": ("transformers datasets accelerate peft", set()),
    "a dependency with no wheel": ("hydra-core lightning", {"antlr4-python3-runtime"}),
    "newer releases with no wheel": ("rouge-score", {"rouge-score"}),
    "several with no wheel": ("langdetect sqlitedict word2number", {"langdetect", "sqlitedict", "word2number"}),
    "a C extension": ("crcmod", {"crcmod"}),
    "built against torch": ("deepspeed", {"deepspeed"}),
    "markers on a patch release": ("numpy;python_full_version>='3.11.2' six;python_full_version>='3.11.3'", set()),
    "old caps": ("numpy<2 transformers<4.50 protobuf<5 tensorboard", set()),
    "torch's companions": ("timm torchaudio", set()),
}


@pytest.fixture
def team(real_cell, tmp_path, monkeypatch, engine):
    """A project with no lock to start from, which takes packages from the public index."""
    for name, value in {
        "BUILD_IMAGES_CACHE": real_cell.cache,
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_FIND_LINKS": "",
    }.items():
        monkeypatch.setenv(name, str(value))
    return Project(tmp_path, tmp_path, ImageSection().torch_index)


def plain_uv(lines, *options):
    """The versions, or None if it fails. It runs source packages on this machine, so the lists name only known ones."""
    target = ("--python-version", "3.11.2", "--python-platform", "x86_64-manylinux_2_36")
    command = [find_uv_bin(), "pip", "compile", "-", "--quiet", *target, *options]
    done = subprocess.run(command, input="\n".join(["torch==2.14.1", *lines]), capture_output=True, text=True)
    assert not done.returncode or "No solution found" in done.stderr, done.stderr
    return None if done.returncode else dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", done.stdout))


def assert_same(lock, log, expected):
    """A lock may differ only where it says that it holds a package to the cell."""
    held = set(re.findall(r"([\w-]+) is held to", log))
    ignored = held | (OURS - expected.keys())
    ours, theirs = ({name: found[name] for name in found.keys() - ignored} for found in (lock.versions, expected))
    assert ours == theirs and held <= {"torchvision", "torchaudio"}


@pytest.mark.parametrize("kind", STACKS)
def test_a_stack_locks_at_the_versions_that_uv_picks(cli, team, kind):
    lines, built = STACKS[kind]
    team.write({"packages": lines.split()})
    log = cli("lock").err
    assert_same(team.lock(), log, plain_uv(lines.split()))
    assert {pin.name for pin in team.lock().sources} == built


def test_overrides_and_a_date_mean_what_they_mean_to_uv(cli, team):
    lines, overrides = ["transformers", "hydra-core"], ["antlr4-python3-runtime==4.13.2"]
    (path := team.folder / "overrides.txt").write_text("\n".join(overrides))
    team.write({"packages": lines, "overrides": overrides, "exclude_newer": "2026-12-01"})
    log = cli("lock").err
    assert_same(team.lock(), log, plain_uv(lines, f"--overrides={path}", "--exclude-newer=2026-12-02T00:00:00Z"))


def test_a_stack_that_uv_refuses_is_refused(cli, team):
    lines = ["vllm==0.26.0"]
    team.write({"packages": lines})
    assert plain_uv(lines) is None
    assert "The matrix sets torch = 2.14.1" in cli("lock", expect=2).err


def test_a_real_pure_package_gives_the_same_wheel_twice(cli, team, engine):
    team.write({"packages": ["langdetect"]})
    cli("lock")
    matrix, lock = team.matrix, team.lock()
    workshop = Workshop(Workbench(recipe_of(matrix.cells[0]), lock.base, matrix.workspace, matrix.tables, engine))
    [pin] = lock.sources
    first = workshop.built_wheel(pin, BuildEnvironment.of(lock, pin))
    cached_wheel(first).path.unlink()
    assert workshop.built_wheel(pin, BuildEnvironment.of(lock, pin)) == first
    assert {tool.name for tool in pin.tools} <= {"pip", "setuptools", "wheel", "packaging"}
