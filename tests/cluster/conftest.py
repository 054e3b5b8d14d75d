import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import tomli_w

from tests.cluster.beds.kubernetes import running_kubernetes
from tests.cluster.beds.slurm import running_slurm
from tests.cluster.small_image import small_image


@contextmanager
def _bed_folder():
    """Not pytest's: munge wants a path that is short, and that everyone may enter."""
    with tempfile.TemporaryDirectory(prefix="bed-") as name:
        Path(name).chmod(0o755)
        try:
            yield Path(name)
        except Exception:
            for log in Path(name).glob("*log"):
                print(log.name, log.read_text(errors="replace")[-1500:], sep="\n")
            raise


@contextmanager
def _slurm(**options):
    with _bed_folder() as folder, running_slurm(folder, **options) as slurm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(slurm.config))
        patch.setenv("APPTAINER_CONFIGDIR", str(folder / "apptainer"))
        yield slurm


@pytest.fixture(scope="module")
def slurm():
    with _slurm() as slurm:
        yield slurm


@pytest.fixture
def slurm_without_gpus():
    with _slurm(knows_gpus=False) as slurm:
        yield slurm


@pytest.fixture(scope="module")
def kubectl():
    with _bed_folder() as folder, running_kubernetes(folder) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(cluster.programs), prepend=os.pathsep)
        yield cluster


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """For image files, which are too slow to write in every test."""
    folder = tmp_path_factory.mktemp("shared")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def small(system, session_cache):
    return small_image(system.image, session_cache / "small")


@pytest.fixture
def write_pool(tmp_path):
    """Writes a matrix.toml whose one pool is called p."""

    def write(tables=None, **settings):
        pool = {"gpu": "A10G", "gpus": 2, "driver": "580.95.05"} | settings
        (tmp_path / "matrix.toml").write_text(tomli_w.dumps({"pools": {"p": pool}, **(tables or {})}))

    return write


@pytest.fixture
def evidence_files(tmp_path):
    return lambda: sorted(tmp_path.glob(".build-images/evidence/*.json"))


@pytest.fixture
def start_cli(tmp_path):
    """Starts build-images in a process of its own, for tests that act while it waits."""
    processes = []

    def start(*arguments):
        # A suite that was started as a background job ignores Ctrl-C, and its children would too.
        command = ["env", "--default-signal=INT", sys.executable, "-m", "builder", *map(str, arguments)]
        processes.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.wait()
        process.stderr.close()
