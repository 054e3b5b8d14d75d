import pytest
import tomli_w
from uv import find_uv_bin

from tests.stack.helpers import write_files
from tests.support.wheels import make_wheel, repack_whole

SETUPTOOLS = {"requires": ["setuptools"], "build-backend": "setuptools.build_meta"}


class Lab:
    """A team's project in the folder of matrix.toml, whose only index is the test's."""

    def __init__(self, project, tool):
        self.project, self.folder, self._tool = project, project.folder, tool
        write_files(self.folder, {".gitignore": "index/\nother-index/\nregistry/\n"})
        for name in ("tokens", "plots", "checks"):
            make_wheel(project.wheels, name, "1.0", {f"{name}.py": ""})
        make_wheel(project.wheels, "wheel", "1.0")
        self.configure()

    def configure(self, **image):
        self.project.write({"project": "."} | image)

    def describe(self, dependencies=("torch", "tokens"), *, at=".", name="lab", fields=None, uv=None, **tables):
        project = {"name": name, "version": "0.3.0", "requires-python": ">=3.10", "dependencies": list(dependencies)}
        project = {key: value for key, value in (project | (fields or {})).items() if value is not None}
        tables = {key.replace("_", "-"): table for key, table in tables.items()}
        settings = {"project": project, **tables, "tool": {"uv": uv or {}, **tables.get("tool", {})}}
        write_files(self.folder / at, {"pyproject.toml": tomli_w.dumps(settings)})

    def uv(self, *arguments):
        return self._tool(find_uv_bin(), *arguments, cwd=self.folder, env={"UV_PYTHON_DOWNLOADS": "never"})

    def with_real_setuptools(self):
        repack_whole(self.project.wheels, "setuptools")

    @property
    def versions(self):
        return self.project.lock().versions


@pytest.fixture
def lab(project, tool):
    return Lab(project, tool)
