"""An image's packages, read from the bill of materials that is attached to it."""

import json
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import unquote

from builder.errors import InputError
from builder.oci.referrers import Referrers
from builder.publish.sbom import SBOM_MEDIA_TYPE


def attached_purls(referrers: Referrers, digest: str) -> list[str] | None:
    """A scanner may attach a bill too. It names packages its own way, so ours comes first."""
    documents = list(referrers.documents(digest, SBOM_MEDIA_TYPE))
    if not documents:
        return None
    ours = [document for document in documents if b'"name":"build-images"' in document]
    try:
        components = json.loads((ours or documents)[0]).get("components", ())
        return [component["purl"].partition("?")[0] for component in components if "purl" in component]
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise InputError(f"The bill of materials attached to {digest} is not valid CycloneDX.") from None


def attached_packages(referrers: Referrers, digest: str) -> dict[str, str] | None:
    purls = attached_purls(referrers, digest)
    return None if purls is None else versions_by_name(purls)


def versions_by_name(purls: Iterable[str]) -> dict[str, str]:
    """A name is like `pypi/numpy` or `deb/debian/openssl`. Two Pythons can each have a version of one package."""
    found = defaultdict(set)
    for purl in purls:
        name, _, version = purl.removeprefix("pkg:").partition("@")
        found[unquote(name)].add(unquote(version) or "unknown")
    return {name: ", ".join(sorted(found[name])) for name in sorted(found)}
