"""The outputs of a run: masks, DICOM objects, tables and reports."""

from pipeline.outputs.directory import OutputDirectory

__all__ = ["OutputDirectory"]
