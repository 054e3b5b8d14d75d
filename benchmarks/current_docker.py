"""A current Docker with its BuildKit, from Debian testing, unpacked beside whatever the machine has installed."""

import json
import os
import shlex
import subprocess
from contextlib import contextmanager

from builder.cache import cache_dir, scratch_folder
from builder.engine.docker.private import private_daemon

# Testing's runc needs a newer glibc than Debian 12 has, so the machine's own serves.
PACKAGES = ("docker.io", "docker-cli", "docker-buildx", "containerd")


@contextmanager
def current_docker(home):
    """Its client and an engine of its own, with containerd's image store, become this process's Docker."""
    root = cache_dir() / "current-docker"
    if not root.exists():
        _unpack(root)
    (home / "bin").mkdir(parents=True)
    options = "--feature containerd-snapshotter=true --userland-proxy=false"
    (home / "bin/dockerd").write_text(f'#!/bin/sh\nexec {shlex.quote(f"{root}/usr/sbin/dockerd")} {options} "$@"\n')
    (home / "bin/dockerd").chmod(0o755)
    plugins = [str(path.parent) for path in root.rglob("cli-plugins/docker-buildx")]
    (home / "config.json").write_text(json.dumps({"cliPluginsExtraDirs": plugins}))
    os.environ.update(PATH=f"{home}/bin:{root}/usr/bin:{os.environ['PATH']}", DOCKER_CONFIG=str(home))
    with private_daemon(home) as host:
        os.environ["DOCKER_HOST"] = host
        yield


def _unpack(root):
    def output(*command, **options):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    [mirror, *_] = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    with scratch_folder() as scratch:
        (scratch / "lists/partial").mkdir(parents=True)
        (scratch / "sources.list").write_text(f"deb {mirror} testing main\n")
        settings = {
            "Dir::Etc::SourceList": scratch / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": scratch / "lists",
            "Dir::Cache": scratch,
            "APT::Sandbox::User": "root",
        }
        apt = ("apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items()))
        output(*apt, "update")
        output(*apt, "download", *PACKAGES, cwd=scratch)
        for package in scratch.glob("*.deb"):
            output("dpkg", "--extract", package, scratch / "root")
        (scratch / "root").rename(root)
