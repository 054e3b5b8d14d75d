"""The same image with its layers compressed another way. Its config, and so its files and its ID in Docker, stay."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import zstandard

from builder import progress
from builder.oci.deflate import gzip_in_parallel
from builder.oci.image import Image, Layer
from builder.oci.layer import read_tar, write_layer
from builder.oci.layer_memo import LayerMemo
from builder.oci.layout import LocalStore
from builder.oci.manifest import ZSTD_LAYER
from builder.oci.unpacked import note_recompressed
from builder.parallel import cores, parallel_map

# Its window is 2 MiB. enroot refuses one above 128 MiB, and a node holds one for each layer that it is unpacking.
_LEVEL = 3
_MAX_WORKERS = 16


def has_zstd(image: Image) -> bool:
    return any(_is_zstd(layer) for layer in image.layers)


def as_zstd(image: Image) -> Image:
    """`image` must be in the local store."""
    is_ready = all(_is_zstd(layer) or _zstd_memo(layer).get() for layer in image.layers)
    return _converted(image, zstd_layer, None if is_ready else "Compress the layers with zstd")


def zstd_layer(layer: Layer) -> Layer:
    """`layer` must be in the local store."""

    def compress() -> Layer:
        store = LocalStore()
        packed = Layer(store.add_blob(_zstd(read_tar(store, layer.blob)), ZSTD_LAYER), layer.diff_id)
        # So a reader that knows no zstd costs this machine nothing.
        _gzip_memo(packed).get_or_make(lambda: layer)
        note_recompressed(layer.blob, packed.blob)
        return packed

    return layer if _is_zstd(layer) else _zstd_memo(layer).get_or_make(compress)


def without_zstd(image: Image) -> Image:
    """The image for a program that may know only gzip. Its digest depends on the cache, so it must not be published."""
    store = LocalStore()

    def convert(layer: Layer) -> Layer:
        if _is_zstd(layer):
            # Such a copy is read once, so speed counts for more than size.
            tar, quickly = read_tar(image.source, layer.blob), partial(gzip_in_parallel, level=1)
            return _gzip_memo(layer).get_or_make(lambda: write_layer(store, tar, quickly))
        if not store.has_blob(layer.blob):
            store.put_blob(layer.blob, image.source)
        return layer

    if not has_zstd(image):
        return image
    is_ready = all(_gzip_memo(layer).get() for layer in image.layers if _is_zstd(layer))
    return _converted(image, convert, None if is_ready else "Turn the zstd layers into gzip")


def _converted(image: Image, convert: Callable[[Layer], Layer], title: str | None) -> Image:
    with progress.task(title, image.size) if title else nullcontext(lambda _: None) as advance:

        def counted(layer: Layer) -> Layer:
            converted = convert(layer)
            advance(layer.blob.size)
            return converted

        largest_first = sorted(image.layers, key=lambda layer: -layer.blob.size)
        done = parallel_map(counted, largest_first, min(cores(), _MAX_WORKERS))
    blobs = {old.blob.digest: new.blob for old, new in zip(largest_first, done, strict=True)}
    manifest, store = image.manifest, LocalStore()
    content = manifest.model_copy(update={"layers": tuple(blobs[blob.digest] for blob in manifest.layers)}).to_bytes()
    if not store.has_blob(manifest.config):
        store.put_blob(manifest.config, image.source)
    store.put_manifest(content)
    return Image(content, store)


def _zstd(tar: Iterator[bytes]) -> Iterator[bytes]:
    compressor = zstandard.ZstdCompressor(level=_LEVEL).compressobj()
    yield from map(compressor.compress, tar)
    yield compressor.flush()


def _is_zstd(layer: Layer) -> bool:
    return layer.blob.media_type.endswith("zstd")


def _zstd_memo(layer: Layer) -> LayerMemo:
    return LayerMemo("zstd-layers", layer.blob.digest, zstandard.ZSTD_VERSION, _LEVEL)


def _gzip_memo(layer: Layer) -> LayerMemo:
    return LayerMemo("layers-without-zstd", layer.blob.digest)
