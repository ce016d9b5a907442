"""The MONAI parts of dualclaw. Importing the package itself does not import torch."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.workflows.segmenter import Segmenter

__all__ = ["Segmenter"]


def __getattr__(name: str) -> Any:
    if name == "Segmenter":
        from pipeline.workflows.segmenter import Segmenter

        return Segmenter
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
