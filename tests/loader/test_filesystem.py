import gzip
import io
import random
import tarfile

import pytest

from builder.engine.docker.containers import container
from builder.engine.docker.images import load_image
from builder.errors import InputError
from builder.loader import contents
from builder.loader.contents import read_contents, text_of
from builder.oci import entries
from builder.oci.image import ImageConfig, Layer, make_image
from builder.oci.layer import END_OF_ARCHIVE, tar_file, tar_header
from builder.oci.layout import Layout
from builder.oci.manifest import GZIP_LAYER, digest_of
from tests.support.layers import COMPRESSIONS, Folder, Hardlink, Symlink, image_of, tar_of, whiteout
from tests.support.training_images import libnccl


@pytest.fixture
def files_of(tmp_path):
    return lambda *layers, **options: read_contents(image_of(tmp_path / "image", *layers, **options)).files


def paths(files):
    return sorted(path for path, inode in files.walk() if not inode.is_folder)


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_later_layers_replace_and_delete(files_of, compression):
    files = files_of(
        {"/a/old.conf": "1", "/a/same.conf": "1", "/b/c/deep": ""},
        {"./a/same.conf": "2", **whiteout("/a/old.conf"), **whiteout("/b")},
        compression=compression,
    )
    assert paths(files) == ["/a/same.conf"]
    assert text_of(files, "/a/same.conf") == "2"


def test_an_empty_layer_changes_nothing(files_of):
    assert paths(files_of({"/a": "", "/b": "", "/c": ""}, END_OF_ARCHIVE, b"")) == ["/a", "/b", "/c"]


def test_whiteouts_hide_only_lower_layers_wherever_they_stand(files_of):
    files = files_of(
        {"/a/lower": "", "/a/sub/lower": "", "/b/lower": ""},
        {"/a/sub/upper": "", "/a/.wh..wh..opq": "", "/b/upper": "", **whiteout("/b")},
    )
    assert paths(files) == ["/a/sub/upper", "/b/upper"]


def test_a_hard_link_keeps_the_content_that_it_was_made_with(files_of):
    files = files_of({"/a.conf": "old", "/b": Hardlink("/a.conf")}, {"/a.conf": "new"})
    assert (text_of(files, "/a.conf"), text_of(files, "/b")) == ("new", "old")


def test_no_link_leads_out_of_the_image(files_of, tmp_path):
    (tmp_path / "host.conf").write_text("the host's")
    files = files_of(
        {
            "/etc/passwd": "the image's",
            "/absolute": Symlink("/etc/passwd"),
            "/a/climbing": Symlink("../" * 30 + "etc/passwd"),
            "/host": Symlink(str(tmp_path / "host.conf")),
            "/out": Symlink(str(tmp_path)),
            "/out/written.conf": "through a link",
        }
    )
    assert text_of(files, "/absolute") == text_of(files, "/a/climbing") == "the image's"
    assert files.find("/host") is None
    assert text_of(files, "/out/written.conf") == "through a link"
    assert not (tmp_path / "written.conf").exists()


def test_dots_are_resolved_after_links(files_of):
    files = files_of({"/a/b/c": Folder(), "/link": Symlink("a/b/c"), "/a/b/file": ""})
    assert files.real_path("/link/../file") == "/a/b/file"
    assert files.find("/a/b/file/..") is None


def test_links_end_at_the_depth_that_linux_allows(files_of):
    chain = {f"/{number}": Symlink(str(number - 1)) for number in range(1, 42)}
    files = files_of({"/0": "", **chain, "/loop": Symlink("loop")})
    assert files.find("/40").is_file
    assert files.find("/41") is files.find("/loop") is None


def test_mounting_leaves_the_original_alone(files_of):
    files = files_of({"/usr/lib/a": "", "/lib": Symlink("usr/lib")})
    mounted = files.with_inodes({"/lib/new/b": files.find("/lib/a")})
    assert mounted.find("/usr/lib/new/b") is files.find("/usr/lib/a")
    assert files.names("/usr/lib") == ["a"]


def pax_header(size):
    header = tarfile.TarInfo("pax")
    header.type, header.size = tarfile.XHDTYPE, size
    return header.tobuf(tarfile.GNU_FORMAT)


REFUSED = {
    "dots": (tar_of({"a/../../etc/passwd": ""}), r"contains '\.\.'"),
    "dots in a hard link": (tar_of({"/a": Hardlink("../../etc/passwd")}), r"contains '\.\.'"),
    "hard link to nothing": (tar_of({"/a": Hardlink("/etc/shadow")}), "missing /etc/shadow"),
    "file in a loop": (tar_of({"/a": Symlink("a"), "/a/b": ""}), "more than 40 links"),
    "long path": (tar_of({"a/" * 3000 + "b": ""}), "over 4096 characters"),
    "size too large": (tar_header("a", size=10**6) + bytes(2048), "unexpected end"),
    "kept size too large": (tar_header("etc/passwd", size=10**6) + bytes(2048), "unexpected end"),
    "size too small": (tar_header("a", size=1) + b"x" * 2048 + tar_file("b", b"") + END_OF_ARCHIVE, "no valid header"),
    "size over the limit": (tar_header("a", size=10**12), "more than 200.0 GB"),
    "negative size": (tar_header("a", size=-512) + END_OF_ARCHIVE, "size|header|bytes"),
    "huge header": (tar_file("a", b"") + pax_header(8 * 10**9), "claims 8000000000 bytes"),
    "huge record": (tar_header("x.dist-info/RECORD", size=10**9), "over 256 MB of package records"),
    "not a tar": (b"<html>" * 200, "not a valid tar"),
}


@pytest.mark.parametrize(("tar", "message"), REFUSED.values(), ids=REFUSED)
def test_refuses_a_bad_layer(files_of, tar, message):
    with pytest.raises(InputError, match=message):
        files_of(tar)


def test_random_headers_give_files_or_a_clear_error(files_of):
    whole = tar_of(
        {"/a/b.conf": "text", "/a/" + "é" * 99: Symlink("b.conf"), "/c": Hardlink("/a/b.conf"), "/d": Folder()}
    )
    # The name, mode, owner, size, time, type and link of a header.
    fields = [(0, 8), (100, 8), (108, 8), (124, 12), (136, 12), (156, 1), (157, 8)]
    values = [b"\xff", b"\x80", b"7", b"0", b"\0", b"../", b"/", b"a/b.conf/", *(bytes([kind]) for kind in b"125xgLKS")]
    rng, refused, rounds = random.Random(23), 0, 400
    for _ in range(rounds):
        tar, block = bytearray(whole), 512 * rng.randrange(7)
        for offset, size in rng.sample(fields, 2):
            tar[block + offset : block + offset + size] = (rng.choice(values) * size)[:size]
        tar[block + 148 : block + 156] = b" " * 8
        tar[block + 148 : block + 156] = b"%06o\0 " % sum(tar[block : block + 512])
        try:
            assert all(".." not in path.split("/") for path, _ in files_of(bytes(tar), compression="plain").walk())
        except InputError:
            refused += 1
    assert 0 < refused < rounds


def test_refuses_too_many_files(files_of, monkeypatch):
    monkeypatch.setattr(entries, "MAX_FILES", 10)
    assert len(paths(files_of({f"/{number}": "" for number in range(10)}))) == 10
    with pytest.raises(InputError, match=r"Layer sha256:\w+ .* more than 10 files"):
        files_of({f"/{number}": "" for number in range(11)})


def test_refuses_endless_bytes_after_the_last_member(files_of, monkeypatch):
    monkeypatch.setattr(entries, "MAX_UNPACKED_BYTES", 10**6)
    with pytest.raises(InputError, match="unpacks to more than 1 MB"):
        files_of(tar_of({"/a": ""}) + bytes(5 * 10**6))


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("where", [0.0, 0.3, 0.999])
def test_a_damaged_blob_is_named(tmp_path, compression, where):
    rng = random.Random(1)
    image = image_of(tmp_path, {f"/{number}": rng.randbytes(999) for number in range(9)}, compression=compression)
    path = Layout(tmp_path).path_of(image.layers[0].blob.digest)
    content = bytearray(path.read_bytes())
    content[int(len(content) * where)] ^= 0xFF
    path.chmod(0o644)
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"{image.layers[0].blob.digest} .* do not match its digest"):
        read_contents(image)


def test_a_cut_off_stream_with_a_true_digest_is_named(tmp_path):
    store, tar = Layout(tmp_path), tar_of({"/a": random.Random(1).randbytes(9999)})
    layer = Layer(store.add_blob([gzip.compress(tar)[:-200]], GZIP_LAYER), digest_of(tar))
    with pytest.raises(InputError, match="cannot be decompressed"):
        read_contents(make_image(store, ImageConfig(), [layer]))


def test_each_layer_is_read_once(tmp_path, cache):
    shared = {"/etc/ld.so.conf": "/é\n"}
    first = image_of(tmp_path, shared)
    read_contents(first)
    second = image_of(tmp_path, shared, {"/new": ""})
    Layout(tmp_path).path_of(first.layers[0].blob.digest).unlink()
    assert text_of(read_contents(second).files, "/etc/ld.so.conf") == "/é\n"

    image_of(tmp_path, shared)
    for memo in cache.rglob("*.json"):
        memo.write_bytes(memo.read_bytes().replace(b"/new", b"/bad"))
    assert paths(read_contents(second).files) == ["/etc/ld.so.conf", "/new"]


def test_a_large_binary_goes_through_a_file(files_of, monkeypatch, cache):
    monkeypatch.setattr(contents, "_MAX_IN_MEMORY", 100)
    assert files_of({"/lib": libnccl("2.29.3")}).content("/lib").elf.nccl_version == "2.29.3"
    assert [path for path in cache.iterdir() if path.is_file()] == []


def random_layer(rng, folder, depth=0):
    layer = {folder: Folder()}
    if rng.random() < 0.15:
        layer[f"{folder}/.wh..wh..opq"] = ""
    for name in rng.sample("abcd", rng.randint(1, 3)):
        path, roll = f"{folder}/{name}", rng.random()
        if roll < 0.45 and depth < 3:
            layer |= random_layer(rng, path, depth + 1)
        elif roll < 0.6:
            layer |= whiteout(path)
        elif roll < 0.75:
            layer[path] = Symlink(rng.choice(["a", "../b", "/nowhere"]))
        else:
            layer[path] = "x" * rng.randrange(99)
    return layer


@pytest.mark.engine
def test_agrees_with_the_engine_on_random_layers(engine, tmp_path):
    rng = random.Random(11)
    layers = [{"/data": Folder()} for _ in range(4)]
    for layer in layers:
        for case in range(60):
            layer |= random_layer(rng, f"/data/{case}")
    image = image_of(tmp_path, *layers)
    with container(engine, load_image(engine, image), ["/never-started"]) as created:
        exported = io.BytesIO(b"".join(created.download("/data")))
    with tarfile.open(fileobj=exported) as tar:
        real = {f"/{member.name}": (member.isdir(), member.size, member.linkname) for member in tar}
    model = {path: (it.is_folder, it.entry.size, it.entry.target) for path, it in read_contents(image).files.walk()}
    assert len(real) > 300
    assert model == real
