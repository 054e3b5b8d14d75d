"""The programs that a job brings into its containers, whatever the image holds."""

import base64
import io
import zipfile
from pathlib import Path

from builder.resources import selftest_program

# The self-test names this node when it finds a GPU busy or sick, since a container's host name would not help.
NODE_VARIABLE = "GPU_SELFTEST_NODE"


def encoded_selftest() -> str:
    """In base64. Deflated, because `kubectl apply` takes no object above 256 KiB."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(selftest_program(with_pynvml=True))) as plain, zipfile.ZipFile(packed, "w") as zip:
        for name in plain.namelist():
            zip.writestr(zipfile.ZipInfo(name), plain.read(name), zipfile.ZIP_DEFLATED, 9)
    return base64.b64encode(packed.getvalue()).decode()


def gang_program() -> str:
    return Path(__file__).with_name("gang.py").read_text("utf-8")
