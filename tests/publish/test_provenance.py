"""What a build notes about its origin, from real git repositories, and which origin a digest keeps."""

import os

import pytest

from builder.evidence.provenance import Provenance, provenance_now, public_address, warn_of_unexpanded_labels
from builder.oci.layout import Layout
from builder.publish.attestation import attached
from builder.publish.ledger import Ledger
from tests.publish.runs import START
from tests.support.projects import CELL, Project


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch):
    for name in list(os.environ):
        if name.startswith("GITHUB_") or name.endswith(("BUILD_URL", "JOB_URL")):
            monkeypatch.delenv(name)


@pytest.fixture
def checkout(tmp_path):
    """matrix.toml lies in a folder of the repository."""
    (folder := tmp_path / "repo" / "images here").mkdir(parents=True)
    (project := Project(folder, folder, "https://index.test")).write()
    return project


@pytest.fixture
def git(checkout, tool):
    identity = ("-c", "user.name=a", "-c", "user.email=a@example.com")
    return lambda *arguments: tool("git", "-C", checkout.folder.parent, *identity, *arguments).strip()


def test_a_build_knows_its_commit_and_whether_anything_differs_from_it(checkout, git):
    assert provenance_now(checkout.matrix).commit is None
    git("init")
    assert provenance_now(checkout.matrix).is_clean is None
    git("add", ".")
    git("commit", "-m", "first")
    git("remote", "add", "fork", "git@git.test:me/fork.git")
    git("remote", "add", "origin", "https://me:S3CRET@git.test/team/repo.git")
    for own in (".build-images", "dist"):
        (checkout.folder / own).mkdir()
        (checkout.folder / own / "file").touch()
    found = provenance_now(checkout.matrix)
    assert (found.commit, found.is_clean) == (git("rev-parse", "HEAD"), True)
    assert (found.repository, found.matrix) == ("https://git.test/team/repo.git", "images here/matrix.toml")
    (untracked := checkout.folder.parent / "train.py").touch()
    assert "with uncommitted changes" in provenance_now(checkout.matrix).describe()
    untracked.unlink()
    checkout.write({"packages": ["tqdm"]})
    assert provenance_now(checkout.matrix).is_clean is False


def test_the_ci_run_is_named(checkout, monkeypatch):
    assert provenance_now(checkout.matrix).run is None
    monkeypatch.setenv("CI_JOB_URL", "https://ci.test/jobs/4?token=S3CRET")
    assert provenance_now(checkout.matrix).run == "https://ci.test/jobs/4"
    for name, value in {
        "SERVER_URL": "https://hub.test",
        "REPOSITORY": "a/b",
        "RUN_ID": "7",
        "RUN_ATTEMPT": "2",
    }.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    assert provenance_now(checkout.matrix).run == "https://hub.test/a/b/actions/runs/7/attempts/2"


@pytest.mark.parametrize(
    ("address", "public"),
    [
        ("git@git.test:team/repo.git", "ssh://git.test/team/repo.git"),
        ("ssh://git@git.test:2222/repo", "ssh://git.test:2222/repo"),
        ("https://S3CRET@git.test/repo", "https://git.test/repo"),
        ("https://me:S3/C@R#ET@git.test/repo", "https://git.test/repo"),
        ("https://git.test/repo?token=a@S3CRET", None),
        ("/home/me/repo", None),
        ("file:///home/me/repo", None),
        ("ext::ssh -i S3CRET host", None),
    ],
)
def test_an_address_loses_its_login(address, public):
    assert public_address(address) == public


def test_a_label_that_expects_a_variable_gets_a_warning(capsys):
    warn_of_unexpanded_labels({"a": "${GITHUB_SHA}", "b": "v$CI_COMMIT_SHA", "c": "${{ github.sha }}", "d": "costs $5"})
    said = capsys.readouterr().err
    assert [f"label {name} " in said for name in "abcd"] == [True, True, True, False]


def test_a_digest_keeps_its_first_origin_unless_a_later_one_tells_more(cli, shop):
    dist = Layout(shop.project.folder / "dist")

    def published_from(commit, is_clean):
        image = shop.build(provenance=Provenance(built=START, builder="1", commit=commit, is_clean=is_clean))
        cli("publish", CELL)
        ledger = Ledger(attached(dist, image.digest))
        return ledger.provenance.commit, len(ledger.attestations)

    shop.test(shop.build())
    assert published_from(None, None) == (None, 1)
    assert published_from("a", False) == published_from("b", False) == ("a", 2)
    assert published_from("c", True) == published_from("d", True) == published_from("e", False) == ("c", 3)
