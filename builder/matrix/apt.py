"""An entry of `apt` in matrix.toml: a package, with an exact version, a least version or neither."""

from typing import Annotated

from pydantic import AfterValidator

from builder.matrix.schedulers import shaped
from builder.rules.spellings import Text

_AT_LEAST = ">="
_SHAPE = r"[a-z0-9][a-z0-9+.-]+(:[a-z0-9]+)?( *= *[A-Za-z0-9.+:~*-]+| *>= *([0-9]+:)?[0-9][A-Za-z0-9.+~-]*(?<!-))?"

AptPackage = Annotated[
    Text,
    shaped(_SHAPE, "an apt package, PACKAGE=VERSION or PACKAGE>=VERSION"),
    AfterValidator(lambda entry: entry.replace(" ", "")),
]


def to_install(entries: tuple[str, ...]) -> list[str]:
    """What `apt-get install` is given. It knows no least version, and takes the newest."""
    return sorted({entry.partition(_AT_LEAST)[0] for entry in entries})


def least_versions(entries: tuple[str, ...]) -> list[tuple[str, str]]:
    parts = (entry.partition(_AT_LEAST) for entry in entries)
    return sorted({(name, version) for name, _, version in parts if version})
