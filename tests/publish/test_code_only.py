"""Which differences between two images are only Python code, on the judge alone."""

import pytest

from builder.judge.code_only import objections
from builder.judge.makeup import Makeup, PathFacts
from tests.support.training_images import SITE

FOLDER = PathFacts("folder")
ELF = PathFacts("file", identity="elf", substance="native")
BINARY = PathFacts("file", identity="bytes", substance="binary")
LINK = PathFacts("symlink", identity="elsewhere")
SETTINGS = {
    "env PATH": "/opt/venv/bin:/usr/bin:/app/bin/",
    "env LD_LIBRARY_PATH": "/plugins:",
    "env PYTHONPATH": "/app/src",
    "env NCCL_TOPO_FILE": "/app/topology.xml",
    "env HF_HOME": "/app/cache",
    "Entrypoint": '["sh", "/app/start.sh"]',
    "Cmd": '["python", "/app/train.py"]',
    "WorkingDir": "/app/",
}
LINKS = {"/etc/profile.d/lab.sh": "/app/shell/profile.sh", "/opt/venv/data": "/data", "/app/conf": "/app/configs"}
LINKS["/opt/venv/lib64"] = "/opt/venv/lib"


def text(content="new"):
    return PathFacts("file", identity=content, substance="text", text=content)


def package(name, version, files, origin='{"dir_info": {}}', entry_points="[console_scripts]\na = b"):
    info = f"{name}-{version}.dist-info"
    notes = {"direct_url.json": origin, "entry_points.txt": entry_points, "RECORD": ",,\n".join(files) + ",,\n\n"}
    installed = {f"{SITE}/{path}".replace(f"{SITE}/../../..", "/opt/venv"): it for path, it in files.items()}
    return {f"{SITE}/{info}": FOLDER, **{f"{SITE}/{info}/{key}": text(it) for key, it in notes.items()}, **installed}


LAB = {"lab/__init__.py": text("old"), "lab/_C.so": ELF, "../../../bin/lab-train": text("old")}
WITHOUT_LAB = {
    **dict.fromkeys(["/tmp", "/app", "/app/old", f"{SITE}/lab", f"{SITE}/lab/empty"], FOLDER),
    **dict.fromkeys(["/usr/bin/gcc", "/opt/amazon/lib/libfabric.so", "/opt/project/tool", "/app/tool"], ELF),
    **dict.fromkeys(["/usr/lib/python3.11/json/__init__.py", "/usr/lib/python3.11/cProfile.py"], text("old")),
    **dict.fromkeys(["/opt/venv/pyvenv.cfg", "/opt/venv/bin/torchrun", "/opt/project/pyproject.toml"], text("old")),
    **dict.fromkeys(["/app/train.py", "/app/json.py", "/app/bin/go", "/opt/code/a.py", "/app/triton.py"], text("old")),
    **dict.fromkeys(["/app/pkg/__init__.py", "/app/src/__init__.py", "/app/__init__.py"], text("old")),
    "/usr/lib/python3.11": FOLDER,
    "/conda/lib/python3.12": FOLDER,
    "/usr/lib/python3.11/json": FOLDER,
    "/app/conf": LINK,
    "/app/pkg/_C.so": ELF,
    **package("torch", "2", {"torch/nn.py": text("old")}),
    **package("numpy", "2", {"numpy/a.py": text("old"), "tests/a.py": text("old")}, origin='{"archive_info": {}}'),
    f"{SITE}/PIL/Image.py": text("old"),
    f"{SITE}/__pycache__/six.cpython-311.pyc": BINARY,
}
PARENT = WITHOUT_LAB | package("lab", "1", LAB)


def against(changes, settings=None, parent=PARENT):
    files = {path: facts for path, facts in (parent | changes).items() if facts}
    settings = {name: value for name, value in (SETTINGS | (settings or {})).items() if value is not None}
    return objections(Makeup(SETTINGS, parent, LINKS), Makeup(settings, files, LINKS))


def lab(files, version="1", **options):
    return dict.fromkeys(package("lab", "1", LAB)) | package("lab", version, LAB | files, **options)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"/app/train.py": text()},
        {"/app/train.py": None, "/app/old": None},
        {"/app/train.py": text("old")._replace(mode=0o644)},
        {"/app/configs": FOLDER, "/app/configs/a.yaml": text(), "/app/.gitignore": text(), "/app/cache": FOLDER},
        {"/app/__pycache__/train.cpython-311.pyc": BINARY},
        {"/app/pkg/json.py": text(), "/app/pkg/torch.py": text()},
        {"/app/json.py": text()},
        {"/train.py": text()},
        {"/app/tests/__init__.py": text(), "/app/lab/__init__.py": text(), "/app/gcc": text()},
        {"/app/bin/go": text(), "/app/bin/new": text()},
        {"/usr/src": FOLDER, "/usr/src/app/a.py": text(), "/workspace": FOLDER, "/database/a.py": text()},
        {"/opt/project/train.py": text(), "/opt/code/a.py": text(), "/opt/amazon-tools/a.py": text()},
        lab({"lab/__init__.py": text(), "lab/new.py": text(), "../../../bin/lab-train": text()}),
        lab({"../../../bin/lab-eval": text()}, "1.1", entry_points="\n[console_scripts]\nb = c\n[gui_scripts]\nd = e"),
        {f"{SITE}/lab/__pycache__": FOLDER, f"{SITE}/lab/__pycache__/__init__.cpython-311.pyc": BINARY},
        package("more", "1", {"more/a.py": text()}) | {f"{SITE}/more": FOLDER},
    ],
)
def test_python_code_and_its_text_files_raise_no_objection(changes):
    assert against(changes) == []


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"/app/libfast.so": ELF}, "is native code"),
        ({"/app/fast.py": ELF}, "is native code"),
        ({"/app/tool": None}, "is native code"),
        ({"/app/tool": text()}, "is native code"),
        ({"/app/kernel.cu": text()}, "is native code"),
        ({"/app/libscript.so.1": text()}, "is native code"),
        (lab({"lab/_C.so": ELF._replace(identity="rebuilt")}), "is native code"),
        ({"/app/packages.zip": BINARY}, "not known to be Python or text"),
        ({"/app/train.py": PathFacts("file", identity="unread")}, "not known to be Python or text"),
        ({"/app/link.py": LINK}, "is a link"),
        ({"/app/conf": FOLDER}, "is a link"),
        ({"/app/hard.py": PathFacts("hardlink")}, "is a link"),
        ({"/app/null": PathFacts("device")}, "or a device"),
        ({"/app/old": FOLDER._replace(attributes=(("trusted.overlay.opaque", "y"),))}, "extended attributes"),
        ({"/app/train.py": text()._replace(mode=0o4755)}, "setuid"),
        ({"/tmp": FOLDER._replace(mode=0o700)}, "a folder whose"),
        ({"/app/old": text()}, "a folder whose"),
        ({"/tmp": None}, "gone from the root"),
        (lab({"lab.pth": text()}), "read when a program starts"),
        ({"/app/sitecustomize.py": text()}, "read when a program starts"),
        ({"/app/src/usercustomize/__init__.py": text()}, "read when a program starts"),
        ({"/app/nccl.conf": text()}, "read when a program starts"),
        ({"/app/pyvenv.cfg": text()}, "read when a program starts"),
        ({"/root/.bashrc": text()}, "read when a program starts"),
        ({"/home/a/.local/lib/a.py": text()}, "read when a program starts"),
        ({"/.singularity.d/env/99.sh": text()}, "read when a program starts"),
        ({"/etc/ld.so.preload": text()}, "part of the system"),
        ({"/usr/lib/python3.11/json/__init__.py": text()}, "part of the system"),
        ({"/usr/local/cuda/compat": FOLDER}, "part of the system"),
        ({"/opt/amazon/etc/params.txt": text()}, "installed software"),
        ({"/conda/share/a.py": text()}, "installed software"),
        ({"/opt/venv/bin/new": text()}, "installed software"),
        (lab({"../../../share/a.txt": text()}), "installed software"),
        ({"/app/topology.xml": text()}, "named by the setting env NCCL_TOPO_FILE"),
        ({"/app/start.sh": text()}, "named by the setting Entrypoint"),
        ({"/plugins/a.py": text()}, "LD_LIBRARY_PATH"),
        ({"/app/shell/profile.sh": text()}, "through the link /etc/profile.d/lab.sh"),
        ({"/data/a.py": text()}, "through the link /opt/venv/data"),
        ({"/app/bin/gcc": text()}, "shadows an installed program"),
        ({"/app/bin/torchrun": text()}, "shadows an installed program"),
        (lab({"../../../bin/gcc": text()}), "shadows an installed program"),
        ({"/app/torch.py": text()}, "shadows the installed torch"),
        ({"/app/triton.py": text()}, "shadows the installed triton"),
        ({"/app/scripts/numpy/__init__.py": text()}, "shadows the installed numpy"),
        ({"/app/src/json.pyc": BINARY}, "shadows the installed json"),
        ({"/app/cProfile.py": text()}, "shadows the installed cProfile"),
        ({"/app/six.py": text()}, "shadows the installed six"),
        ({f"{SITE}/torch/nn.py": text()}, "changes or shadows the installed torch"),
        ({f"{SITE}/numpy/a.py": None}, "changes or shadows the installed numpy"),
        (lab({"PIL/new.py": text()}), "changes or shadows the installed PIL"),
        (package("numpy", "2", {"numpy/a.py": text()}), "changes or shadows the installed numpy"),
        (package("apex", "1", {"apex.py": text()}, origin="{}"), "belongs to no package"),
        ({f"{SITE}/apex/notes.json": text('"dir_info"')}, "belongs to no package"),
        ({f"{SITE}/apex": FOLDER}, "belongs to no package"),
        ({f"{SITE}/lab/unrecorded.py": text()}, "belongs to no package"),
        (lab({"tests/a.py": text()}), "belongs to no package"),
        (lab({}, entry_points="[torch.backends]\na = b"), "entry points under [torch.backends]"),
    ],
)
def test_a_near_miss_is_objected_to(changes, reason):
    found = against(changes)
    assert found and all(reason in objection for objection in found), found


def test_a_project_may_be_added_to_an_image_that_has_none():
    assert against(package("new", "1", {"new.py": text(), "../../../bin/new": text()}), parent=WITHOUT_LAB) == []


def test_a_plugin_may_stay_but_not_go():
    parent = WITHOUT_LAB | package("lab", "1", LAB, entry_points="[torch.backends]\na = b")
    assert against({f"{SITE}/lab/__init__.py": text()}, parent=parent) == []
    assert against(lab({}), parent=parent)


@pytest.mark.parametrize(
    "settings",
    [
        {"env NCCL_DEBUG": "secret"},
        {"env EMPTY": ""},
        {"env PYTHONPATH": None},
        {"User": "1000"},
        {"WorkingDir": "/"},
        {"label io.build-images.cell": "another"},
        {"label io.build-images.efa": "1"},
    ],
)
def test_a_setting_that_differs_is_named_without_its_value(settings):
    assert against({}, settings) == [f"the setting {name} differs" for name in settings]


def test_a_label_that_only_describes_may_differ():
    assert against({}, {"label commit": "abc", "label io.build-images.lock": "new"}) == []
