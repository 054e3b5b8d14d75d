"""Inheriting and `diff` through the commands, on real layers."""

import gzip
import shutil
import tarfile

import pytest

from builder.oci.image import Layer, copy_image, make_image
from builder.oci.layer import END_OF_ARCHIVE
from builder.oci.layout import Layout, LocalStore
from builder.oci.manifest import GZIP_LAYER
from builder.oci.reference import parse_reference
from builder.oci.registry.repository import Repository
from builder.publish import relatives
from builder.transports import open_store
from tests.publish.conftest import Shop
from tests.support.layers import Folder, Hardlink, Symlink, image_of, store_layer, tar_bytes, whiteout
from tests.support.libraries import library
from tests.support.projects import CELL
from tests.support.training_images import SITE, dpkg_status, wheel

POOL = {"gpu": "A10G", "driver": "580.95.05", "launcher": "kubernetes", "kubernetes": {"repository": "r.example/a"}}
CODE = {"/app/train.py": "print(1)", "/app/logo.png": b"\0png", **wheel("tqdm", "4.0", {"tqdm.py": ""})}


@pytest.fixture
def parent(cli, shop):
    shop.project.write(pools={"p": POOL | {"accept_inherited": True}, "strict": POOL})
    image = shop.build(files=CODE)
    shop.test(image, "kubernetes")
    cli("publish")
    return image


@pytest.fixture
def made_from(parent):
    def make(files, config=None, below=parent.layers):
        image = make_image(LocalStore(), config or parent.config, [*below, store_layer(LocalStore(), files)])
        return copy_image(image, Layout(LocalStore().root.with_name("heir")), "latest")

    return make


def deploy(cli, image, *options, pool="p", expect=0):
    name = getattr(image, "source", image)
    return cli("deploy", "kubernetes", name, "--pool", pool, "--json", *options, "--", "a.py", expect=expect)


def test_a_changed_line_is_deployed_as_inherited_and_earns_no_tag(cli, shop, parent):
    tags, heir = shop.tags(), shop.build(files=CODE | {"/app/train.py": "print(2)"})
    job = deploy(cli, CELL).json
    assert (job["digest"], job["validated"]) == (heir.digest, False)
    assert [name.rpartition("@")[2] for name in job["inherited_from"]] == [parent.digest]
    assert "accept_inherited = true under [pools.strict]" in deploy(cli, CELL, pool="strict", expect=1).err
    cli("publish", expect=1)
    assert shop.tags() == tags
    name = f"{heir.source}@{heir.digest}"
    said = cli("verify", name, "--pool", "p").out
    assert "inherited from" in said and "tested" not in said
    assert cli("verify", name, "--pool", "p", "--json").json["validated"] is False
    assert cli("verify", name, "--driver", "580.95.05", "--gpu", "A10G", "--json").json["outlook"]["state"] != "tested"
    for options in ((), ("--pool", "strict"), ("--pool", "unknown")):
        cli("verify", name, *options, expect=1)


def test_from_may_copy_the_same_folder_again(cli, made_from):
    heir = made_from({"/app/train.py": "print(2)", "/app/logo.png": b"\0png", "/app/new.py": ""})
    assert deploy(cli, heir).json["inherited_from"]
    assert deploy(cli, made_from(whiteout("/app/train.py"))).json["inherited_from"]


def _with_attribute():
    member = tarfile.TarInfo("app")
    member.type, member.mode, member.pax_headers = tarfile.DIRTYPE, 0o755, {"SCHILY.xattr.trusted.overlay.opaque": "y"}
    return member.tobuf(tarfile.PAX_FORMAT) + END_OF_ARCHIVE


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"/app/libfast.so": library("libfast.so")}, "/app/libfast.so is native code"),
        ({"/app/fast.py": library("libfast.so")}, "/app/fast.py is native code"),
        ({"/app/logo.png": b"\0new"}, "is not known to be Python or text"),
        (whiteout(f"{SITE}/tqdm-4.0.dist-info") | wheel("tqdm", "5.0", {"tqdm.py": "new"}), "the installed tqdm"),
        (whiteout(f"{SITE}/triton"), "the installed triton"),
        ({f"{SITE}/triton/.wh..wh..opq": b""}, "the installed triton"),
        ({f"{SITE}/hook.pth": "import hook"}, "is read when a program starts"),
        ({"/app/torch.py": ""}, "shadows the installed torch"),
        ({"/bin": Folder(), "/bin/a.py": ""}, "/bin is a link"),
        ({"/app/a.py": Symlink("/etc/passwd")}, "/app/a.py is a link"),
        ({"/app/a.py": Hardlink("/etc/passwd")}, "/app/a.py is a link"),
        ({"/app": Folder(0o700)}, "/app is a folder whose"),
        (_with_attribute(), "/app has extended attributes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_near_miss_in_the_files_does_not_inherit(cli, made_from, files, reason):
    assert reason in deploy(cli, made_from(files), expect=1).err


def test_a_changed_variable_does_not_inherit(cli, parent, made_from):
    heir = made_from({"/app/a.py": ""}, parent.config.with_env(parent.config.env | {"NCCL_P2P_DISABLE": "1"}))
    assert "env NCCL_P2P_DISABLE differs" in deploy(cli, heir, expect=1).err
    assert "env NCCL_P2P_DISABLE differs" in cli("verify", heir.source, "--pool", "p", expect=1).err


def test_nothing_inherits_from_a_parent_that_has_since_failed(cli, shop, parent, made_from, tmp_path):
    heir = made_from({"/app/a.py": ""})
    shop.test(parent, "kubernetes", statuses={"fsdp": "failed"})
    assert "is failed there" in deploy(cli, heir, expect=1).err
    cli("publish", expect=1)
    shutil.rmtree(tmp_path / ".build-images/evidence")
    assert "is failed there" in deploy(cli, heir, expect=1).err


def test_the_veto_is_asked_about_an_heir(cli, shop, made_from):
    shop.project.write(pools={"p": POOL | {"accept_inherited": True}}, publish={"veto": ["false"]})
    assert "false vetoed it" in deploy(cli, made_from({"/app/a.py": ""}), expect=1).err


def test_unsigned_code_does_not_inherit_a_signature(cli, made_from, monkeypatch):
    monkeypatch.setattr("builder.publish.cosign.signed_attestations", lambda *_: [])
    assert "inherited" not in cli("verify", made_from({"/a.py": ""}).source, "--pool", "p", "--key", "k", expect=1).out


def test_labels_alone_make_no_parent(cli, parent, tmp_path):
    stranger = image_of(tmp_path / "stranger", {"/app/a.py": ""}, env=parent.config.env, Labels=parent.config.labels)
    assert "It has no evidence" in deploy(cli, stranger, expect=1).err


def test_a_layer_that_was_compressed_again_counts_only_if_its_content_is_the_same(cli, parent, made_from):
    def with_torch_as(tar):
        layer = Layer(LocalStore().add_blob([gzip.compress(tar, 9, mtime=0)], GZIP_LAYER), parent.layers[1].diff_id)
        return made_from({"/app/a.py": ""}, below=[parent.layers[0], layer, parent.layers[2]])

    tar = tar_bytes(parent, parent.layers[1])
    assert deploy(cli, with_torch_as(tar)).json["inherited_from"]
    deploy(cli, with_torch_as(tar.replace(b"debug = False", b"debug = True ")), expect=1)


@pytest.fixture
def pulled(monkeypatch):
    digests, read = [], Repository.read_unverified
    monkeypatch.setattr(Repository, "read_unverified", lambda self, it: digests.append(it.digest) or read(self, it))
    return digests


def push(image, name):
    reference = parse_reference(name)
    copy_image(image, open_store(reference), reference.tag)
    return name


def test_another_machine_pulls_only_the_layers_that_differ(cli, shop, registry, pulled, monkeypatch, tmp_path):
    shop.project.write(pools={"p": POOL | {"accept_inherited": True}}, publish={"repository": f"{registry}/train"})
    shop.test(parent := shop.build(files=CODE), "kubernetes")
    cli("publish")
    heir = shop.build(files=CODE | {"/app/train.py": "print(2)"})
    name = push(heir, f"{registry}/staging:heir")
    shutil.rmtree(tmp_path / ".build-images")
    monkeypatch.setenv("BUILD_IMAGES_CACHE", str(tmp_path / "empty"))
    with monkeypatch.context() as patch:
        patch.setattr(relatives, "MOST_BYTES_OF_CODE", 10)
        assert "which is more than code" in deploy(cli, name, expect=1).err
        assert not {blob.digest for blob in heir.manifest.layers} & set(pulled)
    assert deploy(cli, name).json["inherited_from"] == [f"{registry}/train@{parent.digest}"]
    [found] = cli("diff", name, "--against", f"{registry}/train:{CELL}", "--json").json["images"]
    assert (found["changes"], found["settings"]) == ([], [])
    assert found["files"] == [{"path": "/app/train.py", "change": "changed"}]
    assert not {blob.digest for blob in heir.manifest.layers[:2]} & set(pulled)


def test_a_parent_that_is_tested_but_not_published_counts(cli, shop):
    shop.project.write(pools={"p": POOL | {"accept_inherited": True}})
    shop.test(shop.build(files=CODE), "kubernetes")
    shop.build(files=CODE | {"/app/train.py": "print(2)"})
    assert deploy(cli, CELL).json["inherited_from"]


def test_diff_shows_packages_settings_and_files(cli, parent, made_from):
    files = {"/app/train.py": "print(22)", "/app/new.py": "", "/var/lib/dpkg/status": dpkg_status(libc6="3ubuntu1")}
    files |= whiteout("/app/logo.png") | wheel("big", "1.0", {f"big/{number}.py": "" for number in range(20)})
    heir = made_from(files, parent.config.with_env(parent.config.env | {"A": "1"}).with_settings(User="7"))
    lines = [
        " ".join(line.split()) for line in cli("diff", heir.source, "--against", f"oci:dist:{CELL}").out.split("\n")
    ]
    assert {
        "deb/ubuntu/libc6 2.35-0ubuntu3 -> 3ubuntu1",
        "pypi/big none -> 1.0",
        "User none -> '7'",
        "env A none -> '1'",
        "changed /app/train.py",
        "added /app/new.py",
        "removed /app/logo.png",
        f"added 20 files under {SITE}/big/",
    } <= set(lines)
    assert "2 packages, 2 settings, 26 files changed" in lines[0]


def test_diff_of_images_from_elsewhere_needs_no_shared_layer(cli, registry, pulled, tmp_path):
    base = CODE | {"/var/lib/dpkg/status": dpkg_status(git="1")}
    top = whiteout(f"{SITE}/tqdm-4.0.dist-info") | wheel("tqdm", "5.0", {"tqdm.py": "new"})
    old, new = image_of(tmp_path / "old", base), image_of(tmp_path / "new", base, top)
    against = ("--against", push(old, f"{registry}/a:old"), "--json")
    [found] = cli("diff", push(new, f"{registry}/a:new"), *against).json["images"]
    assert found["changes"] == [{"name": "pypi/tqdm", "old": "4.0", "new": "5.0"}]
    assert {"path": f"{SITE}/tqdm.py", "change": "written"} in found["files"]
    assert old.manifest.layers[0].digest not in pulled
    after_apt = image_of(tmp_path / "apt", base, {"/var/lib/dpkg/status": dpkg_status(git="2")})
    [found] = cli("diff", push(after_apt, f"{registry}/a:apt"), *against).json["images"]
    assert found["changes"] == [{"name": "deb/debian/git", "old": "1", "new": "2"}]


@pytest.mark.engine
def test_a_fresh_checkout_builds_on_the_published_system_and_inherits(cli, buildable, cache, tmp_path, monkeypatch):
    settings = {"pools": {"p": POOL | {"accept_inherited": True}}, "publish": {"staging": "oci:staging"}}
    buildable.write({"files": {"/app/train.py": "train.py"}}, **settings)
    (tmp_path / "train.py").write_text("print(1)")
    cli("build")
    Shop(buildable).test(parent := buildable.image(), "kubernetes")
    cli("publish")
    shutil.rmtree(tmp_path / ".build-images")
    shutil.rmtree(cache / "memos/system")
    monkeypatch.setattr("builder.assemble.system._build", lambda *_: pytest.fail("The system layer was made again."))
    (tmp_path / "train.py").write_text("print(2)")
    cli("build", "--stage")
    [name] = deploy(cli, CELL).json["inherited_from"]
    assert name.endswith(parent.digest)
