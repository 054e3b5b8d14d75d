"""An apt source of made-up packages, in a folder that a test serves."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from builder.engine.docker.connection import DockerConnection
from builder.engine.protocol import Invocation
from builder.files import file_sha256
from builder.oci.image import make_image
from builder.oci.layout import LocalStore
from builder.oci.reference import parse_reference
from builder.transports import write_image
from tests.stack.helpers import file_server


def add_deb(source, name, version, files=None, **fields):
    """Adds the package to the source, beside its other versions. `fields` are those of its control file."""
    usual = {"Package": name, "Version": version, "Architecture": "all", "Maintainer": "x", "Description": "x"}
    control = "".join(f"{key}: {value}\n" for key, value in (usual | fields).items())
    source.mkdir(parents=True, exist_ok=True)
    package = source / f"{name}_{version.replace(':', '_')}.deb"
    with tempfile.TemporaryDirectory() as folder:
        for path, text in {"/DEBIAN/control": control, **(files or {})}.items():
            (file := Path(folder + path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        Path(folder).chmod(0o755)
        subprocess.run(["dpkg-deb", "--root-owner-group", "--build", folder, package], check=True, capture_output=True)
    with (source / "Packages").open("a") as listing:
        listing.write(f"{control}Filename: {package.name}\nSize: {package.stat().st_size}\n")
        listing.write(f"SHA256: {file_sha256(package)}\n\n")
    return package


@contextmanager
def base_with_source(project, system, engine, monkeypatch, source):
    """Writes oci:base:1 into the project. It has the packages that `source` holds now, and no other apt source."""
    monkeypatch.setattr(DockerConnection, "network", "host")
    with file_server(source) as url:
        script = f"""
            rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] {url} ./' >/etc/apt/sources.list
            dpkg -i /debs/*; rm -r /debs /opt/venv
        """
        debs = {f"/debs/{path.name}": path for path in source.glob("*.deb")}
        ending, layer = engine.run_to_layer(system.image, Invocation(["sh", "-ec", script], files=debs))
        assert layer, ending.stderr
        base = make_image(LocalStore(), system.image.config.with_history("more"), [*system.image.layers, layer])
        write_image(base, parse_reference(f"oci:{project.folder}/base:1"))
        yield
