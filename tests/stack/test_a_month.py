"""A month in an image's life, with real builds, a real git repository and a real registry.

No GPU takes part. A package stands in for the self-test on the CPU, and the pool's runs are copies of a recorded one.
"""

import pytest

from builder.evidence.folder import evidence_path
from builder.matrix.policy import user_checks_of
from tests.publish.runs import R580, passed
from tests.support.apt import add_deb, base_with_source
from tests.support.projects import CELL
from tests.support.wheels import make_heavy_torch, make_wheel

pytestmark = [pytest.mark.stack, pytest.mark.engine]

POOL = {"gpu": "H100", "driver": R580, "launcher": "kubernetes", "accept_docker": True}
WHY = "the new tokenizer drops every other line"


def test_publish_patch_a_bad_release_withdraw_release_again_and_ask(
    cli, buildable, system, engine, registry, tool, monkeypatch, tmp_path_factory
):
    repository, apt, days = f"{registry}/ml/pytorch", tmp_path_factory.mktemp("apt"), iter(range(31))
    make_heavy_torch(buildable.wheels, system.image)
    make_wheel(buildable.wheels, "tokenizer", "1.0", {"tokenizer.py": ""})
    add_deb(apt, "tls", "1", {"/usr/share/tls": "old"})
    (buildable.folder / ".gitignore").write_text("/*\n!/matrix.toml\n!/images\n")

    def git(*arguments):
        return tool("git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments).strip()

    def commit(*packages, imports=()):
        image = {"base": "oci:base:1", "python": "3.11", "apt": [], "packages": ["stand-in-suite", *packages]}
        buildable.write(image, pools={"p5": POOL}, publish={"repository": repository}, selftest={"imports": imports})
        cli("lock")
        git("add", ".")
        git("commit", "-m", "change")
        return git("rev-parse", "HEAD")

    def release(*options):
        """It gives the digest, and what moving the pool's tag costs a node."""
        digest, matrix = cli("release", "--cpu", "--json", *options).json["images"][0]["digest"], buildable.matrix
        run = passed(next(days) * 1440, digest=digest, user_checks=user_checks_of(matrix.config.selftest))
        run.write(evidence_path(matrix.workspace, run))
        [published] = cli("publish", "--json").json["images"]
        return digest, (published["tags"][-1]["pull_bytes"] or 0) / published["size"]

    def tagged():
        [digest] = {tool("crane", "digest", f"{repository}:{CELL}{end}").strip() for end in ("", "-p5", "-cpu-tested")}
        return digest

    def elsewhere(*arguments, expect=0):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("empty"))
            patch.setenv("BUILD_IMAGES_CACHE", str(tmp_path_factory.mktemp("other-cache")))
            return cli(*arguments, expect=expect)

    git("init")
    git("remote", "add", "origin", "https://git.test/ml/images.git")
    with base_with_source(buildable, system, engine, monkeypatch, apt):
        first_commit = commit()
        first, _ = release()
        assert tagged() == first

        add_deb(apt, "tls", "2", {"/usr/share/tls": "mended"})
        patched, pulled = release("--refresh-system")
        assert tagged() == patched != first and 0 < pulled < 1
        against = "--against", f"{repository}@{first}"
        [patch] = elsewhere("diff", f"{repository}@{patched}", *against, "--json").json["images"]
        assert [(it["name"], it["old"], it["new"]) for it in patch["changes"]] == [("deb/debian/tls", "1", "2")]

        commit("tokenizer==1.0", imports=["tokenizer"])
        bad, _ = release()
        assert tagged() == bad

        said = elsewhere("publish", f"{repository}:{CELL}", "--withdraw", WHY).out
        assert tagged() == patched and "the checks that applied when it was published" in said
        cli("deploy", "kubernetes", f"{repository}:{CELL}-p5", "--pool", "p5", "--", "train.py")
        assert WHY in cli("deploy", "kubernetes", CELL, "--pool", "p5", "--", "train.py", expect=1).err
        assert elsewhere("verify", repository, "--pool", "p5", "--json").json["pick"] == f"{repository}@{patched}"

        [again] = cli("release", "--cpu", "--retest", "--json", expect=1).json["images"]
        assert (again["digest"], again["run"], tagged()) == (bad, None, patched) and WHY in again["refusals"][0]

        make_wheel(buildable.wheels, "tokenizer", "1.1", {"tokenizer.py": "mended = True"})
        last_commit = commit("tokenizer==1.1", imports=["tokenizer"])
        mended, _ = release()
        assert tagged() == mended

    found = elsewhere("verify", repository, "--pool", "p5", "--json").json
    assert found["pull"] == f"docker pull {repository}@{mended}"
    assert [it["digest"] for it in found["images"]] == [mended, patched, first]
    assert [it["digest"] for it in found["passed_over"]] == [bad]
    assert WHY in elsewhere("verify", f"{repository}@{bad}", expect=1).err
    for digest, made_from in ((first, first_commit), (patched, first_commit), (mended, last_commit)):
        origin = elsewhere("verify", f"{repository}@{digest}", "--json").json["provenance"]
        assert (origin["commit"], origin["is_clean"]) == (made_from, True)
        assert origin["repository"] == "https://git.test/ml/images.git"
