"""Build source packages in a container that has the cell's own torch, and neither network nor logins."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from builder import progress
from builder.assemble.assembler import Assembler
from builder.assemble.base import base_image
from builder.assemble.steps import workshop_steps
from builder.assemble.system import system_image, system_key
from builder.assemble.workbench import Workbench
from builder.cache import Memo, scratch_folder
from builder.downloads import fetch_file
from builder.engine.protocol import Invocation
from builder.errors import EnvironmentFault, InputError
from builder.files import write_atomically
from builder.loader.contents import read_contents
from builder.matrix.recipe import Stage
from builder.resources import script_commands
from builder.rules.versions import major
from builder.wheels.environments import BuildEnvironment
from builder.wheels.fetch import missing_wheels
from builder.wheels.groups import Tier, tier_of
from builder.wheels.lockfile import LockedSource, LockedWheel
from builder.wheels.sources import Metadata, Source
from builder.wheels.toolchain import FIRST_CUDA_WITH_NVCC_WHEEL, PIP_OPTIONS, build_env

_DEADLINE_SECONDS = 12 * 3600
_OUTPUT = "/wheels"
_UNPACK = "import shutil, sys; shutil.unpack_archive(sys.argv[1], '/source')"


@dataclass(frozen=True)
class Workshop:
    """Runs source packages' own code for one cell: to name their dependencies, and to build them."""

    bench: Workbench

    def base_has_nvcc(self) -> bool:
        recipe, base = self.bench.recipe, self.bench.base
        return bool(base.digest and read_contents(base_image(recipe, base)).files.find("/usr/local/cuda/bin/nvcc"))

    def metadata(self, name: str, source: Source, environment: BuildEnvironment) -> Metadata:
        memo = Memo("source-metadata", source.archive.sha256, source.root, self._identity(environment))
        if (known := memo.get()) is None:
            command = f"install --dry-run --ignore-installed --report {_OUTPUT}/report.json"
            with self._output_of(command, f"Read the dependencies of {name}", name, source, environment) as report:
                known = json.loads(report.read_bytes())["install"][0]["metadata"]
            memo.set(known)
        return Metadata.model_validate(known)

    def built_wheel(self, pin: LockedSource, environment: BuildEnvironment) -> LockedWheel:
        """The wheel is left in the download cache."""
        location = self.bench.recipe.requests.to_build[pin.name][0].location
        subdirectory = location.subdirectory if location else ""
        memo = Memo("built-wheels", pin.commit or pin.sha256, subdirectory, self._identity(environment))
        with memo.computing():
            if (known := memo.get()) and not missing_wheels([wheel := LockedWheel.model_validate(known)]):
                return wheel
            source, title = self.bench.supply.source(pin), f"Build {pin.name} from source"
            with self._output_of(f"wheel --wheel-dir {_OUTPUT}", title, pin.name, source, environment) as path:
                file = fetch_file(path.as_uri(), path.name, None)
            version = parse_wheel_filename(file.name)[1]
            # Packages often add the CUDA or the commit after a +.
            if version.public != Version(pin.version).public:
                raise InputError(f"{pin.name} is locked as version {pin.version}, but its build made {file.name}.")
            wheel = LockedWheel(name=pin.name, version=str(version), file=file.name, size=file.size, sha256=file.sha256)
            memo.set(wheel.model_dump())
            return wheel

    def _identity(self, environment: BuildEnvironment) -> list[object]:
        """What a built wheel depends on. A new sympy or another MAX_JOBS is no reason to compile for hours."""
        recipe, always = self.bench.recipe, ("torch", "setuptools")
        wheels = (
            wheel for wheel in environment.installed.wheels if wheel.name in always or tier_of(wheel) != Tier.TORCH
        )
        env = {name: value for name, value in build_env(recipe, environment.binaries).items() if name != "MAX_JOBS"}
        # Those two reach the build only through its variables.
        others = recipe.settings(Stage.SOURCE_BUILD, besides=("build_env", "capabilities")).items()
        hashes = sorted(wheel.sha256 for wheel in wheels)
        return [system_key(recipe, self.bench.base), hashes, env, script_commands("source.sh"), *others]

    @contextmanager
    def _output_of(
        self, pip_command: str, title: str, name: str, source: Source, environment: BuildEnvironment
    ) -> Iterator[Path]:
        bench, engine = self.bench, self.bench.native_engine()
        if source.archive.drop_if_damaged():
            raise EnvironmentFault(f"The cache's source of {name} was damaged and is now dropped. Try again.")
        # Its layers up to torch are the cell's own, so the engine stores them once.
        image = Assembler(bench, system_image(bench)).carry_out(workshop_steps(bench.recipe, bench.base, environment))
        archive = f"/archive/{source.archive.name}"
        commands = [
            # One stream keeps the compiler's errors in order with the commands that caused them.
            "exec 2>&1",
            *script_commands("source.sh"),
            shlex.join(["python", "-c", _UNPACK, archive]),
            f"mkdir {_OUTPUT}",
            f"python -m pip {pip_command} --verbose --no-index {PIP_OPTIONS} {shlex.quote(f'/source/{source.root}')}",
        ]
        with scratch_folder() as folder:
            invocation = Invocation(
                ["/bin/sh", "-c", "\n".join(commands)],
                user="0",
                files={archive: source.archive.path},
                outputs={_OUTPUT: folder},
                deadline_seconds=_DEADLINE_SECONDS,
            )
            with progress.task(title):
                ending = engine.run(image, invocation)
                if ending.exit_code:
                    raise self._failure(name, source, ending.stdout, ending.exit_code)
            yield next(folder.iterdir())

    def _failure(self, name: str, source: Source, output: str, exit_code: int) -> InputError:
        log = self.bench.workspace.work_folder / "logs" / f"{self.bench.recipe.name}-{name}.log"
        write_atomically(log, output)
        lines = [f"{name} does not build (exit code {exit_code}). Its log is {log}:", *_telling_lines(output)]
        if "No module named" in output:
            lines.append("Add what its build imports to build_packages.")
        if "Killed" in output or exit_code == 137:
            lines.append('It may have run out of memory. Try build_env = { MAX_JOBS = "2" }.')
        needs_nvcc = source.has_cuda and ("nvcc" in output or "CUDA_HOME" in output)
        if needs_nvcc and major(cuda := self.bench.recipe.cuda) < FIRST_CUDA_WITH_NVCC_WHEEL:
            lines.append(f"No wheel has nvcc for CUDA {cuda}. Use a base that has it, such as nvidia/cuda -devel.")
        return InputError("\n".join(lines))


def _telling_lines(output: str) -> Sequence[str]:
    """The first compiler errors, and the last lines before pip's own summary."""
    lines = [f"  {line.strip()[:300]}" for line in output.partition("error: subprocess-exited")[0].splitlines()]
    return [*[line for line in lines[:-10] if "error" in line.lower()][:5], *lines[-10:]]
