"""Debian with Python and no torch. As $STAND_IN says, something else answers for the self-test."""

import json
import re
from itertools import chain

from builder.export.flatten import flat_tar
from builder.oci.image import ImageConfig, copy_image, make_image
from builder.oci.layer import END_OF_ARCHIVE, tar_file, tar_member, tar_members, write_layer
from builder.oci.layout import Layout
from tests.support.results import result_json

_SITE = "/opt/venv/lib/python3.11/site-packages"
# Every cluster unpacks the image at least once, so the compiler, Perl and the manuals stay out.
_UNNEEDED = re.compile(
    r"usr/(include|share|lib/gcc|lib/apt)/|dpkg/info/|perl|git|gconv|x86_64-linux-gnu-|lib[alt]san|\.a$"
)
_RESULTS = {
    "pass": result_json("cpu"),
    "fail": result_json("cpu", statuses={"fsdp": "failed"}),
    "gpus": result_json("multi-gpu"),
}
_SUITE = f"""
import json, os, signal, sys, time, zipfile
behaviour = os.environ.get("STAND_IN")
if behaviour and zipfile.is_zipfile(sys.orig_argv[1]):
    mounts = [line.split() for line in open("/proc/self/mounts")]
    shm = [options for _, path, _, options, *_ in mounts if path == "/dev/shm"][-1]
    names = ("CUDA_VISIBLE_DEVICES", "SLURMD_NODENAME", "GPU_SELFTEST_NODE", "TEXT")
    saw = {{"arguments": sys.orig_argv[2:], "shm": shm, **{{name: os.environ.get(name) for name in names}}}}
    saw["data"] = os.path.isdir("/data") and [os.listdir("/data"), os.access("/data", os.W_OK)]
    sys.stderr.write("SAW " + json.dumps(saw) + "\\n")
    if behaviour == "hang":
        signal.signal(signal.SIGTERM, lambda *_: os._exit(1))
        time.sleep(3600)
    if os.environ.get("SLURM_PROCID", os.environ.get("JOB_COMPLETION_INDEX")) == "0":
        print("GPU-SELFTEST-RESULT " + json.dumps(json.loads({json.dumps(_RESULTS)!r})[behaviour]), flush=True)
    os._exit(behaviour == "fail")
"""
_TORCHRUN = """#!/opt/venv/bin/python
import json, os, sys
saw = {"arguments": sys.argv[1:], "folder": os.getcwd(), "data": os.path.isdir("/data")}
saw["env"] = {name: value for name, value in os.environ.items() if "TEXT" in name or name == "CUDA_VISIBLE_DEVICES"}
saw["files"] = {path: open(path).read() for path in os.environ.get("READ", "").split()}
sys.stdout.write("SAW " + json.dumps(saw) + "\\n")
sys.exit(int(os.environ.get("STATUS", 0)))
"""

# Text that a shell, sbatch, srun, YAML or the kubelet would each like to interpret.
AWKWARD = [
    *("two words", "it's", '"', "\\", "", ":", "--", "--n", "#", "*", "y", "1e3", "é😀\u2028"),
    *("$HOME", "$(MASTER_ADDR)", "$$", "${local_rank}", "`id`", "a; exit 9"),
    *("\n#SBATCH --partition=closed\n#PBS -q closed\n---\n", "\r\n"),
]


def small_image(system, folder):
    store = Layout(folder)
    files = [
        tar_file(f"{_SITE}/stand_in.py", _SUITE.encode()),
        tar_file(f"{_SITE}/stand_in.pth", b"import stand_in\n"),
        tar_file("/opt/venv/bin/torchrun", _TORCHRUN.encode(), 0o755),
    ]
    layers = [write_layer(store, chain(_needed_files(system), files, [END_OF_ARCHIVE]))]
    config = ImageConfig(architecture=system.config.architecture).with_env(
        {"PATH": "/opt/venv/bin:/usr/bin:/usr/sbin", "LANG": "C.UTF-8"}
    )
    return copy_image(make_image(store, config, layers), store, "small")


def _needed_files(system):
    for member, content in tar_members(flat_tar(system, {})):
        if not _UNNEEDED.search(member.name) and not (member.islnk() and _UNNEEDED.search(member.linkname)):
            yield from tar_member(member, content)


def sightings(log):
    """What each stand-in saw."""
    return [json.loads(line.removeprefix("SAW ")) for line in log.split("\n") if line.startswith("SAW ")]
