"""Write an image as one file that a cluster can run or carry in, with a sidecar that ties it to the digest."""

from builder.export.exporter import Exported, export_image

__all__ = ["Exported", "export_image"]
