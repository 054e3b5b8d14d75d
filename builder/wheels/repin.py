"""Make torch require another release of a package, or the next `pip install` would put its own pin back.

`build` imports this file, and a generated Dockerfile runs a copy of it, so it needs only the standard library.
"""

import re
import sys
from pathlib import Path


def repinned(metadata: bytes, package: str, version: str) -> bytes:
    name = re.sub("-", "[-_.]", package).encode()
    pin = re.compile(rb"^(Requires-Dist: *" + name + rb") *\(?[=<>~!][^;\r\n]*", re.IGNORECASE | re.MULTILINE)
    return pin.sub(rb"\1==" + version.encode(), metadata)


def repin_installed(dist_info: Path, package: str, version: str) -> None:
    metadata, record = dist_info / "METADATA", dist_info / "RECORD"
    metadata.write_bytes(repinned(metadata.read_bytes(), package, version))
    # RECORD may list a file without a hash, but not with a wrong one.
    record.write_bytes(re.sub(rb"(?m)^([^/]*\.dist-info/METADATA),.*", rb"\1,,", record.read_bytes()))


if __name__ == "__main__":
    repin_installed(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
