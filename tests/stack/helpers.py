"""Source packages, git repositories and servers for a team's own stack, and a shell in the built image."""

import io
import os
import ssl
import subprocess
import tarfile
from contextlib import contextmanager

from builder.engine.docker.containers import container
from builder.engine.docker.images import load_image
from tests.support import servers
from tests.support.docker_client import buildkit_client
from tests.support.proxy import Proxy
from tests.support.wheels import make_wheel, repack_installed

SITE = "/opt/venv/lib/python3.11/site-packages"

# A build backend that needs no setuptools, and writes into the package what it saw while building.
_BACKEND = """
import os, socket, zipfile
import torch

def build_wheel(folder, config_settings=None, metadata_directory=None):
    exec(open("while_building.py").read())
    names = ("TORCH_CUDA_ARCH_LIST", "CUDA_HOME", "FLAVOUR", "UV_DEFAULT_INDEX")
    seen = {name: os.environ.get(name) for name in names}
    seen |= {"torch": torch.__version__, "interfaces": [name for _, name in socket.if_nameindex()]}
    with zipfile.ZipFile(f"{folder}/STEM-py3-none-any.whl", "w") as wheel:
        wheel.writestr("MODULE.py", f"SEEN = {seen!r}")
        wheel.writestr("STEM.dist-info/METADATA", open("METADATA").read())
        wheel.writestr("STEM.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("STEM.dist-info/RECORD", "")
    return "STEM-py3-none-any.whl"
"""


# This one needs no torch, and asks for a tool only once it runs.
_PURE_BACKEND = """
import os, importlib.util, zipfile

def get_requires_for_build_wheel(config_settings=None):
    return ["tool"]

def build_wheel(folder, config_settings=None, metadata_directory=None):
    import tool
    seen = [config_settings, importlib.util.find_spec("torch"), len(os.environ["HUB_TOKEN"]), list({"a", "b", "c"})]
    with zipfile.ZipFile(f"{folder}/pure-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pure.py", f"SEEN = {seen!r}")
        wheel.writestr("pure-1.0.dist-info/METADATA", open("METADATA").read())
        wheel.writestr("pure-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("pure-1.0.dist-info/RECORD", "")
    return "pure-1.0-py3-none-any.whl"
"""


def source_tree(name, version, *, requires=(), tools=(), static=True, while_building="", files=None):
    """With `static`, its PKG-INFO vouches for its dependencies."""
    fields = [f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    metadata = "\n".join([*fields, ""])
    return {
        "pyproject.toml": f'[build-system]\nrequires = {list(tools)}\nbuild-backend = "backend"\nbackend-path = ["."]',
        "backend.py": _BACKEND.replace("STEM", f"{name}-{version}").replace("MODULE", name),
        "while_building.py": while_building,
        "METADATA": metadata,
        "PKG-INFO": metadata if static else f"Metadata-Version: 1.1\nName: {name}\nVersion: {version}\n",
        **(files or {}),
    }


def pack_sdist(folder, stem, tree):
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path := folder / f"{stem}.tar.gz", "w:gz") as archive:
        for name, text in tree.items():
            member = tarfile.TarInfo(f"{stem}/{name}")
            member.size, member.mtime = len(text.encode()), 1_700_000_000
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


def make_sdist(folder, name, version, **options):
    return pack_sdist(folder, f"{name}-{version}", source_tree(name, version, **options))


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def git(folder, *arguments):
    settings = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]
    return subprocess.check_output(["git", *settings, *arguments], cwd=folder, text=True).strip()


def commit(folder, files):
    write_files(folder, files)
    git(folder, "init", "--quiet", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message=change")
    git(folder, "update-server-info")
    return git(folder, "rev-parse", "HEAD")


@contextmanager
def file_server(folder, login=None):
    """Enough for git's dumb protocol too."""

    def handle(request):
        path = folder / request.path.partition("?")[0].lstrip("/")
        if login and not request.has_login(*login):
            return request.reply(401, headers={"WWW-Authenticate": 'Basic realm="files"'})
        return request.reply(200, path.read_bytes()) if path.is_file() else request.reply(404)

    with servers.serving(handle) as address:
        yield f"http://{address}"


def make_certificate(folder):
    """A CA, and the TLS context of a server on loopback that it has signed."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for command in (
        f"{new} -subj /CN=team-ca -keyout ca.key -out ca.crt -addext keyUsage=keyCertSign",
        f"{new} -subj /CN=server -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.crt", folder / "server.key")
    return folder / "ca.crt", context


@contextmanager
def behind_tls(url, context):
    """The https address of the same server."""
    upstream = Proxy(url.removeprefix("http://"))
    with servers.serving(upstream.handle, context) as address:
        yield f"https://{address}"


def add_real_pip(project):
    repack_installed(project.wheels, "pip", {"pip": "pip._internal.cli.main:main"})


def add_pure_package(project):
    """It returns the settings that install it."""
    for name in ("needed", "tool"):
        make_wheel(project.wheels, name, "1.0", {f"{name}.py": ""})
    make_sdist(project.wheels, "pure", "1.0", requires=["needed"], static=False, files={"backend.py": _PURE_BACKEND})
    return {
        "packages": ["pure"],
        "config_settings": {"pure": {"--opt": ["a b", "$c"], "mode": "fast"}},
        "build_env": {"HUB_TOKEN": "s3cret"},
    }


def shell(engine, image, script):
    with container(engine, load_image(engine, image), ["sh", "-ec", script]) as created:
        ending = created.run(300)
    assert ending.exit_code == 0, ending.stdout + ending.stderr
    return ending.stdout.splitlines()


@contextmanager
def built_from_dockerfile(engine, tool, system, project, cell, *options):
    """The name of the image that BuildKit makes of the cell's generated Dockerfile, on our system image."""
    base, built = "build-images-test-system:1", "build-images-test-stack"
    load_image(engine, system.image, base)
    arguments = {"SYSTEM": base, "BASE": base} | dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), project.index_url)
    try:
        tool(
            *(buildkit_client(), "build", "--network=host", "-t", built, "-f", f"images/cells/{cell}/Dockerfile", "."),
            *(f"--build-arg={name}={value}" for name, value in arguments.items()),
            *options,
            env={"DOCKER_BUILDKIT": "1"},
        )
        yield built
    finally:
        for name in (base, built):
            if engine.api.images(name):
                engine.api.remove_image(name, force=True)


def text_under(folder):
    return "".join(path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file())


def without_index_settings(monkeypatch):
    """Neither the `project` fixture's index nor this machine's."""
    for name in [name for name in os.environ if name.startswith("PIP_") or name == "UV_DEFAULT_INDEX"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
