"""The route that `build` is compared with: BuildKit, with uv, an index on loopback, a split Dockerfile and zstd."""

import subprocess

from builder.wheels.groups import Tier, tier_of

SYSTEM = "localhost/benchmark-system:1"


def quietly(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def split_dockerfile(generated, lock):
    """The generated Dockerfile with a RUN for each tier, so that cells share layers through the peer's cache."""
    head, _, rest = generated.partition("RUN --mount=from=uv")
    # The peer is spared the step that makes torch's metadata agree with another NCCL, and that step's one package.
    head, tail = head.replace(" uv packaging", " uv"), rest[rest.index("\nENV ") + 1 :]
    mount = "--mount=from=uv,source=/uv/bin/uv,target=/usr/local/bin/uv"
    install = f"{mount} uv pip install --python /opt/venv/bin/python --no-cache --no-deps --compile-bytecode"
    steps = (" ".join(f"{w.name}=={w.version}" for w in lock.wheels if tier_of(w) == tier) for tier in Tier)
    return head + "".join(f"RUN {install} {pins}\n" for pins in steps if pins) + tail


def forget_images():
    """A benchmark has an engine of its own, so nothing here is anyone else's."""
    quietly("docker", "system", "prune", "--all", "--force")


class BuildKit:
    """It needs `current_docker`."""

    def __init__(self, folder, index_url, repository):
        self.folder, self.repository = folder, repository
        values = {"SYSTEM": SYSTEM, "PIP_INDEX_URL": index_url, "UV_DEFAULT_INDEX": index_url}
        self.options = ["--network=host", "--provenance=false", *(f"--build-arg={k}={v}" for k, v in values.items())]

    def prepare(self, dockerfile):
        """Untimed: the system image is in the peer's store and in the registry, and uv is installed."""
        self.run("load", "--input", self.folder / "system.tar")
        self.run("tag", SYSTEM, f"{self.repository}:system")
        self.run("push", f"{self.repository}:system")
        self.run("buildx", "build", *self.options, "--file", dockerfile, "--target=uv", ".")

    def build_and_push(self, dockerfile, tag):
        # Docker also unpacks the image in this call, even if it is asked not to.
        output = f"type=image,name={self.repository}:{tag},push=true,compression=zstd,oci-mediatypes=true"
        self.run("buildx", "build", *self.options, "--file", dockerfile, "--output", output, ".")

    def run(self, *arguments):
        return quietly("docker", *arguments, cwd=self.folder)
