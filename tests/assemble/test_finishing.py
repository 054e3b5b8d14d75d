"""overrides, omit, after and nvcc, in the assembler and in the generated Dockerfile."""

import pytest

from builder.engine.docker.containers import container
from builder.oci.layer import read_tar, tar_members
from tests.stack.helpers import SITE, add_real_pip, built_from_dockerfile, shell, write_files
from tests.support.projects import CELL
from tests.support.wheels import make_nccl, make_torch, make_wheel, repack_installed

pytestmark = pytest.mark.engine

SIBLING = f"{CELL}-nccl2.32.3-own"
CHECK_RECORDS = """
import base64, hashlib, importlib.metadata as metadata
for file in (file for each in metadata.distributions() for file in each.files):
    digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_binary()).digest()).decode().rstrip("=")
    assert not file.hash or file.hash.value == digest, file
"""
SURVEY = f"""
    pip check; python -B /app/check_records.py; cat /app/made; nvcc; echo $CUDA_HOME
    readlink -f $CUDA_HOME/lib64/libcudart.so; cd {SITE}; grep -h Requires-Dist torch-*/METADATA picky-*/METADATA
    find picky torch -type f | sort; grep -c tests/ picky-*/RECORD || true
"""


def make_stack(folder):
    make_torch(folder, needs=["nvidia-cudnn-cu13==9.1"])
    make_nccl(folder, "2.32.3")
    for name, version, files in [
        ("nvidia-cuda-runtime", "13.0.1", {"nvidia/cu13/lib/libcudart.so.13": ""}),
        *(("nvidia-cudnn-cu13", version, {}) for version in ("9.1", "9.2")),
        ("nvidia-cuda-nvcc", "13.0.88", {"nvidia/cu13/bin/nvcc": "#!/bin/sh\necho compiled"}),
        *((name, "13.0.88", {}) for name in ("nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-nvvm", "ninja")),
        ("helper", "2.0", {"helper.py": ""}),
    ]:
        make_wheel(folder, name, version, files, modes=dict.fromkeys(files, 0o100755))
    files = dict.fromkeys(["picky/__init__.py", "picky/unused.py", "picky/tests/deep/test_a.py"], "")
    make_wheel(folder, "picky", "1.0", files, requires=["helper<2", "nvidia-cudnn-cu13>=9"])


@pytest.fixture
def built(cli, buildable):
    """What `build` said of a plain cell, and of its sibling that uses every key."""
    add_real_pip(buildable)
    make_stack(buildable.wheels)
    write_files(buildable.folder, {"src/check_records.py": CHECK_RECORDS})
    own = {
        "nccl": "2.32.3",
        "suffix": "own",
        "packages": ["picky", "nvidia-cuda-nvcc"],
        "overrides": ["helper==2.0", "nvidia-cudnn-cu13==9.2"],
        "omit": ["**/tests", "picky/unused.py", "pciky"],
        "files": {"/app": "src"},
        "env": {"WORD": "it's $HOME"},
        "workdir": "/app",
        "user": "1000",
        "after": ["python -Bc 'import picky' && echo \"$WORD\" > made", "id -u >> made # as root"],
    }
    buildable.write(matrix=[{"torch": "2.14.1", "cuda": "13.0"} | block for block in ({}, own)])
    return cli("build").err


@pytest.mark.stack
def test_the_dockerfile_gives_the_same_environment(built, buildable, engine, system, tool):
    for name in ("uv", "packaging"):
        repack_installed(buildable.wheels, name)
    ours = shell(engine, buildable.image(SIBLING), SURVEY)
    with (
        built_from_dockerfile(engine, tool, system, buildable, SIBLING) as name,
        container(engine, name, ["sh", "-ec", SURVEY]) as created,
    ):
        assert created.run(60).stdout.splitlines() == ours


def test_metadata_and_records_agree_with_what_is_installed(built, buildable, engine):
    assert "omit: 'pciky' matches no installed file" in built
    ours = shell(engine, buildable.image(SIBLING), SURVEY)
    assert ours[:11] == [
        "No broken requirements found.",
        "it's $HOME",
        "0",
        "compiled",
        f"{SITE}/nvidia/cu13",
        f"{SITE}/nvidia/cu13/lib/libcudart.so.13",
        'Requires-Dist: nvidia-nccl-cu13==2.32.3; platform_system == "Linux"',
        "Requires-Dist: nvidia-cuda-runtime==13.0.1",
        "Requires-Dist: nvidia-cudnn-cu13==9.2",
        "Requires-Dist: helper==2.0",
        "Requires-Dist: nvidia-cudnn-cu13>=9",
    ]
    assert [line for line in ours if line.startswith("picky/")] == [
        "picky/__init__.py",
        "picky/__pycache__/__init__.cpython-311.pyc",
    ]
    assert ours[-1] == "0"
    plain = buildable.image()
    [torchs] = [layer for layer in plain.layers if f"{SITE}/torch/version.py"[1:] in names_in(plain, layer)]
    assert torchs in buildable.image(SIBLING).layers


def names_in(image, layer):
    is_small = layer.blob.size < 10**6
    return [member.name for member, _ in tar_members(read_tar(image.source, layer.blob))] if is_small else []


def test_after_runs_again_only_for_a_change_and_its_failure_names_the_command(cli, buildable, engine):
    def build(*commands, expect=0, **settings):
        buildable.write({"after": commands, **settings})
        return cli("build", expect=expect).err

    commands = ["date +%N > /stamp", f"rm {SITE}/torch/version.py"]
    assert "Run 2 commands of after" in build(*commands)
    assert "of after" not in build(*commands, labels={"team": "ml"})
    assert shell(engine, buildable.image(), f"ls {SITE}/torch") == ["__init__.py", "__pycache__", "lib"]
    assert "of after" in build(*commands, env={"A": "1"})
    said = build("echo 7 >&2", "echo no such model >&2; exit 9", "true", expect=2)
    assert "after: `echo no such model >&2; exit 9` failed with exit code 9" in said and "\n  no such model" in said


def test_the_higher_wheel_wins_a_stray_file_with_its_bytecode(cli, buildable, engine):
    for name in ("alpha", "beta"):
        make_wheel(buildable.wheels, name, "1.0", {f"{name}/__init__.py": "", "stray.py": f"print('{name}')"})
    buildable.write({"packages": ["beta", "alpha"]})
    assert "The image has beta's" in cli("build").err
    script = "python -v -c 'import stray' 2>&1 | grep -oE '^beta|^alpha|stray.cpython-311.pyc matches' | sort"
    assert shell(engine, buildable.image(), script) == ["beta", "stray.cpython-311.pyc matches"]
