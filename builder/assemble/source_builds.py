"""Build source packages in a container that has the cell's own torch, and neither network nor logins."""

import json
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from builder import progress
from builder.assemble.bytecode import Compiler
from builder.assemble.settings import image_env
from builder.assemble.system import recipe_commands, require_native, system_image, system_key
from builder.assemble.toolchain import FIRST_CUDA_WITH_NVCC_WHEEL, PIP_OPTIONS, build_env
from builder.assemble.wheel_layers import wheel_layers
from builder.cache import Memo, scratch_folder
from builder.downloads import drop_if_damaged, fetch_file
from builder.engine.connect import Engine
from builder.engine.containers import container
from builder.engine.images import load_image
from builder.errors import EnvironmentFault, InputError
from builder.files import read_chunks, write_atomically
from builder.matrix.cells import Cell
from builder.matrix.model import Matrix
from builder.matrix.requirements import requests_of
from builder.oci.image import Image, make_image
from builder.oci.layer import END_OF_ARCHIVE, tar_header, tar_members, tar_padding
from builder.oci.layout import LocalStore
from builder.rules.versions import major
from builder.wheels.fetch import missing_wheels
from builder.wheels.groups import Tier, tier_of
from builder.wheels.lockfile import Lock, LockedSource, LockedWheel
from builder.wheels.resolve import resolver_for
from builder.wheels.sources import Metadata, Source, fetch_source

_DEADLINE_SECONDS = 12 * 3600
_OUTPUT = "/wheels"
_UNPACK = "import shutil, sys; shutil.unpack_archive(sys.argv[1], '/source')"


def built_wheels(matrix: Matrix, cell: Cell, lock: Lock, engine: Engine) -> list[LockedWheel]:
    """A wheel in the download cache for each of the lock's source packages."""
    return [_built_wheel(Workshop(matrix, cell, lock.for_building(pin), engine), pin) for pin in lock.sources]


def _built_wheel(workshop: "Workshop", pin: LockedSource) -> LockedWheel:
    request = requests_of(workshop.cell).to_build[pin.name]
    subdirectory = request[0].location.subdirectory if request[0].location else ""
    memo = Memo("built-wheels", pin.commit or pin.sha256, subdirectory, workshop.identity)
    with memo.computing():
        if (known := memo.get()) and not missing_wheels([wheel := LockedWheel.model_validate(known)]):
            return wheel
        source = fetch_source(request, resolver_for(workshop.matrix, workshop.cell, workshop.lock.base), pin)
        path = workshop.build(pin.name, source)
        version = parse_wheel_filename(path.name)[1]
        # Packages often add the CUDA or the commit after a +.
        if version.public != Version(pin.version).public:
            raise InputError(f"{pin.name} is locked as version {pin.version}, but its build made {path.name}.")
        wheel = LockedWheel(
            name=pin.name, version=str(version), file=path.name, size=path.stat().st_size, sha256=path.parent.name
        )
        memo.set(wheel.model_dump())
        return wheel


@dataclass(frozen=True)
class Workshop:
    """The environment that one source package is built in. `lock` holds torch and the package's tools."""

    matrix: Matrix
    cell: Cell
    lock: Lock
    engine: Engine

    @property
    def identity(self) -> list[object]:
        """What a built wheel depends on. A new sympy or another MAX_JOBS is no reason to compile for hours."""
        always = ("torch", "setuptools")
        wheels = [wheel.sha256 for wheel in self.lock.wheels if wheel.name in always or tier_of(wheel) != Tier.TORCH]
        env = {name: value for name, value in build_env(self.cell, self.lock.binaries).items() if name != "MAX_JOBS"}
        return [system_key(self.cell, self.lock.base), sorted(wheels), env, recipe_commands("source.sh")]

    def metadata(self, name: str, source: Source) -> Metadata:
        memo = Memo("source-metadata", source.archive.parent.name, source.root, self.identity)
        if (known := memo.get()) is None:
            command = f"install --dry-run --ignore-installed --report {_OUTPUT}/report.json"
            with self._output_of(command, f"Read the dependencies of {name}", name, source) as report:
                known = json.loads(report.read_bytes())["install"][0]["metadata"]
            memo.set(known)
        return Metadata.model_validate(known)

    def build(self, name: str, source: Source) -> Path:
        """The wheel, in the download cache."""
        with self._output_of(f"wheel --wheel-dir {_OUTPUT}", f"Build {name} from source", name, source) as wheel:
            return fetch_file(wheel.as_uri(), wheel.name, None)

    @contextmanager
    def _output_of(self, pip_command: str, title: str, name: str, source: Source) -> Iterator[Path]:
        require_native(self.engine, self.cell)
        if drop_if_damaged(source.archive):
            raise EnvironmentFault(f"The cache's source of {name} was damaged and is now dropped. Try again.")
        archive, size = f"/archive/{source.archive.name}", source.archive.stat().st_size
        commands = [
            *recipe_commands("source.sh"),
            shlex.join(["python", "-c", _UNPACK, archive]),
            f"mkdir {_OUTPUT}",
            f"python -m pip {pip_command} --verbose --no-index {PIP_OPTIONS} {shlex.quote(f'/source/{source.root}')}",
        ]
        # One stream keeps the compiler's errors in order with the commands that caused them.
        shell = ["/bin/sh", "-c", "\n".join(["exec 2>&1", *commands])]
        image_id = load_image(self.engine, self._image())
        env = image_env(self.cell, self.lock) | build_env(self.cell, self.lock.binaries)
        with container(self.engine, image_id, shell, env=env, user="0") as running:
            padding = [tar_padding(size), END_OF_ARCHIVE]
            running.upload(chain([tar_header(archive, size=size)], read_chunks(source.archive), padding))
            with progress.task(title):
                ending = running.run(_DEADLINE_SECONDS)
                if ending.exit_code:
                    raise self._failure(name, source, ending.stdout, ending.exit_code)
            with scratch_folder() as folder:
                for member, content in tar_members(running.download(_OUTPUT)):
                    if content:
                        with (folder / Path(member.name).name).open("wb") as file:
                            shutil.copyfileobj(content, file)
                yield next(folder.iterdir())

    def _image(self) -> Image:
        """Its layers up to torch are the cell's own, so the engine stores them once."""
        system = system_image(self.matrix, self.cell, self.lock.base, self.engine)
        resolver = resolver_for(self.matrix, self.cell, self.lock.base)
        with ExitStack() as cleanup:
            compiler = Compiler(self.engine, system, self.cell, cleanup)
            steps = wheel_layers(self.cell, self.lock, resolver, compiler, lambda _: None)
        config = system.config.with_history(*(title for title, _ in steps))
        return make_image(LocalStore(), config, [*system.layers, *(layer for _, layer in steps)])

    def _failure(self, name: str, source: Source, output: str, exit_code: int) -> InputError:
        log = self.matrix.workspace.work_folder / "logs" / f"{self.cell.name}-{name}.log"
        write_atomically(log, output)
        lines = [f"{name} does not build (exit code {exit_code}). Its log is {log}:", *_telling_lines(output)]
        if "No module named" in output:
            lines.append("Add what its build imports to build_packages.")
        if "Killed" in output or exit_code == 137:
            lines.append('It may have run out of memory. Try build_env = { MAX_JOBS = "2" }.')
        needs_nvcc = source.has_cuda and ("nvcc" in output or "CUDA_HOME" in output)
        if needs_nvcc and major(self.cell.cuda) < FIRST_CUDA_WITH_NVCC_WHEEL:
            lines.append(
                f"No wheel has nvcc for CUDA {self.cell.cuda}. Use a base that has it, such as nvidia/cuda -devel."
            )
        return InputError("\n".join(lines))


def _telling_lines(output: str) -> Sequence[str]:
    """The first compiler errors, and the last lines before pip's own summary."""
    lines = [f"  {line.strip()[:300]}" for line in output.partition("error: subprocess-exited")[0].splitlines()]
    return [*[line for line in lines[:-10] if "error" in line.lower()][:5], *lines[-10:]]
