"""What `lock` says of wheels that `build` would refuse, and how little it downloads for that."""

import hashlib
import json
import random
import re
import shutil

import pytest

from tests.support.projects import CELL
from tests.support.servers import serving
from tests.support.wheels import make_nccl, make_wheel


def lock_both(cli, project, first, second, expect, **settings):
    """Each of the wheels alpha and beta has its own package, and these files. A file's text names its wheel."""
    for name, files in {"alpha": first, "beta": second}.items():
        texts = files if isinstance(files, dict) else dict.fromkeys(files, f"# {name}")
        make_wheel(project.wheels, name, "1.0", {f"{name}/__init__.py": "", f"{name}/core.py": "", **texts})
    project.write({"packages": ["beta", "alpha"], **settings})
    return cli("lock", expect=expect).err


@pytest.mark.parametrize(
    "paths",
    [
        ["build_backend.py"],
        ["LICENSE", "README.md"],
        ["tests/__init__.py", "tests/a.py", "tests/b.py", "tests/c.py"],
        ["utils/__init__.py"],
        ["alpha/README.md"],
    ],
)
def test_a_stray_file_is_a_note_that_names_the_winner(cli, project, paths):
    said = lock_both(cli, project, paths, paths, 0)
    assert re.search(rf"note: alpha-1.0.* and beta-1.0.* both write {paths[0]}.* The image has beta's", said)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (["x/libx.so.2"], ["x/libx.so.2"], "the native library x/libx.so.2"),
        (["_x.abi3.so"], ["_x.abi3.so"], "the native library _x.abi3.so"),
        ([], ["alpha/core.py"], "the module alpha/core.py"),
        ([], ["alpha/__init__.py", "alpha/plugin.py"], "the module alpha/__init__.py"),
        (
            {"util.py": "", "alpha/core.py": "from util import x"},
            ["util.py"],
            "the module util.py, which alpha imports",
        ),
        (["shared"], ["shared/x/y"], "shared, which is a file in one and a folder in the other"),
    ],
)
def test_what_a_wheel_needs_is_refused_before_a_lock_is_written(cli, project, first, second, cause):
    said = lock_both(cli, project, first, second, 2)
    assert cause in said and 'exclude = ["alpha"] or exclude = ["beta"]' in said
    assert not (project.folder / "images").exists()


def test_a_module_that_a_script_runs_is_needed(cli, project):
    make_wheel(project.wheels, "alpha", "1.0", {"alpha/__init__.py": "", "cli.py": "1"}, scripts={"go": "cli:main"})
    make_wheel(project.wheels, "beta", "1.0", {"beta/__init__.py": "", "cli.py": "2"})
    project.write({"packages": ["alpha", "beta"]})
    assert "cli.py, which alpha imports" in cli("lock", expect=2).err


def test_identical_files_and_a_namespaces_marker_are_no_error(cli, project):
    for name in ("tarfile", "zstd"):
        files = {"backports/__init__.py": f"# {name}", f"backports/{name}/__init__.py": "", "backports/same.so": ""}
        make_wheel(project.wheels, f"backports-{name}", "1.0", files)
    project.write({"packages": ["backports-tarfile", "backports-zstd"]})
    assert "both write backports/__init__.py, which" in cli("lock").err


def test_omit_settles_a_conflict_and_lock_notices_when_it_goes(cli, project):
    lock_both(cli, project, ["x/libx.so"], ["x/libx.so"], 0, omit=["x"])
    project.write({"packages": ["alpha", "beta"]})
    assert "the native library x/libx.so" in cli("lock", "--locked", expect=2).err


def test_lock_refuses_an_unsafe_member_too_many_files_and_another_nccl_pin(cli, project, monkeypatch):
    make_wheel(project.wheels, "unsafe", "1.0", {"../x": ""})
    make_wheel(project.wheels, "crowded", "1.0", {f"f{number}": "" for number in range(50)})
    make_wheel(project.wheels, "picky", "1.0", requires=["nvidia-nccl-cu13<2.31"])
    make_nccl(project.wheels, "2.32.3")
    monkeypatch.setattr("builder.wheels.zips.MAX_MEMBERS", 50)
    causes = {"unsafe": "is not a safe path", "crowded": "limit of 50 files", "picky": "this cell sets nccl = 2.32.3"}
    for name, cause in causes.items():
        project.write({"packages": [name]}, [{"torch": "2.14.1", "cuda": "13.0", "nccl": "2.32.3"}])
        assert cause in cli("lock", expect=2).err


def test_a_damaged_copy_in_the_cache_is_not_blamed_on_the_package(cli, project, cache):
    cli("lock")
    shutil.rmtree(cache / "memos")
    copy = next(cache.glob("downloads/*/pip-*.whl"))
    copy.write_bytes(bytes(copy.stat().st_size))
    assert "was damaged and is now dropped" in cli("lock", expect=3).err
    cli("lock")


@pytest.mark.parametrize("key", ["files", "system_files"])
def test_a_missing_source_of_files_is_said_and_the_pins_are_kept(cli, project, key):
    project.write({key: {"/app": "scr"}})
    assert re.search(rf"`build` will refuse {CELL}. {key}: there is no \S*scr to copy", cli("lock").err)
    assert f"{key}: there is no" in cli("build", "--locked", expect=2).err


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_large_wheel_is_read_by_ranges_and_only_once(cli, project, tmp_path, monkeypatch, serves_ranges):
    files = {"big/weights": random.Random(0).randbytes(4 << 20), "stray.py": "big"}
    wheel = make_wheel(tmp_path / "remote", "big", "1.0", files | {f"big/{n:0>99}.py": "" for n in range(3000)})
    make_wheel(project.wheels, "small", "1.0", {"small/__init__.py": "", "stray.py": "small"})
    content, sent = wheel.read_bytes(), []
    entry = {"filename": wheel.name, "url": f"/{wheel.name}", "size": len(content), "core-metadata": True}
    page = {"name": "big", "files": [entry | {"hashes": {"sha256": hashlib.sha256(content).hexdigest()}}]}

    def handle(request):
        if not request.has_login("me", "S3CRET"):
            return request.reply(401, headers={"WWW-Authenticate": 'Basic realm="index"'})
        if request.path == "/big/":
            return request.reply(
                200, json.dumps(page).encode(), {"Content-Type": "application/vnd.pypi.simple.v1+json"}
            )
        if request.path.endswith(".metadata"):
            return request.reply(200, b"Metadata-Version: 2.1\nName: big\nVersion: 1.0\n")
        if not request.path.endswith(".whl"):
            return request.reply(404)
        if not (serves_ranges and (span := re.findall(r"\d+", request.headers.get("Range", "")))):
            sent.append(len(content))
            return request.reply(200, content)
        first, last = map(int, span)
        sent.append(last + 1 - first)
        return request.reply(206, content[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(content)}"})

    # A name such as stray.py would have the whole wheel searched for an import of it.
    project.write({"packages": ["big", "small"], "omit": ["stray.py"]})
    with serving(handle) as address:
        monkeypatch.setenv("UV_INDEX", f"http://me:S3CRET@{address}")
        cli("lock")
        assert (0 < sum(sent) < len(content) / 3) == serves_ranges
        sent.clear()
        cli("lock", "--upgrade")
        assert sent == []
        project.write({"packages": ["big", "small"]})
        assert "both write stray.py" in cli("lock", "--upgrade").err
