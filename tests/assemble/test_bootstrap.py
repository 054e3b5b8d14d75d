import pytest

from builder.assemble import base
from builder.matrix.recipe import recipe_of
from builder.wheels.lockfile import LockedBase
from tests.support.small_images import small_image


@pytest.mark.parametrize(
    ("program", "cause"),
    [(None, "mmdebstrap is not installed"), ("#!/bin/sh\necho 'E: no subuid' >&2; exit 1", "says: no subuid")],
)
def test_where_the_bootstrap_cannot_run_it_says_so_and_takes_debians_image(
    project, tmp_path, monkeypatch, capsys, program, cause
):
    if program:
        (tmp_path / "mmdebstrap").write_text(program)
        (tmp_path / "mmdebstrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    images = {"docker.io/library/debian:bookworm-slim": small_image({"/etc/debian_version": "12"})}
    monkeypatch.setattr(base, "open_image", lambda reference, arch: images[str(reference)])
    image = base.base_image(recipe_of(project.matrix.cells[0]), LockedBase(glibc="2.36"))
    assert [image.digest] == [expected.digest for expected in images.values()]
    assert "using debian:bookworm-slim" in (warning := capsys.readouterr().err) and cause in warning
