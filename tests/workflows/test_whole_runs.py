"""The workflows from end to end, for a private repository: its index and its registry both need a password."""

import json

import pytest

from builder.oci.registry.repository import Repository
from tests.support.projects import CELL
from tests.support.registry import running_registry
from tests.support.servers import package_index

pytestmark = pytest.mark.engine
BLOCK = {"torch": "2.14.1", "cuda": "13.0"}
SECRETS = {"secret-env": "UV_INDEX_OURS_PASSWORD=index-s3cret"}
REGISTRY_SECRETS = {"registry-username": "robot", "registry-password": "registry-s3cret"}


@pytest.fixture
def private_registry(tmp_path, tool, monkeypatch):
    """The test's own process is logged in, and the runners are not."""
    (tmp_path / "htpasswd").write_text(tool("htpasswd", "-Bbn", *REGISTRY_SECRETS.values()))
    auth = {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}}
    with running_registry(tmp_path / "registry", auth=auth) as address:
        login = {"username": "robot", "password": "registry-s3cret"}
        (tmp_path / "config.json").write_text(json.dumps({"auths": {address: login}}))
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        yield address


@pytest.fixture
def team(cli, project, system, github, git, commit, private_registry, tmp_path):
    """Commits a matrix that copies a submodule's file, and returns the inputs that reach its index."""

    def prepare(*blocks):
        (library := tmp_path / "library").mkdir()
        (library / "train.py").write_text("print('training')\n")
        for arguments in (["init"], ["add", "."], ["commit", "--message", "Start"]):
            git(*arguments, cwd=library)
        git("submodule", "add", library, "vendored")
        image = {"packages": ["stand-in-suite"], "files": {"/app/train.py": "vendored/train.py"}, "torch_index": url}
        publish = {"repository": f"{private_registry}/final", "staging": f"{private_registry}/staging"}
        project.write(image, list(blocks), publish=publish)
        cli("lock")
        commit("matrix.toml", "images")
        setup = 'echo UV_INDEX_OURS_USERNAME=me >>"$GITHUB_ENV"'
        return {"submodules": True, "env": f"UV_DEFAULT_INDEX=ours={url}", "setup": setup}

    github.seed_cache = system.cache
    with package_index(project.wheels, ("me", "index-s3cret")) as url:
        yield prepare


def logs_of(github):
    return "".join(job.log for job in github.jobs.values())


def releasing(registry):
    return {"cpu": True, "registry": registry, "refresh-system": False}


def test_a_release_publishes_what_passed_though_another_cell_failed(cli, team, github, git, private_registry):
    inputs = team(BLOCK, BLOCK | {"suffix": "broken", "env": {"STAND_IN": "fail"}}, BLOCK | {"suffix": "left-out"})
    inputs |= releasing(private_registry) | {"only": "*py311 *-broken"}
    outputs = github.call("release.yml", inputs, SECRETS | REGISTRY_SECRETS)
    assert github.failed == [f"test-{CELL}-broken", "publish"], logs_of(github)
    assert "left-out" not in "".join(github.jobs) + logs_of(github) and "s3cret" not in logs_of(github)
    assert "fsdp failed" in (github.jobs["publish"].home / "summary").read_text()
    tags = Repository(f"{private_registry}/final").tags()
    assert f"{CELL}-cpu-tested" in tags and not any("broken" in tag for tag in tags)
    digests, image = json.loads(outputs["digests"]), json.loads(outputs["images"])[f"{CELL}-cpu-tested"]
    assert list(digests) == [CELL] and image == f"{private_registry}/final@{digests[CELL]}"
    said = " ".join(cli("verify", image).out.split())
    assert git("rev-parse", "HEAD")[:12] in said and "actions/runs/7" in said and "uncommitted" not in said


@pytest.mark.stack
def test_a_release_in_the_sandbox_is_not_tested_twice_and_can_be_withdrawn(cli, team, github, private_registry):
    inputs, secrets = team(BLOCK) | releasing(private_registry) | {"engine": "sandbox"}, SECRETS | REGISTRY_SECRETS
    outputs = github.call("release.yml", inputs, secrets)
    assert github.failed == [] and "sandbox" in github.jobs.pop(f"test-{CELL}").log, logs_of(github)
    github.artifacts.clear()
    assert github.call("release.yml", inputs, secrets) == outputs
    assert github.failed == [] and f"test-{CELL}" not in github.jobs, logs_of(github)
    image = json.loads(outputs["images"])[f"{CELL}-cpu-tested"]
    github.event, github.jobs = "workflow_dispatch", {}
    github.call("release.yml", inputs | {"withdraw": image, "withdraw-reason": "it's $(leaky)"}, secrets)
    assert list(github.jobs) == ["withdraw"]
    assert "it's $(leaky)" in cli("verify", image, expect=1).out, logs_of(github)


@pytest.mark.stack
def test_the_check_builds_and_tests_without_a_registry_but_not_without_the_indexs_password(team, github):
    inputs = team(BLOCK) | {"build": True}
    github.event, github.pull_request = "pull_request", {"head": {"repo": {"full_name": "team/images"}}}
    github.call("check.yml", inputs)
    assert github.failed == [f"build-{CELL}"], logs_of(github)
    github.call("check.yml", inputs, SECRETS)
    assert github.failed == [] and f"{CELL} passed" in logs_of(github), logs_of(github)
