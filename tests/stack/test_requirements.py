import pytest

from builder.files import file_sha256
from tests.stack.helpers import file_server, text_under, without_index_settings, write_files
from tests.support.projects import CELL
from tests.support.registry import free_port
from tests.support.servers import package_index
from tests.support.wheels import make_torch, make_wheel

WRONG = "0" * 64


def require(project, text, **others):
    write_files(project.folder, {"requirements.txt": text, **others})
    project.write({"requirements": "requirements.txt"})


def test_an_ordinary_requirements_file_works(cli, project):
    for name in ("plain", "helper", "included", "capped", "unasked"):
        make_wheel(project.wheels, name, "1.0")
    make_wheel(project.wheels, "capped", "2.0")
    metadata = ['helper; extra == "fast"\nProvides-Extra: fast']
    hashed = file_sha256(make_wheel(project.wheels, "hashed", "1.0", requires=metadata))
    lines = [
        "\ufeff# Training",
        "",
        "-r deps/base.txt  # shared",
        "--constraint=deps/limits.txt",
        "Plain >= 1.0, < 2 ; python_version >= '3.11'",
        'pywin32; sys_platform == "win32"',
        "hashed[fast]==1.0 \\",
        f"    --hash=sha256:{WRONG} \\",
        f"    --hash=sha256:{hashed}",
        "    # via -r requirements.in",
        "torch==2.14.1",
    ]
    others = {
        "deps/base.txt": "-r more.txt\ncapped",
        "deps/more.txt": "included",
        "deps/limits.txt": "capped<2\nunasked",
    }
    require(project, "\r\n".join(lines), **others)
    cli("lock")
    versions = project.lock().versions
    assert [versions.get(name) for name in ("plain", "hashed", "helper", "included", "capped")] == ["1.0"] * 5
    assert not versions.keys() & {"pywin32", "unasked"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("numpy=1.26", "'numpy=1.26' is not a requirement"),
        ("-r absent.txt", "Cannot read absent.txt"),
        ("-r requirements.txt", "requirements.txt includes itself"),
        ("-e .", "is not a wheel or a source archive"),
        ("./absent-1.0-py3-none-any.whl", "there is no file"),
        ("--no-binary :all:", "the option --no-binary is not supported. List the package under `source`"),
        ("numpy --hash=md5:00", "only --hash=sha256:HEX"),
        ("hg+https://me:s3cret@127.0.0.1/x", "hg+https: addresses are not supported"),
        ("x @ https://${NOT_SET_HERE}@127.0.0.1/x-1-py3-none-any.whl", "the variable NOT_SET_HERE is not set"),
        (f"git+https://127.0.0.1/x --hash=sha256:{WRONG}", "a git revision has no hash"),
        (f"pip==1.0 --hash=sha256:{WRONG}", "which is not among the hashes given"),
        ("absent", "asks for absent"),
        ("b @ git+https:[example.com/b.git", "an address is malformed"),
    ],
)
def test_a_mistake_names_its_line(cli, project, line, message):
    require(project, f"# first\nsetuptools \\\n  >=1\n{line}\n")
    error = cli("lock", expect=2).err
    assert "requirements.txt:4" in error and message in error and "s3cret" not in error


def test_hashes_choose_among_the_files_of_a_release(cli, project):
    plain = make_wheel(project.wheels, "fast", "1.0")
    make_wheel(project.wheels, "fast", "1.0", tag="cp311-none-any")
    require(project, f"fast --hash sha256:{file_sha256(plain)}")
    cli("lock")
    assert plain.name in [wheel.file for wheel in project.lock().wheels]


def test_a_changed_file_makes_the_lock_stale_and_a_comment_does_not(cli, project):
    require(project, "-r base.txt", **{"base.txt": "pip"})
    cli("lock")
    write_files(project.folder, {"base.txt": "# why\r\npip\r\n"})
    cli("lock", "--locked")
    for text in ("pip==1.0", f"pip --hash=sha256:{WRONG}"):
        write_files(project.folder, {"base.txt": text})
        assert "changed requirements" in cli("lock", "--locked", expect=2).err


def test_a_blocks_files_add_to_the_images(cli, project):
    for name in ("shared", "own"):
        make_wheel(project.wheels, name, "1.0")
        write_files(project.folder, {f"{name}.txt": name})
    block = {"torch": "2.14.1", "cuda": "13.0"}
    project.write({"requirements": "shared.txt"}, [block, block | {"requirements": "own.txt", "suffix": "more"}])
    cli("lock")
    assert project.lock(f"{CELL}-more").versions.keys() - project.lock().versions.keys() == {"own"}
    assert project.lock().version_of("shared")


def test_a_line_cannot_replace_torch_and_the_conflict_names_both_sides(cli, project):
    make_torch(project.wheels, "2.13.0")
    require(project, "torch==2.13.0")
    error = cli("lock", expect=2).err
    assert "requirements.txt:1 asks for torch==2.13.0" in error and "The matrix sets torch = 2.14.1" in error
    require(project, str(make_torch(project.folder / "own", "2.13.0")))
    assert "requirements.txt:1 asks for another torch, but that is part of torch 2.14.1" in cli("lock", expect=2).err


def test_a_file_can_name_indexes_and_folders(cli, project, monkeypatch):
    without_index_settings(monkeypatch)
    monkeypatch.setenv("TOKEN", "s3cret")
    make_wheel(project.folder / "private", "ours", "1.0")
    make_wheel(project.folder / "vendor", "vendored", "1.0")
    with package_index(project.folder / "private", ("me", "s3cret")) as url:
        options = f"-i {project.index_url}\n--extra-index-url {url.replace('//', '//me:${TOKEN}@')}\n-f vendor"
        require(project, f"{options}\nours\nvendored")
        cli("lock")
    assert project.lock().version_of("ours") == project.lock().version_of("vendored") == "1.0"
    assert "s3cret" not in text_under(project.folder / "images") and "127.0" not in str(project.lock().to_json())


def test_a_wheel_at_an_address_is_locked_without_its_host_or_login(cli, project):
    make_wheel(project.wheels, "needed", "1.0")
    make_wheel(project.wheels, "direct", "9.0")
    wheel = make_wheel(project.folder / "served", "direct", "1.0", requires=["needed"])
    first = file_sha256(wheel)

    def pinned():
        return next(locked.sha256 for locked in project.lock().wheels if locked.name == "direct")

    with file_server(wheel.parent, ("me", "s3cret")) as url:
        address = f"{url.replace('//', '//me:s3cret@')}/{wheel.name}"
        project.write({"packages": [f"direct @ {address}"]})
        cli("lock")
        assert (pinned(), project.lock().version_of("needed")) == (first, "1.0")
        assert "s3cret" not in text_under(project.folder / "images") and "127.0" not in str(project.lock().to_json())

        make_wheel(wheel.parent, "direct", "1.0", {"new.py": ""})
        project.write({"packages": [address, "stand-in-suite"]})
        cli("lock")
        assert pinned() == first
        cli("lock", "--upgrade", "direct")
        assert pinned() == file_sha256(wheel) != first

        project.write({"packages": [f"{address}#sha256={WRONG}"]})
        assert "not among the hashes given" in cli("lock", expect=2).err


def test_a_wheel_at_a_path_makes_the_lock_stale_when_it_changes(cli, project, monkeypatch):
    wheel = make_wheel(project.folder / "vendor", "local", "1.0")
    project.write({"packages": [f"vendor/{wheel.name}"]})
    cli("lock")
    monkeypatch.chdir(wheel.parent)
    cli("lock", "--locked", "-f", "../matrix.toml")
    assert str(project.folder) not in text_under(project.folder / "images")
    make_wheel(wheel.parent, "local", "1.0", {"new.py": ""})
    assert "changed packages" in cli("lock", "--locked", "-f", "../matrix.toml", expect=2).err


@pytest.mark.parametrize(
    ("line", "token"),
    [
        ("--index-url {index}/${{TOKEN}}", "SECRET"),
        ("--index-url http://me:${{TOKEN}}@127.0.0.1/simple", "SECRET/x"),
        ("--index-url http://me:${{TOKEN}}@127.0.0.1/simple", "x[SECRET]x"),
        ("--index-url http://me:SECRET/x@127.0.0.1/simple", ""),
        ("a @ http://me:SECRET#1@127.0.0.1/a-1-py3-none-any.whl", ""),
    ],
)
def test_a_secret_in_an_address_that_fails_is_not_shown(cli, project, monkeypatch, line, token):
    monkeypatch.setenv("TOKEN", token)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    require(project, line.format(index=f"http://127.0.0.1:{free_port()}"))
    failed = cli("lock", expect=None)
    assert failed.code in (2, 3) and "SECRET" not in failed.out + failed.err
