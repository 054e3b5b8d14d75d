"""A CycloneDX bill of materials, from the packages that the audit found in the image."""

from collections.abc import Sequence
from urllib.parse import quote

from builder import __version__
from builder.audit import Audit
from builder.audit.packages import Package
from builder.oci.manifest import canonical_json

SBOM_MEDIA_TYPE = "application/vnd.cyclonedx+json"


def purls(packages: Sequence[Package]) -> dict[str, Package]:
    is_ubuntu = any(package.name == "libc6" and "ubuntu" in package.version for package in packages)
    namespaces = {"pypi": "", "deb": "ubuntu/" if is_ubuntu else "debian/"}
    return {f"pkg:{it.kind}/{namespaces[it.kind]}{quote(it.name)}@{quote(it.version, safe=':')}": it for it in packages}


def sbom(name: str, digest: str, audit: Audit) -> bytes:
    """It has no time or serial number, so publishing again attaches nothing new."""
    components = {
        purl: {"type": "library", "bom-ref": purl, "name": package.name, "version": package.version, "purl": purl}
        for purl, package in purls(audit.packages).items()
    }
    return canonical_json(
        {
            "bomFormat": "CycloneDX",
            "specVersion": "1.6",
            "version": 1,
            "metadata": {
                "component": {"type": "container", "name": name, "version": digest},
                "tools": {"components": [{"type": "application", "name": "build-images", "version": __version__}]},
            },
            "components": [components[purl] for purl in sorted(components)],
        }
    )
