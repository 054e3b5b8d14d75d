import json
from pathlib import Path

import pytest

from builder.matrix.model import load_matrix
from builder.matrix.recipe import recipe_of
from builder.wheels.lockfile import current_lock
from tests.support.projects import CELL
from tests.support.servers import package_index
from tests.support.wheels import KERNELS, make_nccl, make_torch, make_torchvision, make_wheel

CHECKOUT = Path(__file__).parents[2]
OVERRIDE = [{"torch": "2.14.1", "cuda": "13.0", "nccl": "2.32.3"}]


def cell_files(project):
    return "".join(path.read_text() for path in (project.folder / "images").rglob("*") if path.is_file())


def test_a_lock_names_files_and_what_the_binaries_say_but_no_host(cli, project):
    cli("lock")
    lock = project.lock()
    assert {wheel.name: wheel.for_torch for wheel in lock.wheels} == {
        "torch": True,
        "nvidia-nccl-cu13": True,
        "nvidia-cuda-runtime": True,
        "pip": False,
        "setuptools": False,
        "nvidia-ml-py": False,
    }
    assert all(wheel.size == (project.wheels / wheel.file).stat().st_size for wheel in lock.wheels)
    assert (lock.binaries.kernels, lock.binaries.nccl) == (tuple(KERNELS.split()), "2.30.7")
    assert "127.0.0.1" not in cell_files(project)


def test_a_variant_that_the_default_index_lacks_comes_from_the_torch_index(cli, project):
    make_torch(project.wheels, "2.14.1+cu126", "12.6").rename(
        make_folder(project, "cu126") / "torch-2.14.1+cu126-py3-none-any.whl"
    )
    make_torchvision(project.wheels, "0.29.1", "13.0")
    make_torchvision(project.wheels / "cu126", "0.29.1+cu126", "12.6")
    make_wheel(project.wheels, "timm", "1.0", requires=["torchvision"])
    project.write({"packages": ["timm"]}, [{"torch": "2.14.1", "cuda": "cu126"}])
    cli("lock")
    lock = project.lock("torch2.14.1-cu126-py311")
    versions = [lock.version_of(name) for name in ("torch", "torchvision", "nvidia-nccl-cu12")]
    assert versions == ["2.14.1+cu126", "0.29.1+cu126", "2.30.7"]


def make_folder(project, name):
    (project.wheels / name).mkdir()
    return project.wheels / name


def test_a_variant_that_exists_nowhere_says_what_was_found(cli, project):
    project.write(matrix=[{"torch": "2.14.1", "cuda": "12.8"}])
    assert "is the build for CUDA 13.0, not for 12.8" in cli("lock", expect=2).err


@pytest.mark.parametrize(("cuda", "runtime", "found"), [(None, None, "a CPU build"), ("13.2", "13.0", "CUDA 13.2")])
def test_the_wheel_itself_must_be_for_the_cuda_asked_for(cli, project, cuda, runtime, found):
    make_torch(project.wheels, cuda=cuda, runtime=runtime)
    assert found in cli("lock", expect=2).err


def test_a_cpu_build_on_the_index_does_not_displace_the_default_one(cli, project):
    make_torch(project.wheels, "2.14.1+cpu", None)
    cli("lock")
    assert project.lock().version_of("torch") == "2.14.1"


def test_torchvision_follows_the_cells_cuda(cli, project):
    make_torchvision(project.wheels, "0.29.1", "13.0")
    make_torchvision(project.wheels, "0.29.2", "13.2")
    project.write({"packages": ["torchvision"]})
    cli("lock")
    assert project.lock().version_of("torchvision") == "0.29.1"
    project.write({"packages": ["torchvision>=0.29.2"]})
    assert "No torchvision is built for both torch 2.14.1 and CUDA 13.0" in cli("lock", expect=2).err


def test_a_torch_index_that_is_down_is_named_with_the_reason_for_asking_it(cli, project, monkeypatch):
    make_torchvision(project.wheels, "0.29.2", "13.2")
    with package_index(project.wheels) as url:
        project.write({"packages": ["torchvision"], "torch_index": url})
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    assert "no torchvision that fits both these packages and CUDA 13.0" in cli("lock", expect=3).err


def test_an_nccl_wheel_must_hold_the_release_that_it_claims(cli, project):
    make_nccl(project.wheels, "2.32.3", really="2.31.2")
    project.write(matrix=OVERRIDE)
    assert "holds NCCL 2.31.2, not 2.32.3" in cli("lock", expect=2).err


def test_an_nccl_without_torchs_symbols_is_unsupported_everywhere(cli, project):
    make_nccl(project.wheels, "2.32.3", symbols=("ncclAllReduce",))
    project.write(matrix=OVERRIDE, pools={"p": {"gpu": "A10G", "driver": "580"}})
    assert "ncclCommResume" in cli("lock").err
    [verdict] = cli("plan", "--json").json["verdicts"]
    assert (verdict["verdict"], verdict["rule"], verdict["basis"]) == ("unsupported", "nccl-skew", "lock")


@pytest.mark.parametrize("pin", ["torch==2.13.0", "nvidia-nccl-cu13==2.32.3", "nvidia-cuda-runtime>=13.2"])
def test_a_package_cannot_replace_torch_or_its_libraries(cli, project, pin):
    make_torch(project.wheels, "2.13.0", "13.2", nccl="2.32.3")
    make_wheel(project.wheels, "greedy", "1.0", requires=[pin])
    project.write({"packages": ["greedy"]})
    message = cli("lock", expect=2).err
    assert "greedy" in message and pin in message and "2.14.1" in message


def test_pins_stay_until_upgraded(cli, project):
    for name in ("a", "b", "c"):
        make_wheel(project.wheels, name, "1.0")
    project.write({"packages": ["a", "b"]})
    cli("lock")
    for name in ("a", "b"):
        make_wheel(project.wheels, name, "2.0")
    project.write({"packages": ["a", "b", "c"]})

    def changes(*options):
        return [tuple(change.values()) for change in cli("lock", "--json", *options).json["cells"][0]["changes"]]

    assert changes() == [("c", None, "1.0")]
    assert changes() == []
    assert changes("--upgrade", "A") == [("a", "1.0", "2.0")]
    assert changes("--upgrade") == [("b", "1.0", "2.0")]
    assert "Did you mean 'torch'" in cli("lock", "--upgrade", "troch", expect=2).err


def test_locked_refuses_a_missing_or_stale_lock_and_changes_nothing(cli, project):
    assert "has no lock" in cli("build", "--locked", expect=2).err
    cli("lock")
    before = cell_files(project)
    project.write({"packages": ["stand-in-suite"]})
    assert "stale: matrix.toml changed packages" in cli("build", "--locked", expect=2).err
    assert cell_files(project) == before
    assert "is stale" in cli("lock").err
    cli("lock", "--locked")


def test_a_lock_from_a_later_release_is_refused_and_kept(cli, project):
    cli("lock")
    path = project.folder / "images/cells" / CELL / "lock.json"
    path.write_text(json.dumps({"schema": 2}))
    assert "format version 2" in cli("lock", expect=2).err
    assert json.loads(path.read_text()) == {"schema": 2}


def test_one_cells_failure_does_not_stop_the_others(cli, project):
    project.write(matrix=[{"torch": ["2.0.0", "2.14.1"], "cuda": "13.0"}])
    answer = cli("lock", "--json", expect=2).json
    assert ([cell["cell"] for cell in answer["cells"]], len(answer["errors"])) == ([CELL], 1)


def test_an_index_that_is_down_is_a_fault_of_the_environment(cli, project, monkeypatch):
    with package_index(project.wheels) as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    assert "cannot be read" in cli("lock", expect=3).err


@pytest.mark.parametrize("setting", ["uv variable", "uv.toml", "pip variable", "pip.conf", "netrc"])
def test_a_private_index_works_and_its_password_is_nowhere(cli, project, monkeypatch, tmp_path, setting):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    with package_index(project.wheels, ("me", "s3cret/1")) as url:
        with_login = url.replace("//", "//me:s3cret%2F1@")
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {with_login}\nextra-index-url =\n")
        (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password s3cret/1\n")
        if setting == "uv.toml":
            (tmp_path / "uv.toml").write_text(f'[[index]]\nname = "our-index"\nurl = "{url}"\ndefault = true\n')
        variables = {
            "uv variable": {"UV_DEFAULT_INDEX": with_login},
            "uv.toml": {"UV_INDEX_OUR_INDEX_USERNAME": "me", "UV_INDEX_OUR_INDEX_PASSWORD": "s3cret/1"},
            "pip variable": {"PIP_INDEX_URL": with_login},
            "pip.conf": {"PIP_CONFIG_FILE": tmp_path / "pip.conf"},
            "netrc": {"UV_DEFAULT_INDEX": url, "NETRC": tmp_path / "netrc"},
        }
        for name, value in variables[setting].items():
            monkeypatch.setenv(name, str(value))
        locked = cli("lock")
        project.write({"packages": ["absent"]})
        failed = cli("lock", expect=2)
    assert project.lock().version_of("torch") == "2.14.1"
    assert "s3cret" not in locked.out + locked.err + failed.out + failed.err + cell_files(project)


def test_a_folder_of_wheels_needs_no_index(cli, project, monkeypatch):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    for name, value in {"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": project.wheels}.items():
        monkeypatch.setenv(name, str(value))
    cli("lock", "--offline")
    assert len(project.lock().wheels) == 6


def test_the_shipped_locks_are_current():
    matrix = load_matrix(CHECKOUT / "matrix.toml")
    assert {current_lock(matrix.workspace, recipe_of(cell)).inputs.cuda for cell in matrix.cells} == {
        "12.8",
        "13.0",
        "13.2",
    }


def test_a_merge_conflict_in_a_lock_says_how_to_end_it(cli, project):
    cli("lock")
    path = project.folder / "images" / "cells" / CELL / "lock.json"
    path.write_text(path.read_text().replace("\n", "\n<<<<<<< HEAD\n", 1))
    assert "Take either side whole" in cli("lock", expect=2).err


def test_an_nccl_that_does_not_exist_is_put_down_to_its_key(cli, project):
    project.write(matrix=[OVERRIDE[0] | {"nccl": "2.99.9"}])
    assert "The matrix sets nccl = 2.99.9." in cli("lock", expect=2).err
