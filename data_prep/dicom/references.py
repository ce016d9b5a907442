"""The UIDs by which a structure of an RTSTRUCT or SEG file identifies the series that it was drawn on."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

from pydicom import Dataset

from data_prep.dicom import tags
from data_prep.dicom.headers import Header

if TYPE_CHECKING:
    from data_prep.dicom.series import Series


class Match(IntEnum):
    """The evidence that a structure was drawn on a series, from weakest to strongest."""

    NONE = 0
    SIBLING = 1  # Drawn on another series in the same frame of reference.
    PATIENT = 2
    FRAME_OF_REFERENCE = 3
    SERIES = 4
    INSTANCE = 5
    FRAME = 6


def get_uids(items: Iterable[Dataset], keyword: str) -> frozenset[str]:
    return frozenset(tags.get_code(item, keyword) for item in items) - {""}


@dataclass(frozen=True)
class References:
    """``frames`` holds pairs of SOP instance UID and 1-based frame number."""

    instances: frozenset[str]
    frames: frozenset[tuple[str, float | None]]
    series: frozenset[str]
    frame_of_reference: str

    @classmethod
    def from_items(cls, images: list[Dataset], series: list[Dataset], frame_of_reference: str) -> References:
        frames = frozenset(
            (instance_uid, tags.get_optional_number(image, "ReferencedFrameNumber"))
            for image in images
            if (instance_uid := tags.get_code(image, "ReferencedSOPInstanceUID"))
        )
        instances = frozenset(instance_uid for instance_uid, _ in frames)
        return cls(instances, frames, get_uids(series, "SeriesInstanceUID"), frame_of_reference)

    def match_series(self, header: Header, series: Series) -> Match:
        """Decide by the most exact reference that both ``series`` and the annotation file ``header`` still have."""
        if not self.instances.isdisjoint(series.instance_uids):
            frames = ((image.header.instance_uid, image.frame + 1) for image in series.slices)
            return Match.INSTANCE if self.frames.isdisjoint(frames) else Match.FRAME
        has_other_images = bool(self.instances and series.instance_uids)
        if series.uid in self.series and not (has_other_images and series.part):
            return Match.SERIES
        has_other_series = has_other_images or bool(self.series and series.uid)
        if self.frame_of_reference and series.frame_of_reference:
            if self.frame_of_reference != series.frame_of_reference:
                return Match.NONE
            return Match.SIBLING if has_other_series else Match.FRAME_OF_REFERENCE
        if has_other_series:
            return Match.NONE
        if header.patient_id and series.patient_id:
            return Match.PATIENT if header.patient_id == series.patient_id else Match.NONE
        return Match.PATIENT if header.path.parent in series.files[0].parents else Match.NONE
