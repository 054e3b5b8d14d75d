"""Working in an image with `run`."""

import os

import pytest

from builder.interactive import interactive_invocation
from tests.support.projects import CELL


@pytest.mark.engine
def test_a_variable_arrives_as_text_and_written_files_belong_to_the_person(cli, buildable, monkeypatch, tmp_path):
    buildable.write({"env": {"TEXT": "the image's"}})
    cli("build")
    monkeypatch.setenv("SUDO_UID", "4242")
    monkeypatch.setenv("SUDO_GID", "4343")
    person = (4242, 4343) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    text = "a=b $HOME 'é'\n`id`"
    script = 'printf %s "$TEXT" > /out/text && touch ~/cache'
    cli("run", CELL, "-v", "./new/out:/out", "--env", f"TEXT={text}", "--", "sh", "-c", script)
    cli("run", CELL, "-v", "./cache:/root/.cache", "--", "sh", "-c", "touch ~/.cache/model")
    assert (tmp_path / "new/out/text").read_text() == text
    for path in ("new", "new/out/text", "cache/model"):
        assert ((tmp_path / path).stat().st_uid, (tmp_path / path).stat().st_gid) == person
    cli("run", CELL, "-v", "./cache:/out", "--user", "root", "--", "touch", "/opt/venv/installed")


@pytest.mark.parametrize("volumes", [[], ["/tmp:/data:ro"], ["/tmp:/data:z,ro"], ["named:/data"], ["/anonymous"]])
def test_the_image_keeps_its_user_where_no_folder_can_be_written_to(volumes):
    invocation = interactive_invocation([], {}, volumes, None, None)
    assert (invocation.owner, invocation.mounts) == (None, volumes)


@pytest.mark.parametrize("text", ["TOKEN", "=secret", "A B=secret"])
def test_a_malformed_variable_is_refused_without_its_value(cli, text):
    error = cli("run", "oci:image", "--env", text, expect=2).err
    assert "NAME=VALUE" in error and "secret" not in error
