import ast
import shutil
import tarfile

import pytest

from builder.files import file_sha256
from builder.matrix.recipe import recipe_of
from builder.wheels.lockfile import Binaries
from builder.wheels.toolchain import build_env
from tests.stack.helpers import (
    SITE,
    add_pure_package,
    add_real_pip,
    commit,
    file_server,
    git,
    make_sdist,
    pack_sdist,
    shell,
    source_tree,
    text_under,
    write_files,
)
from tests.support.projects import CELL
from tests.support.wheels import KERNELS, make_wheel


def pools(*gpus):
    return {f"pool{number}": {"gpu": gpu, "driver": "580"} for number, gpu in enumerate(gpus)}


def test_its_dependencies_and_tools_are_locked_and_stay_until_upgraded(cli, project):
    for name in ("needed", "declared", "undeclared"):
        make_wheel(project.wheels, name, "1.0")
    make_sdist(project.wheels, "ext", "1.0", requires=["needed"], tools=["declared", "torch"])
    settings = {"source": ["ext"], "build_packages": ["undeclared"]}
    project.write(settings)
    cli("lock")
    before = project.lock().source_of("ext")
    assert {"declared", "undeclared"} <= {tool.name for tool in before.tools} - project.lock().versions.keys()
    assert project.lock().version_of("needed") == "1.0"

    make_sdist(project.wheels, "ext", "2.0")
    make_wheel(project.wheels, "declared", "2.0")
    project.write(settings | {"packages": ["stand-in-suite"]})
    cli("lock")
    assert project.lock().source_of("ext") == before
    assert "1.0 -> 2.0" in " ".join(cli("lock", "--upgrade", "ext").out.split())


def test_a_requirements_file_decides_the_release_and_the_hash(cli, project):
    wanted, _ = (make_sdist(project.wheels, "ext", version) for version in ("1.0", "2.0"))
    project.write({"source": ["ext"], "requirements": "requirements.txt"})
    write_files(project.folder, {"requirements.txt": f"ext==1.0 --hash=sha256:{'0' * 64}"})
    assert "requirements.txt:1: ext-1.0.tar.gz has the SHA-256" in cli("lock", expect=2).err
    write_files(project.folder, {"requirements.txt": f"ext==1.0 --hash=sha256:{file_sha256(wanted)}"})
    cli("lock")
    assert project.lock().version_of("ext") == "1.0"


@pytest.mark.parametrize("where", ["requires", "tools"])
def test_it_cannot_bring_another_torch(cli, project, where):
    make_sdist(project.wheels, "ext", "1.0", **{where: ["torch==2.13.0"]})
    project.write({"source": ["ext"]})
    error = cli("lock", expect=2).err
    assert "ext" in error and "torch==2.13.0" in error and "The matrix sets torch = 2.14.1" in error


def test_none_of_its_code_runs_on_this_machine(cli, project, monkeypatch):
    ran = project.folder / "ran"
    pack_sdist(project.wheels, "ext-1.0", {"setup.py": f"open({str(ran)!r}, 'w')"})
    make_wheel(project.wheels, "wheel", "1.0")
    project.write({"source": ["ext"]})
    monkeypatch.setenv("DOCKER_HOST", f"unix://{project.folder}/none.sock")
    assert "Docker engine" in cli("lock", expect=3).err
    assert not ran.exists()


def test_a_git_revision_is_pinned_by_commit_without_its_host_or_login(cli, project):
    repository = project.folder / "served/ext"
    first = commit(repository, source_tree("ext", "1.0"))
    with file_server(repository.parent, ("me", "s3cret")) as url:
        address = f"ext @ git+{url.replace('//', '//me:s3cret@')}/ext/.git"
        project.write({"packages": [f"{address}@main"]})
        cli("lock")
        second = commit(repository, {"more.py": ""})
        project.write({"packages": [f"{address}@main", "stand-in-suite"]})
        cli("lock")
        assert project.lock().source_of("ext").commit == first
        assert f"({first[:12]}) -> 1.0 ({second[:12]})" in " ".join(cli("lock", "--upgrade", "ext").out.split())
        project.write({"packages": [f"{address}@{first[:8]}"]})
        cli("lock")
        assert project.lock().source_of("ext").commit == first
        project.write({"packages": [f"{address}@mian"]})
        error = cli("lock", expect=2).err
    assert "has no revision 'mian'" in error
    assert "s3cret" not in error + text_under(project.folder / "images") and "127.0" not in str(
        project.lock().to_json()
    )


def test_a_checkout_has_its_submodules_and_no_git_folder(cli, project, cache, monkeypatch):
    for name, value in {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    commit(project.folder / "cutlass", {"gemm.h": ""})
    repository = project.folder / "mono"
    commit(repository, {f"python/{name}": text for name, text in source_tree("ext", "1.0").items()})
    git(repository, "submodule", "--quiet", "add", "../cutlass")
    commit(repository, {})
    project.write({"packages": [f"git+{repository.as_uri()}#egg=ext&subdirectory=python"]})
    cli("lock")
    with tarfile.open(next(cache.glob("downloads/*/checkout.tar"))) as archive:
        names = archive.getnames()
    assert "checkout/cutlass/gemm.h" in names and not [name for name in names if ".git" in name.split("/")]


@pytest.mark.parametrize(
    ("gpus", "cuda", "expected"),
    [
        (["H100", "A10G", "L40S"], "13.0", "8.6;8.9;9.0"),
        (["V100", "A10G"], "13.0", "8.6"),
        (["sm_103"], "12.8", "10.0"),
        (["sm_103"], "13.0", "10.3"),
        ([], "13.0", "7.5;8.0;8.6;9.0;10.0"),
    ],
)
def test_the_architectures_are_those_of_the_pools_that_torch_runs_on(project, gpus, cuda, expected):
    other_cpu = {"grace": {"gpu": "sm_80", "arch": "arm64", "driver": "580"}}
    project.write(matrix=[{"torch": "2.14.1", "cuda": cuda}], pools=pools(*gpus) | other_cpu)
    binaries = Binaries(kernels=(*KERNELS.split(), "sm_100", "compute_100"), nccl=None, missing_nccl_symbols=())
    assert build_env(recipe_of(project.matrix.cells[0]), binaries)["TORCH_CUDA_ARCH_LIST"] == expected


@pytest.mark.engine
def test_it_is_built_offline_against_the_cells_torch_and_then_cached(cli, buildable, engine, cache, monkeypatch):
    add_real_pip(buildable)
    for name in ("needed", "tool"):
        make_wheel(buildable.wheels, name, "1.0", {f"{name}.py": ""})
    tree = source_tree("ext", "1.0", requires=["needed"], static=False, while_building="import tool")
    commit(buildable.folder / "ext", tree)
    settings = {"packages": [f"git+{buildable.folder.as_uri()}/ext"], "build_env": {"FLAVOUR": "a 'b' $c"}}
    buildable.write(settings, pools=pools("A10G", "H100"))
    error = cli("lock", expect=2).err
    assert "No module named 'tool'" in error and "build_packages" in error
    assert "Traceback" in (buildable.folder / f".build-images/logs/{CELL}-ext.log").read_text()

    settings["build_packages"] = ["tool"]
    buildable.write(settings, pools=pools("A10G", "H100"))
    cli("lock")
    # Another machine has only the lock, and the branch has moved on.
    commit(buildable.folder / "ext", {"while_building.py": "raise SystemExit(1)"})
    shutil.rmtree(cache / "downloads")
    cli("build", "--locked")
    script = f"python -c 'import ext, needed; print(ext.SEEN)'; pip check; test ! -e {SITE}/tool.py"
    seen, checked = shell(engine, buildable.image(), script)
    assert checked == "No broken requirements found."
    assert ast.literal_eval(seen) == {
        "torch": "2.14.1+cu130",
        "TORCH_CUDA_ARCH_LIST": "8.6;9.0",
        "FLAVOUR": "a 'b' $c",
        "CUDA_HOME": None,
        "UV_DEFAULT_INDEX": None,
        "interfaces": ["lo"],
    }

    digest = buildable.image().digest
    monkeypatch.setenv("DOCKER_HOST", f"unix://{buildable.folder}/none.sock")
    cli("build", "--offline")
    assert buildable.image().digest == digest
    buildable.write(settings, pools=pools("A10G"))
    assert "Docker engine" in cli("build", "--offline", expect=3).err


@pytest.mark.engine
def test_a_pure_package_is_built_once_without_torch_and_gives_the_same_image_again(cli, buildable, engine, cache):
    add_real_pip(buildable)
    settings = add_pure_package(buildable)
    block = {"torch": "2.14.1", "cuda": "13.0"}
    buildable.write(settings, [block, block | {"nccl": "2.30.7"}])
    log = cli("build").err
    assert log.count("Build pure from source ...") == 1
    [seen] = shell(engine, buildable.image(), "python -c 'import needed, pure; print(pure.SEEN[:3])'")
    assert ast.literal_eval(seen) == [{"--opt": ["a b", "$c"], "mode": "fast"}, None, 6]
    assert not [path for path in (cache / "store").rglob("*") if path.is_file() and _has_secret(path)]

    digest = buildable.image().digest
    shutil.rmtree(cache / "memos/built-wheels")
    assert "Build pure from source" in cli("build", "--only", CELL).err
    assert buildable.image().digest == digest


def _has_secret(blob):
    """An image's config is small, and is not compressed."""
    return blob.stat().st_size < 100_000 and b"s3cret" in blob.read_bytes()
