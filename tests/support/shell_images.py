"""Images of a few megabytes that really run, made from this machine's own shell and tools."""

import json
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from tests.support.layers import Folder, Symlink, tar_of
from tests.support.results import result_json
from tests.support.small_images import small_image

_TOOLS = (
    "sh",
    "cat",
    "chmod",
    "dirname",
    "id",
    "ln",
    "ls",
    "mkdir",
    "mount",
    "realpath",
    "rm",
    "setsid",
    "sleep",
    "stty",
)
# It answers in place of the self-test, as $STAND_IN says.
_PYTHON = """#!/bin/sh
case $STAND_IN in
    hang) sleep 3600;;
    crash) echo "no luck" >&2; exit 7;;
esac
test -r "$1" && echo "GPU-SELFTEST-RESULT $(cat /results/${STAND_IN:-pass})"
"""


@cache
def shell_layer():
    files = {"/bin": Symlink("usr/bin"), "/tmp": Folder(0o1777), "/root": Folder(0o700)}
    files["/home/ann"] = Folder(owner=1234)
    for tool in map(shutil.which, _TOOLS):
        files[f"/usr/bin/{Path(tool).name}"] = Path(tool).read_bytes()
        for library in re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", tool], text=True)):
            files[library] = Path(library).read_bytes()
    ldconfig = next(path for path in map(Path, ("/sbin/ldconfig.real", "/sbin/ldconfig")) if path.exists())
    return tar_of(
        files
        | {
            "/sbin/ldconfig": ldconfig.read_bytes(),
            "/etc/passwd": "root:x:0:0::/root:/bin/sh\nann:x:1234:77::/home/ann:/bin/sh\n",
            "/etc/group": "root:x:0:\nlab:x:77:\nstaff:x:50:\n",
            "/usr/bin/python3": _PYTHON,
            "/results/pass": json.dumps(result_json("cpu")),
            "/results/fail": json.dumps(result_json("cpu", statuses={"fsdp": "failed"})),
        }
    )


def shell_image(*layers, compression="plain", **settings):
    return small_image(shell_layer(), *layers, compression=compression, **settings)


def name_of(image):
    return f"{image.source}@{image.digest}"
