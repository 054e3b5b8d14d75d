"""What the builder needs from whatever runs containers, in terms that name no engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from builder.errors import EnvironmentFault
from builder.oci.image import Image, Layer
from builder.rules.spellings import Launcher

# Each key is a path in the container, and its value is the content or the file on this machine that has it.
GivenFiles = Mapping[str, bytes | Path]


@dataclass(frozen=True)
class Gpus:
    # This is "all", a count or "device=0,1", as `docker run --gpus` takes them.
    selection: str = "all"
    # Where CDI devices are named, they replace the selection.
    cdi_devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Owner:
    """An account of this machine."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()


@dataclass(frozen=True)
class Invocation:
    """A command, and the container that it needs. By default that has no network and no GPU."""

    command: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    # None leaves the user to the image.
    user: str | None = None
    online: bool = False
    gpus: Gpus | None = None
    # A larger /dev/shm is what ranks and DataLoader workers exchange tensors through.
    large_shared_memory: bool = False
    # Each is HOST:CONTAINER, with :ro after it for a folder that must not be written to.
    mounts: Sequence[str] = ()
    files: GivenFiles = field(default_factory=dict)
    # After a success, the files in each of these folders of the container are copied to that folder of this machine.
    outputs: Mapping[str, Path] = field(default_factory=dict)
    deadline_seconds: float = 3600
    # In place of `user`, an attached run takes whichever user makes its files in the mounts belong to this account.
    owner: Owner | None = None


@dataclass(frozen=True)
class Ending:
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool = False


class StartRefused(EnvironmentFault):
    """The engine did not start the container. Its own words tell whether the image is the cause."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


class Session(Protocol):
    """A running container. Several threads may use it at once."""

    def output_of(self, command: Sequence[str], files: GivenFiles) -> Iterator[bytes]:
        """What the command prints once the files are in place. Its failure is an error."""


class Engine(Protocol):
    """An engine starts nothing until it is used, so work that is all cached needs none."""

    @property
    def launcher(self) -> Launcher:
        """What evidence calls this engine."""

    @property
    def arch(self) -> str: ...

    @property
    def is_remote(self) -> bool:
        """Whether its containers run on another machine, whose GPUs cannot be probed from here."""

    def identify(self, image: Image) -> str:
        """A few words on how the engine knows that what it runs is exactly this image."""

    def gpu_access(self, gpus: Gpus) -> str:
        """What evidence calls the way in which a container gets these GPUs."""

    def run(self, image: Image, invocation: Invocation, on_stderr: Callable[[str], object] = ...) -> Ending:
        """Run the command once, bypassing the image's entrypoint."""

    def session(self, image: Image, invocation: Invocation) -> AbstractContextManager[Session]:
        """A container for several commands, in place of the invocation's own."""

    def run_to_layer(self, image: Image, invocation: Invocation) -> tuple[Ending, Layer | None]:
        """Run the command once. If it succeeds, what it changed becomes a layer of the local store."""

    def run_attached(self, image: Image, invocation: Invocation) -> int:
        """Run the command, or else the image's own, on this terminal, and return its exit code."""

    def prune(self) -> int:
        """Drop the images that were loaded and the containers that killed runs left. It returns how many images."""
