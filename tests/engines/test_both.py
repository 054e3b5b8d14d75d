"""What every engine must do. Each test runs under Docker and in the sandbox."""

import os
import socket
import sys

import pytest

from builder.assemble.source_builds import LINKED_FOLDERS
from builder.engine.choice import open_engine
from builder.engine.protocol import Invocation, StartRefused
from builder.errors import EnvironmentFault
from builder.resources import script_commands
from builder.runners import local
from tests.support.layers import Folder, Hardlink, Symlink, whiteout
from tests.support.shell_images import name_of, shell_image


@pytest.fixture(params=[pytest.param("docker", marks=pytest.mark.engine), "sandbox"])
def either(request, monkeypatch):
    if request.param == "docker":
        request.getfixturevalue("engine")
    monkeypatch.setenv("BUILD_IMAGES_ENGINE", request.param)
    with open_engine() as opened:
        assert opened.launcher == request.param
        yield opened


def printed(engine, image, script, **settings):
    ending = engine.run(image, Invocation(["sh", "-ec", script], **settings))
    assert ending.exit_code == 0, ending.stderr
    return ending.stdout.splitlines()


def test_the_images_variables_user_and_folder_hold_and_the_hosts_do_not(either, monkeypatch):
    monkeypatch.setenv("OF_THE_HOST", "1")
    env = {"TEXT": "--bind / / $HOME 'é'", "REPLACED": "old"}
    image = shell_image(env=env, User="ann", WorkingDir="/new/work", Entrypoint=["/missing"])
    script = 'id -u; id -g; pwd; echo "$HOME $TEXT $REPLACED [$OF_THE_HOST]"; echo > ~/note; cat /proc/sys/*/hostname'
    expected = ["1234", "77", "/new/work", "/home/ann --bind / / $HOME 'é' new []", "localhost"]
    assert printed(either, image, script, env={"REPLACED": "new"}) == expected
    assert printed(either, image, "id -u; id -g; echo $HOME", user="4242:staff") == ["4242", "50", "/"]


def test_layers_add_up_with_whiteouts_and_links(either):
    lower = {"/a/gone": "", "/a/kept": "1\n", "/b/hidden": "", "/c/was/folder": "", "/d": "file", "/e": Symlink("/a")}
    upper = whiteout("/a/gone") | {"/b/.wh..wh..opq": "", "/b/new": "2\n", "/b/same": Hardlink("/b/new")}
    upper |= {"/c/was": "3\n", "/d": Folder(), "/d/inner": "4\n"}
    script = "ls -A /a; ls -A /b; cat /e/kept /b/same /c/was /d/inner"
    assert printed(either, shell_image(lower, upper), script) == ["kept", "new", "same", "1", "2", "3", "4"]


def test_files_go_in_and_come_out_and_nothing_else_lasts(either, tmp_path):
    image = shell_image({"/opt/kit-1/lib/large": bytes(100_000), "/tmp/seed": "0\n"})
    (tmp_path / "archive").write_text("2\n")
    (output := tmp_path / "output").mkdir()
    script = """
        ls /tmp; mkdir /out; cat /tmp/seed /given /in/archive > /out/all; rm /given
        echo > /tmp/left; echo > /dev/shm/left; echo > /opt/kit-1/lib/added; ls /opt/kit-1/lib
    """
    files = {"/given": b"1\n", "/in/archive": tmp_path / "archive"}
    for _ in range(2):
        lines = printed(either, image, script, files=files, outputs={"/out": output}, writable=["/opt/kit-*/lib"])
        assert (lines, (output / "all").read_text()) == (["seed", "added", "large"], "0\n1\n2\n")


def test_a_source_build_can_add_links_to_the_toolkit_from_wheels(either):
    toolkit = "/opt/venv/lib/python3.11/site-packages/nvidia/cu13"
    image = shell_image({f"{toolkit}/bin/nvcc": "", f"{toolkit}/lib/libcudart.so.13": "x" * 100_000})
    script = "\n".join([*script_commands("source.sh"), "cat $CUDA_HOME/lib64/libcudart.so"])
    assert printed(either, image, script, user="0", writable=LINKED_FOLDERS) == ["x" * 100_000]


def test_mounts_lie_anywhere_and_only_a_run_that_is_online_has_a_network(either, tmp_path):
    (data := tmp_path / "my data").mkdir()
    image = shell_image({"/srv/own": "", "/link": Symlink("/srv")})
    mounts = [f"{data}:/link/new/rw", f"{data}:/usr/ro:ro"]
    script = "echo 1 > /srv/new/rw/file; cat /usr/ro/file; ls /srv; rm /usr/ro/file || echo refused"
    assert printed(either, image, script, mounts=mounts) == ["1", "new", "own", "refused"]

    def interfaces(online):
        return {line.split(":")[0].strip() for line in printed(either, image, "cat /proc/net/dev", online=online)[2:]}

    outward = {name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))}
    assert "lo" in interfaces(False) and not interfaces(False) & outward
    assert not outward or interfaces(True) > interfaces(False)


def test_a_session_runs_commands_and_reports_a_failure(either):
    with either.session(shell_image(), Invocation(env={"WORD": "w"})) as session:
        assert b"".join(session.output_of(["sh", "-c", "cat /in; rm /in; echo $WORD"], {"/in": b"\xff"})) == b"\xffw\n"
        with pytest.raises(EnvironmentFault, match="exit code 3:\nwhy"):
            list(session.output_of(["sh", "-c", "echo why >&2; exit 3"], {}))


def test_a_start_that_fails_is_told_from_a_command_that_does(either):
    ending = either.run(shell_image(), Invocation(["sh", "-c", "echo out; echo 'bwrap: no' >&2; exit 1"]))
    assert (ending.exit_code, ending.stdout, ending.stderr, ending.timed_out) == (1, "out\n", "bwrap: no\n", False)
    with pytest.raises(StartRefused, match="executable file not found"):
        either.run(shell_image(), Invocation(["missing"]))


def test_a_pass_is_evidence_of_that_engine_and_earns_tags(either, cli):
    image = shell_image()
    [run] = cli("test", name_of(image), "--cpu", "--json").json["runs"]
    assert (run["evidence"]["digest"], run["evidence"]["launcher"]) == (image.digest, either.launcher)
    cli("publish", name_of(image), "--cpu", "--name", "mine")
    assert f"under {either.launcher}" in cli("verify", "oci:dist:mine-cpu-tested").out


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"env": {"STAND_IN": "fail"}}, "fsdp-mismatch"),
        ({"env": {"STAND_IN": "crash"}}, "exit code 7 and no result: no luck"),
        ({"env": {"STAND_IN": "hang"}}, "stopped at the deadline"),
        ({"User": "stranger"}, "unable to find user stranger"),
    ],
)
def test_the_images_failure_is_evidence(either, cli, tmp_path, monkeypatch, settings, complaint):
    if "deadline" in complaint:
        monkeypatch.setattr(local, "GRACE_SECONDS", -0.5)
        (tmp_path / "matrix.toml").write_text("selftest.deadline = 1")
    assert complaint in " ".join(cli("test", name_of(shell_image(**settings)), "--cpu", expect=1).out.split())
    assert len(list(tmp_path.glob(".build-images/evidence/*.json"))) == 1


def test_run_uses_the_entrypoint_and_leaves_files_that_are_the_persons(either, tool, tmp_path):
    script = 'read line; echo "$line $0 $TEXT" > /work/out; exit 0'
    image = shell_image(Entrypoint=["sh", "-c", script], Cmd=["usual"], WorkingDir="/work")
    run = [sys.executable, "-m", "builder", "run", name_of(image), "-v", f"{tmp_path}:/work", "--env", "TEXT=a b"]
    tool(*run, input="typed\n", cwd=tmp_path, env={"SUDO_UID": ""})
    assert ((tmp_path / "out").read_text(), (tmp_path / "out").stat().st_uid) == ("typed usual a b\n", os.geteuid())


def test_run_passes_on_the_exit_code(either, cli):
    cli("run", name_of(shell_image()), "--", "sh", "-c", "exit $#", "-", "a b", ";", expect=2)
    cli("run", name_of(shell_image()), "--", "missing", expect=127)
