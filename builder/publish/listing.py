"""The names of an image's files. They are attached when it is published, so that nobody pulls it to learn them."""

import gzip
import zlib

from builder.documents import Document
from builder.errors import InputError
from builder.loader.contents import is_scanned, scanned_entries
from builder.oci.entries import Kind, TarEntry
from builder.oci.image import Image
from builder.oci.layout import Layout
from builder.oci.manifest import Descriptor, canonical_json
from builder.oci.referrers import attach, attachments
from builder.oci.store import Store

LISTING_MEDIA_TYPE = "application/vnd.build-images.files.v1+json+gzip"

# Each entry comes with whether it is native code.
ListedLayer = list[tuple[TarEntry, bool]]


class FileListing(Document):
    # Each layer is under its digest. A row has the fields of a TarEntry, and then whether the file is native code.
    layers: dict[str, list[tuple[str, Kind, int, int, int, int, str, bool]]]


def attach_listing(store: Store, image: Image) -> None:
    if next(attachments(store, image.digest, LISTING_MEDIA_TYPE), None) is None:
        layers = {
            blob.digest: [(*entry, is_native) for entry, is_native in scanned_entries(image.source, blob)]
            for blob in image.manifest.layers
        }
        content = canonical_json(FileListing.model_construct(layers=layers).to_json())
        attach(store, image, LISTING_MEDIA_TYPE, gzip.compress(content, 6, mtime=0))


def listed_layers(wanted: list[Descriptor], *images: Image) -> dict[str, ListedLayer]:
    """Those of the layers whose entries can be had without a pull. Each of the images has them all."""
    found: dict[str, ListedLayer] = {}
    for image in images:
        if any(blob.digest not in found for blob in wanted):
            found |= _attached_layers(image)
    local = next((image for image in images if isinstance(image.source, Layout)), None)
    for blob in wanted:
        if blob.digest not in found and (local or is_scanned(blob)):
            found[blob.digest] = scanned_entries((local or images[0]).source, blob)
    return found


def _attached_layers(image: Image) -> dict[str, ListedLayer]:
    store = image.source
    if not (isinstance(store, Store) and (packed := next(attachments(store, image.digest, LISTING_MEDIA_TYPE), None))):
        return {}
    origin = f"The list of files attached to {image.digest}"
    try:
        listing = FileListing.parse(gzip.decompress(packed), origin)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{origin} is damaged: {error}") from None
    return {digest: [(TarEntry._make(row[:-1]), row[-1]) for row in rows] for digest, rows in listing.layers.items()}
