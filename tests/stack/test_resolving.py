"""What teams' Dockerfiles ask of a resolver, on small packages of our own."""

import json
import shutil

import pytest

from builder.files import file_sha256
from builder.wheels.lockfile import LockedBase
from tests.stack.helpers import make_sdist, pack_sdist, text_under, write_files
from tests.support.projects import CELL
from tests.support.servers import dated_index, package_index
from tests.support.wheels import make_torch, make_torchvision, make_wheel

BLOCK = {"torch": "2.14.1", "cuda": "13.0"}


@pytest.fixture
def no_engine(project, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{project.folder}/none.sock")


def versions(project, *names, cell=CELL):
    return [project.lock(cell).version_of(name) for name in names]


def said(outcome):
    return " ".join(outcome.err.split())


def test_packages_without_wheels_need_no_listing_no_engine_and_no_older_release(cli, project, no_engine):
    make_wheel(project.wheels, "config", "0.1")
    make_wheel(project.wheels, "config", "1.0", requires=["parser==4.9.*"])
    make_wheel(project.wheels, "config", "2.0rc1")
    wanted, _ = (make_sdist(project.wheels, "parser", version) for version in ("4.9.3", "5.0"))
    make_wheel(project.wheels, "scores", "1.0")
    described = '[project]\nname = "scores"\nversion = "2.0"\n[project.optional-dependencies]\nmore = ["words"]'
    pack_sdist(project.wheels, "scores-2.0", {"pyproject.toml": f"[build-system]\nrequires = []\n{described}"})
    make_wheel(project.wheels, "words", "1.0")
    project.write({"packages": ["config", "scores[more]"]})
    cli("lock")
    assert versions(project, "config", "parser", "scores", "words") == ["1.0", "4.9.3", "2.0", "1.0"]
    lock = project.lock()
    assert lock.source_of("parser").sha256 == file_sha256(wanted)
    assert lock.source_of("scores").without_torch and [tool.name for tool in lock.source_of("scores").tools] == ["pip"]

    # A wheel that appears later speaks for itself.
    make_wheel(project.wheels, "scores", "2.0")
    cli("lock", "--upgrade")
    assert (project.lock().source_of("scores"), *versions(project, "words")) == (None, None)


@pytest.mark.parametrize("settings", ["", "UV_NO_CONFIG", "UV_CONFIG_FILE"])
def test_a_dependency_that_must_run_does_not_run_on_this_machine(cli, project, no_engine, monkeypatch, settings):
    ran = project.folder / "ran"
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    pack_sdist(project.wheels, "ext-1.0", {"pyproject.toml": system, "backend.py": f"open({str(ran)!r}, 'w')"})
    make_wheel(project.wheels, "ours", "1.0", requires=["ext"])
    write_files(project.folder, {"chosen.toml": "[pip]\nno-build-isolation = false"})
    if settings:
        monkeypatch.setenv(settings, "1" if settings == "UV_NO_CONFIG" else str(project.folder / "chosen.toml"))
    project.write({"packages": ["ours"]})
    assert "Docker engine" in cli("lock", expect=3).err
    assert not ran.exists()


def test_a_settings_file_keeps_its_folder_of_wheels_beside_a_source_package(cli, project, monkeypatch):
    make_wheel(project.folder / "settings/vendor", "ours", "1.0", requires=["ext"])
    make_sdist(project.wheels, "ext", "1.0")
    write_files(project.folder, {"settings/uv.toml": 'find-links = ["vendor"]'})
    monkeypatch.setenv("UV_CONFIG_FILE", str(project.folder / "settings/uv.toml"))
    project.write({"packages": ["ours"]})
    cli("lock")
    assert versions(project, "ours", "ext") == ["1.0", "1.0"]


def test_a_requirements_file_can_ask_for_wheels_or_sources(cli, project):
    for name in ("built", "fetched"):
        make_wheel(project.wheels, name, "1.0")
    make_sdist(project.wheels, "built", "1.0")
    make_sdist(project.wheels, "fetched", "2.0")
    write_files(project.folder, {"r.txt": "--no-binary built\n--only-binary fetched\nbuilt\nfetched"})
    project.write({"requirements": "r.txt"})
    cli("lock")
    assert ([pin.name for pin in project.lock().sources], *versions(project, "fetched")) == (["built"], "1.0")


@pytest.mark.parametrize("static", [True, False])
def test_a_dependency_at_an_address_must_be_named_under_overrides(cli, project, static):
    address = make_sdist(project.folder / "own", "far", "1.0", static=static).as_uri()
    near = make_wheel(project.folder / "own", "near", "1.0", requires=[f"far @ {address}"])
    project.write({"packages": [str(near)]})
    assert 'overrides = ["far @ ADDRESS"]' in said(cli("lock", expect=2))
    if static:
        project.write({"packages": [str(near)], "overrides": [f"far @ {address}"]})
        cli("lock")
        assert project.lock().source_of("far").file == "far-1.0.tar.gz"


def test_markers_see_the_whole_version_of_python(cli, project):
    for name in ("met", "unmet", "deep"):
        make_wheel(project.wheels, name, "1.0")
    make_wheel(project.wheels, "ours", "1.0", requires=['deep; python_full_version == "3.11.2"'])
    lines = ["ours", 'met ; python_full_version >= "3.11.2"']
    project.write({"packages": lines})
    cli("lock")
    assert versions(project, "met", "deep") == ["1.0", "1.0"]
    project.write({"packages": [*lines, 'unmet ; python_full_version >= "3.11.3"']})
    cli("lock", "--locked")


def test_a_base_tells_its_pythons_version_or_lock_says_what_it_assumed(cli, project, monkeypatch):
    project.write({"packages": ['stand-in-suite ; python_full_version >= "3.11.3"']})
    monkeypatch.setattr("builder.lock.pin_base", lambda _: LockedBase(glibc="2.36", python="3.11.14"))
    cli("lock")
    assert versions(project, "stand-in-suite") == ["1.0"]
    monkeypatch.setattr("builder.lock.pin_base", lambda _: LockedBase(glibc="2.50"))
    assert "is left out, taking Python to be 3.11.0" in said(cli("lock", "--upgrade"))


def test_overrides_beat_torch_and_other_packages(cli, project):
    for version in ("9.1", "9.2"):
        make_wheel(project.wheels, "nvidia-cudnn-cu13", version)
    make_torch(project.wheels, needs=["nvidia-cudnn-cu13==9.1"])
    make_wheel(project.wheels, "server", "1.0", requires=["torch==2.11.0", "nvidia-cudnn-cu13==9.1"])
    overrides = ["nvidia-cudnn-cu13==9.2", "torch==2.14.1+cu130", "sevrer"]
    project.write({"packages": ["server"], "overrides": overrides})
    assert "overrides lists sevrer, which nothing requires. Did you mean 'server'?" in said(cli("lock"))
    assert [wheel.version for wheel in project.lock().wheels if wheel.for_torch and "cudnn" in wheel.name] == ["9.2"]
    for line, message in {"torch==2.11.0": "this cell sets torch = 2.14.1", "nvidia-nccl-cu13": "Set nccl"}.items():
        project.write({"overrides": [line]})
        assert message in said(cli("lock", expect=2))


def test_no_deps_leaves_out_one_packages_dependencies(cli, project):
    make_wheel(project.wheels, "wheeled", "1.0", requires=["absent"])
    make_sdist(project.wheels, "sourced", "1.0", requires=["absent"])
    make_wheel(project.folder / "own", "local", "1.0", requires=["absent"])
    make_sdist(project.folder / "own", "packed", "1.0", requires=["absent"])
    make_wheel(project.wheels, "other", "1.0", requires=["stand-in-suite"])
    no_deps = ["wheeled", "sourced==1.0", "own/local-1.0-py3-none-any.whl", "own/packed-1.0.tar.gz"]
    project.write({"packages": ["other"], "no_deps": no_deps})
    cli("lock")
    assert versions(project, "wheeled", "sourced", "local", "packed", "stand-in-suite") == ["1.0"] * 5


def test_exclude_newer_takes_the_whole_day_and_spares_the_cells_torch(cli, project, monkeypatch):
    for version in ("1.0", "2.0", "3.0"):
        make_wheel(project.wheels, "ours", version)
    times = {"ours-2.0": "2026-03-01T23:00:00Z", "ours-3.0": "2026-03-02T01:00:00Z", "torch": "2026-09-01T00:00:00Z"}
    with dated_index(project.wheels, times) as url:
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)
        project.write({"packages": ["ours"], "exclude_newer": "2026-03-01"})
        cli("lock")
    assert versions(project, "ours", "torch") == ["2.0", "2.14.1"]


def test_pip_freeze_may_name_the_cells_own_torch(cli, project):
    make_torchvision(project.wheels, "0.29.1", "13.0")
    frozen = "## added by pip freeze:\ntorch==2.14.1+cu130\ntorchvision==0.29.1+cu130\nnvidia-nccl-cu13==2.30.7\n"
    write_files(project.folder, {"r.txt": frozen})
    project.write({"requirements": "r.txt"})
    cli("lock")
    assert versions(project, "torch", "torchvision") == ["2.14.1", "0.29.1"]
    write_files(project.folder, {"r.txt": "torch==2.14.1+cu126"})
    assert "The matrix sets torch = 2.14.1" in cli("lock", expect=2).err
    write_files(project.folder, {"r.txt": str(make_torch(project.folder / "own", "2.14.1+cu130"))})
    cli("lock")
    assert versions(project, "torch") == ["2.14.1+cu130"]


def test_a_nightly_torch_brings_what_only_its_index_has(cli, project, cache):
    nightly, release = project.wheels / "cu130", "2.15.0.dev20261201"
    make_torch(nightly, f"{release}+cu130", needs=["triton==3.9.0+git1a2b"])
    make_wheel(nightly, "triton", "3.9.0+git1a2b")
    make_wheel(project.wheels, "triton", "3.8.0")
    make_torchvision(project.wheels, "0.29.1", "13.0", requires="torch==2.14.1")
    make_torchvision(nightly, "0.30.0.dev20261201+cu130", "13.0", requires=f"torch=={release}")
    write_files(project.folder, {"r.txt": "--pre\ntorchvision"})
    project.write({"requirements": "r.txt"}, [{"torch": release, "cuda": "13.0"}])
    cli("lock")
    found = versions(project, "triton", "torchvision", cell=f"torch{release}-cu130-py311")
    assert found == ["3.9.0+git1a2b", "0.30.0.dev20261201+cu130"]


def test_nvcc_is_of_the_cells_cuda_whoever_asks(cli, project):
    wheels = ("nvidia-cuda-nvcc", "nvidia-cuda-crt", "nvidia-nvvm", "nvidia-cuda-cccl")
    for name in wheels:
        for version in ("13.0.88", "13.5.1"):
            make_wheel(project.wheels, name, version, requires=wheels[1:3] if name == wheels[0] else ())
    make_wheel(project.wheels, "ninja", "1.0")
    make_wheel(project.wheels, "jit", "1.0", requires=wheels[:1])
    project.write({"packages": ["jit"]})
    assert "nvidia-cuda-nvcc is held to 13.0.88" in cli("lock").err
    assert versions(project, *wheels[:3]) == ["13.0.88"] * 3
    project.write({"packages": ["nvidia-cuda-nvcc"]})
    cli("lock")
    assert versions(project, "nvidia-cuda-cccl", "ninja") == ["13.0.88", "1.0"]
    project.write({"packages": ["nvidia-cuda-nvcc>=13.5"]})
    assert "nvcc must be of that CUDA" in cli("lock", expect=2).err


def test_lock_remarks_on_exclusions_and_placeholders(cli, project):
    make_wheel(project.wheels, "vision", "1.0", requires=["opencv[gui]>=4", "mslk"])
    make_wheel(project.wheels, "mslk", "0.0.0")
    project.write({"packages": ["vision"], "exclude": ["opencv", "visoin"]})
    remarks = said(cli("lock"))
    assert "opencv is left out though a package requires it, so `pip check` will fail" in remarks
    assert "exclude lists visoin, which nothing requires. Did you mean 'vision'?" in remarks
    assert "mslk 0.0.0 looks like a placeholder" in remarks
    assert versions(project, "opencv") == [None]


@pytest.mark.parametrize("pin", ["shared", "shared==2.0"])
def test_pins_survive_an_index_that_has_them_for_another_python(cli, project, monkeypatch, pin):
    for version in ("1.0", "2.0"):
        make_wheel(project.wheels, "shared", version)
    make_wheel(project.wheels, "moving", "1.0")
    make_wheel(project.folder / "extra", "shared", "2.0", tag="cp313-none-any")
    with package_index(project.folder / "extra") as url:
        write_files(project.folder, {"r.txt": f"--extra-index-url {url}\n{pin}\nmoving"})
        project.write({"requirements": "r.txt"})
        cli("lock")
        for name in ("shared", "moving"):
            make_wheel(project.wheels, name, "3.0")
        cli("lock", "--upgrade", "moving")
    assert versions(project, "shared", "moving") == ["2.0", "3.0"]


def test_an_upgrade_moves_what_it_must_and_no_more(cli, project):
    for name in ("base", "bystander", "top"):
        make_wheel(project.wheels, name, "1.0")
    project.write({"packages": ["base", "bystander", "top"]})
    cli("lock")
    for name in ("base", "bystander", "top"):
        make_wheel(project.wheels, name, "2.0", requires=["base>=2"] if name == "top" else ())
    cli("lock", "--upgrade", "top")
    assert versions(project, "base", "bystander", "top") == ["2.0", "1.0", "2.0"]


def test_a_new_cell_starts_from_its_nearest_sibling_and_a_removed_cells_lock_goes(cli, project):
    cells, blocks = project.folder / "images/cells", [BLOCK | {"suffix": "bare"}, BLOCK | {"packages": ["ours"]}]
    make_wheel(project.wheels, "ours", "1.0")
    project.write(matrix=blocks)
    cli("lock")
    make_wheel(project.wheels, "ours", "2.0")
    shutil.copy(project.folder / "matrix.toml", other := project.folder / "other.toml")
    project.write(matrix=[BLOCK | {"packages": ["ours", "stand-in-suite"], "suffix": "more"}])
    assert f"starts from the pins of {CELL}\n" in cli("lock").err
    assert versions(project, "ours", cell=f"{CELL}-more") == ["1.0"]
    assert len(list(cells.iterdir())) == 3

    other.unlink()
    (cells / CELL / "NOTES").write_text("ours")
    cli("lock", "--locked")
    assert (cells / CELL / "lock.json").exists()
    assert f"Removed the lock of {CELL}-bare" in cli("lock").err
    assert not (cells / f"{CELL}-bare").exists() and [path.name for path in (cells / CELL).iterdir()] == ["NOTES"]


def test_a_failure_beside_torch_is_not_put_down_to_torch(cli, project, monkeypatch):
    make_torch(project.wheels, needs=["absent"])
    error = said(cli("lock", expect=2))
    assert "what it needs is not" in error and "absent" in error and "There is no torch" not in error
    monkeypatch.delenv("UV_NO_CACHE")
    monkeypatch.setenv("UV_CACHE_DIR", str(project.folder / "matrix.toml/cache"))
    error = said(cli("lock", expect=3))
    assert "UV_CACHE_DIR" in error and "There is no torch" not in error
    monkeypatch.delenv("UV_CACHE_DIR")
    monkeypatch.setenv("UV_RESOLUTION", "sideways")
    assert "uv refuses its settings" in cli("lock", expect=2).err


def test_no_secret_of_a_build_is_written_down(cli, project):
    make_sdist(project.wheels, "ext", "1.0")
    variables = {"GITHUB_TOKEN": "s3cret", "MIRROR": "https://me:s3cret@127.0.0.1/", "TOKENIZERS_PARALLELISM": "no"}
    project.write({"packages": ["ext"], "build_env": variables})
    cli("lock")
    written = text_under(project.folder / "images")
    assert "s3cret" not in written and 'TOKENIZERS_PARALLELISM="no"' in written and "id=GITHUB_TOKEN" in written

    # The first release wrote the value.
    path = project.folder / "images/cells" / CELL / "lock.json"
    stored = json.loads(path.read_text())
    stored["inputs"]["build_env"] = variables
    path.write_text(json.dumps(stored))
    cli("lock")
    assert "s3cret" not in path.read_text()

    project.write({"config_settings": {"ext": {"api-key": "s3cret"}}})
    error = cli("lock", expect=2).err
    assert "Put it in build_env" in said(cli("lock", expect=2)) and "s3cret" not in error
