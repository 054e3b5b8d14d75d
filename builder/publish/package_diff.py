"""Which packages differ between two images, from what is attached or else from the layers that differ."""

from collections.abc import Mapping, Sequence

from builder.audit.packages import all_packages
from builder.judge.makeup import Makeup
from builder.loader.contents import Content, Files
from builder.oci import dpkg
from builder.oci.entries import TarEntry
from builder.oci.filesystem import FileSystem
from builder.oci.image import Image
from builder.oci.referrers import Referrers
from builder.oci.store import Store
from builder.publish.makeups import detailed_layers
from builder.publish.package_list import attached_purls, versions_by_name
from builder.publish.sbom import purls
from builder.rules.versions import Change, changes_between


def billed_changes(old: list[str] | None, new: list[str] | None) -> list[Change] | None:
    """None unless both images have a bill of materials."""
    return None if old is None or new is None else changes_between(versions_by_name(old), versions_by_name(new))


def package_changes(
    images: Sequence[Image], makeups: Sequence[Makeup], bills: Sequence[list[str] | None]
) -> list[Change]:
    """A package that lies in a shared layer looks the same on both sides, however little is known of it."""
    has_status = [_has_dpkg_status(makeup) for makeup in makeups]
    sides = []
    for image, makeup, bill, is_read in zip(images, makeups, bills, has_status, strict=True):
        texts = {path: facts.text for path, facts in makeup.files.items() if _tells_of_packages(path)}
        debian = [purl for purl in bill or () if purl.startswith("pkg:deb/")] if any(has_status) and not is_read else []
        if any(has_status) and not is_read and bill is None:
            texts[dpkg.STATUS] = _dpkg_status_below(image)
        sides.append(versions_by_name([*purls(all_packages(_as_files(texts))), *debian]))
    return changes_between(*sides)


def _has_dpkg_status(makeup: Makeup) -> bool:
    return dpkg.STATUS in makeup.files and bool(makeup.files[dpkg.STATUS].text)


def _tells_of_packages(path: str) -> bool:
    return path == dpkg.STATUS or path.endswith((".dist-info", ".egg-info", ".dist-info/METADATA", "-info/PKG-INFO"))


def _dpkg_status_below(image: Image) -> str:
    """Only this needs a shared layer: apt ran in one image alone, and the other has no bill of materials."""
    for blob in reversed(image.manifest.layers):
        for entry, detail in detailed_layers(image, [blob])[blob.digest]:
            if entry.path == dpkg.STATUS:
                return detail.text
    return ""


def _as_files(texts: Mapping[str, str]) -> Files:
    files: Files = FileSystem()
    members = (
        (TarEntry(path, "file" if text else "folder"), Content(data=text.encode())) for path, text in texts.items()
    )
    files.add_layer(0, members)
    return files


def bill_of(image: Image) -> list[str] | None:
    return attached_purls(Referrers(image.source), image.digest) if isinstance(image.source, Store) else None
