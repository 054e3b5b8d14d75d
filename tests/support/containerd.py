"""A containerd of one's own, which pulls and unpacks images as a Kubernetes node does."""

import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import tomli_w


@contextmanager
def running_containerd(folder):
    """The value is the start of a `ctr` command line."""
    folder.mkdir(parents=True)
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="ctd-") as state:
        socket = Path(state, "socket")
        settings = {
            "version": 2,
            "root": str(folder / "root"),
            "state": state,
            "grpc": {"address": str(socket)},
            "disabled_plugins": ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"],
        }
        (folder / "config.toml").write_text(tomli_w.dumps(settings))
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(["containerd", "--config", folder / "config.toml"], stdout=log, stderr=log)
        try:
            while not socket.exists():
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.05)
            yield ["ctr", "--address", socket]
        finally:
            process.terminate()
            process.wait()
