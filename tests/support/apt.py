"""An apt source of made-up packages, in a folder that a test serves."""

import subprocess
import tempfile
from pathlib import Path

from builder.files import file_sha256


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
