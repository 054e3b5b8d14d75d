"""The Dockerfile routes that `build` is compared with. Each installs with uv, from an index on loopback."""

import os
import subprocess

from builder.wheels.groups import Tier, tier_of
from tests.support.docker_client import buildkit_client

SYSTEM = "localhost/benchmark-system:1"


def quietly(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def split_dockerfile(generated, lock):
    """The generated Dockerfile with a RUN for each tier, so that cells share layers through the peer's cache."""
    head, _, rest = generated.partition("RUN --mount=from=uv")
    tail = rest.partition("-r /tmp/requirements.txt\n")[2]
    # Copied and not mounted, because Buildah 1.28 cannot mount a stage that came from its cache.
    head += "COPY --from=uv /uv/bin/uv /usr/local/bin/uv\n"
    install = "uv pip install --python /opt/venv/bin/python --no-cache --no-deps --compile-bytecode"
    steps = (" ".join(f"{w.name}=={w.version}" for w in lock.wheels if tier_of(w) == tier) for tier in Tier)
    return head + "".join(f"RUN {install} {pins}\n" for pins in steps if pins) + tail


class Peer:
    def __init__(self, folder, index_url, repository):
        self.folder, self.repository = folder, repository
        values = {"SYSTEM": SYSTEM, "PIP_INDEX_URL": index_url, "UV_DEFAULT_INDEX": index_url}
        self.build_arguments = [f"--build-arg={name}={value}" for name, value in values.items()]

    def prepare(self, dockerfile):
        """Untimed: the system image is in the peer's store and in the registry, and uv is installed."""
        self.take_system()
        self.run("tag", SYSTEM, f"{self.repository}:system")
        self.push("system")
        self.build(dockerfile, "uv", "--target=uv")

    def build_and_push(self, dockerfile, tag):
        self.build(dockerfile, tag)
        self.push(tag)

    def build(self, dockerfile, tag, *options):
        name = f"{self.repository}:{tag}"
        self.run("build", *self.build_options, *self.build_arguments, *options, "-f", dockerfile, "-t", name, ".")

    def push(self, tag):
        self.run("push", *self.push_options, f"{self.repository}:{tag}")


class BuildKit(Peer):
    build_options, push_options = ("--network=host",), ()

    def run(self, *arguments):
        return quietly(buildkit_client(), *arguments, cwd=self.folder, env=os.environ | {"DOCKER_BUILDKIT": "1"})

    def take_system(self):
        self.run("load", "--input", self.folder / "system.tar")

    def forget(self):
        """The benchmark has an engine of its own, so nothing here is anyone else's."""
        self.run("system", "prune", "--all", "--force")


class Buildah(Peer):
    build_options = ("--layers", "--isolation=chroot", "--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096")
    push_options = ("--tls-verify=false",)

    def run(self, *arguments):
        storage = (
            "--root",
            self.folder / "buildah",
            "--runroot",
            self.folder / "buildah-run",
            "--storage-driver=overlay",
        )
        return quietly("buildah", *storage, *arguments, cwd=self.folder)

    def take_system(self):
        self.run("pull", f"docker-archive:{self.folder / 'system.tar'}")

    def forget(self):
        self.run("rm", "--all")
        self.run("rmi", "--all", "--force")
