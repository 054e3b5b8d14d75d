"""The init step: a first matrix.toml, and on request the workflow that releases it."""

import os
from dataclasses import dataclass
from pathlib import Path

from builder.calling_workflow import calling_workflow
from builder.engine.machine import machine_arch
from builder.errors import InputError
from builder.files import write_atomically
from builder.matrix.config import Config
from builder.matrix.model import load_matrix
from builder.starter import Starter, publish_settings


@dataclass(frozen=True)
class StartedProject:
    written: list[Path]
    notes: list[str]


def start_project(path: Path, repository: str | None = None, workflow_source: str | None = None) -> StartedProject:
    """A refusal writes nothing. Beside a matrix that exists, only the workflow is written."""
    is_new = not path.exists()
    if not is_new and (repository or workflow_source is None):
        raise InputError(f"{path} already exists, and is left as it is.")
    workflow = None
    if workflow_source is not None:
        config = Config(publish=publish_settings(repository)) if is_new else load_matrix(path).config
        workflow = calling_workflow(path, config, workflow_source)
        if workflow.path.exists():
            raise InputError(f"{workflow.path} already exists, and is left as it is.")
    starter = Starter(path.parent, machine_arch(), repository=repository)
    written = starter.write(path) if is_new else []
    if workflow is None:
        return StartedProject(written, starter.notes)
    write_atomically(workflow.path, workflow.text)
    return StartedProject([*written, Path(os.path.relpath(workflow.path))], [*starter.notes, *workflow.notes])
