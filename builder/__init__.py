"""Build PyTorch training images, test them on real GPUs, and only then publish tags."""

from builder.released.importing import install

__version__ = "0.2.0.dev0"

install()
