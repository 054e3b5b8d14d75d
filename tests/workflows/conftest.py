import os

import pytest

from tests.support.github_runner import GitHub


@pytest.fixture
def git(tool, tmp_path):
    settings = ["user.name=A", "user.email=a@example.com", "protocol.file.allow=always", "init.defaultBranch=main"]
    options = [word for setting in settings for word in ("-c", setting)]
    return lambda *arguments, cwd=tmp_path: tool("git", *options, *arguments, cwd=cwd)


@pytest.fixture
def commit(git, tmp_path):
    """Commits these files of the test's folder."""

    def run(*paths):
        git("init")
        git("add", "--", *paths)
        git("commit", "--allow-empty", "--message", "Change")

    return run


@pytest.fixture
def github(tmp_path, tmp_path_factory, commit):
    """Its runners have no Docker client that works, and no logins."""
    commit()
    folder = tmp_path_factory.mktemp("github")
    (folder / "bin").mkdir()
    (folder / "bin/docker").write_text("#!/bin/sh\nexit 127\n")
    (folder / "bin/docker").chmod(0o755)
    path = f"{folder}/bin:{os.environ['PATH']}"
    return GitHub(tmp_path, folder / "jobs", env={"PATH": path, "DOCKER_CONFIG": str(folder / "docker")})
