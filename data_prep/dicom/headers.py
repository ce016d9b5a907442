"""The content type, geometry and pixel layout of one DICOM file, parsed without reading its pixels."""

import os
import struct
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, cast

from pydicom import Dataset, FileDataset, uid
from pydicom.filereader import read_partial

from data_prep.dicom import content_type, tags
from data_prep.errors import InputError
from data_prep.io.volumes import SYNTHETIC_MARK

EXPORT_AGAIN = "Export or copy it again"

# Tags that can distinguish two phases of the same anatomy: (functional group or None, tag).
_PHASE_TAGS = (
    (None, "StudyInstanceUID"),
    (None, "FrameOfReferenceUID"),
    ("FrameContentSequence", "StackID"),
    ("FrameContentSequence", "TemporalPositionIndex"),
    (None, "TemporalPositionIdentifier"),
    (None, "EchoNumbers"),
    ("MREchoSequence", "EffectiveEchoTime"),
    (None, "EchoTime"),
    ("MRImageFrameTypeSequence", "FrameType"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("CardiacSynchronizationSequence", "NominalPercentageOfCardiacPhase"),
    ("FrameContentSequence", "FrameAcquisitionNumber"),
    (None, "AcquisitionNumber"),
    (None, "ConvolutionKernel"),
    (None, "ImageType"),
    (None, "SeriesNumber"),
    (None, "SeriesDescription"),
    (None, "TriggerTime"),
    (None, "AcquisitionTime"),
)
# No other tag is read from a file, so no name, birth date or accession number can reach a message.
_PARSED_TAGS = [
    tags.get_tag(keyword)
    for keyword in (
        *("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "Modality", "Manufacturer", "PatientID"),
        *("InstanceNumber", "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness"),
        *("Rows", "Columns", "SamplesPerPixel", "NumberOfFrames", "BitsAllocated", "BitsStored", "PixelRepresentation"),
        *("RescaleSlope", "RescaleIntercept", "RescaleType", "ModalityLUTSequence"),
        *("PixelPaddingValue", "PixelPaddingRangeLimit", "PhotometricInterpretation"),
        *("BurnedInAnnotation", "LossyImageCompression", "RealWorldValueMappingSequence"),
        *("ConcatenationUID", "InConcatenationNumber", "InConcatenationTotalNumber"),
        *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
        *(keyword for _, keyword in _PHASE_TAGS),
    )
]
_KINDS: dict[str, Literal["rtstruct", "seg", "photo"]] = {"RTSTRUCT": "rtstruct", "SEG": "seg"}
_KINDS |= dict.fromkeys(content_type.PHOTO_MODALITIES, "photo")
_HEAD_BYTES = 32 * 1024
_PIXEL_DATA, _STRUCTURE_SET_ROIS = 0x7FE00010, 0x30060020
_UNDEFINED_LENGTH = 0xFFFFFFFF


class CorruptFileError(InputError):
    """A DICOM file that cannot be used, with its series UID if that is readable."""

    def __init__(self, message: str, series_uid: str = "") -> None:
        super().__init__(message)
        self.series_uid = series_uid


class ConcatenationPart(NamedTuple):
    """One of the files that a multi-frame object was split into. ``total`` is 0 if the file does not record it."""

    uid: str
    number: int
    total: int


@dataclass(frozen=True, slots=True, kw_only=True)
class PixelLayout:
    """The offset, length and encoding of a file's pixel data."""

    syntax: str
    offset: int
    length: int
    encapsulated: bool
    frames: int
    rows: int
    columns: int
    bits_allocated: int
    bits_stored: int
    signed: bool
    padding: tuple[int, int] | None


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Slice:
    """One plane: a classic file, or one frame of a multi-frame file. Geometry is in LPS millimetres, as tagged."""

    header: Header
    pixels: PixelLayout
    frame: int
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, float]  # Per column, then per row: the reverse of PixelSpacing.
    thickness: float
    rescale: tuple[float, float] | None
    skip_reason: str
    phase: tuple[bytes, ...]
    order: float | None
    time: str

    @property
    def path(self) -> Path:
        return self.header.path


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Header:
    """One file. ``slices`` is empty unless it is an image; ``reason`` describes an "other" file."""

    path: Path
    kind: Literal["image", "rtstruct", "seg", "photo", "other"]
    reason: str = ""
    modality: str
    sop_class: str
    instance_uid: str
    series_uid: str
    study_uid: str
    frame_of_reference: str
    patient_id: str
    number: int | None
    description: str
    synthetic: bool
    burned_in_annotation: bool
    lossy: bool
    concatenation: ConcatenationPart | None
    slices: list[Slice] = field(default_factory=list, repr=False)


def read_header(path: Path) -> Header | None:
    """Read a file up to its pixels, and check that the pixel data is complete.

    Returns:
        None if the file is not DICOM.

    Raises:
        InputError: If it is DICOM, but truncated or without valid geometry.
    """
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            return _parse_header(path, file, head) if _is_dicom(head) else None
    except InputError:
        raise
    except OSError as error:
        if error.strerror:
            raise CorruptFileError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    except Exception:  # pydicom raises a dozen types on corrupt files, and quotes their content.
        pass
    raise CorruptFileError(f"{path} is truncated or corrupt: its DICOM header cannot be read. {EXPORT_AGAIN}.")


def _is_dicom(head: bytes) -> bool:
    if head[128:132] == b"DICM":
        return True
    # Older exports have no preamble, and start with one of the first elements of group 2 or 8.
    if len(head) < 8:
        return False
    group, element, length = struct.unpack("<HHL", head[:8])
    return (
        group in (2, 8) and element <= 0x18 and (0 < length < 256 or head[4:6] in (b"UL", b"OB", b"UI", b"CS", b"DA"))
    )


def _read_until_pixels(source: BinaryIO) -> tuple[FileDataset, tuple[int, int] | None]:
    """Return the tags in ``_PARSED_TAGS``, and the offset and length of the pixel data if it was reached."""
    pixel_elements: list[tuple[int, bool]] = []

    def is_last_element(tag: int, vr: str | None, length: int) -> bool:
        if int.__eq__(tag, _PIXEL_DATA):  # pydicom's own comparison is a Python call, made for every element.
            pixel_elements.append((length, vr is not None))
            return True
        return int.__eq__(tag, _STRUCTURE_SET_ROIS)  # An RTSTRUCT has no parsed tag from here on, but long sequences.

    source.seek(0)
    dataset = read_partial(source, is_last_element, force=True, specific_tags=_PARSED_TAGS)  # type: ignore[arg-type]
    if not pixel_elements:
        return dataset, None
    length, is_explicit_vr = pixel_elements[-1]
    return dataset, ((dataset.buffer or source).tell() + (12 if is_explicit_vr else 8), length)


def _parse_header(path: Path, file: BinaryIO, head: bytes) -> Header:
    # In a file, pydicom makes a system call for every element. Most headers fit into the head, where it makes none.
    pixel_data = None
    with suppress(Exception):
        dataset, pixel_data = _read_until_pixels(BytesIO(head))
    if pixel_data is None:
        dataset, pixel_data = _read_until_pixels(file)
    header = _build_header(path, dataset)
    if header.kind != "image":
        return header

    def build_error(cause: str, remedy: str = EXPORT_AGAIN) -> CorruptFileError:
        return CorruptFileError(f"{path} {cause}. {remedy}.", header.series_uid)

    if not pixel_data:
        raise build_error("is truncated: it has no pixel data")
    pixels = read_layout(dataset, offset=pixel_data[0], length=pixel_data[1])
    stream = cast(BinaryIO, dataset.buffer) if pixels.syntax == uid.DeflatedExplicitVRLittleEndian else file
    if not (pixels.rows and pixels.columns and 0 < pixels.bits_stored <= pixels.bits_allocated):
        raise build_error("has no valid Rows, Columns, BitsStored or BitsAllocated")
    if pixels.bits_allocated not in (8, 16, 32):
        raise build_error(f"has {pixels.bits_allocated}-bit pixels", "Export it with 16 bits allocated")
    if (data_length := _measure_pixel_data(stream, pixels)) is None:
        raise build_error("is truncated: part of its pixel data is missing")
    if tags.get_items(dataset, "ModalityLUTSequence"):
        raise build_error("maps its values through a look-up table", "Export it with a rescale slope and intercept")
    is_capture = content_type.is_secondary_capture(header.sop_class)
    try:
        slices = read_slices(dataset, header, replace(pixels, length=data_length) if pixels.encapsulated else pixels)
    except ValueError:
        if is_capture:
            return replace(header, kind="other", reason=content_type.SCREEN_CAPTURE)
        if "DERIVED" in tags.get_code(dataset, "ImageType") and not tags.get_bytes(dataset, "ImagePositionPatient"):
            return replace(header, kind="other", reason="a derived image without ImagePositionPatient")
        raise build_error(
            "lacks a valid ImagePositionPatient, ImageOrientationPatient, PixelSpacing or rescale",
            "Export the series again with these tags kept",
        ) from None
    if is_capture and header.modality == "CT" and slices[0].rescale is None:
        return replace(header, kind="other", reason=content_type.SCREEN_CAPTURE)
    header.slices.extend(slices)
    return header


def _build_header(path: Path, dataset: Dataset) -> Header:
    sop_class = tags.get_code(dataset, "SOPClassUID") or tags.get_code(dataset.file_meta, "MediaStorageSOPClassUID")
    modality, class_modality = tags.get_code(dataset, "Modality").upper(), content_type.MODALITIES.get(sop_class, "")
    if not modality or class_modality in content_type.PHOTO_MODALITIES:
        modality = class_modality
    if not modality and not sop_class.startswith(("1.2.840.10008.1.3.10", content_type.STORAGE_PREFIX)):
        raise CorruptFileError(f"{path} is truncated: it has no Modality or storage SOPClassUID. {EXPORT_AGAIN}.")
    reason = content_type.get_exclusion_reason(dataset, sop_class, modality)
    concatenation = None
    if part_number := tags.get_uint16(dataset, "InConcatenationNumber"):
        total = tags.get_uint16(dataset, "InConcatenationTotalNumber") or 0
        concatenation = ConcatenationPart(tags.get_code(dataset, "ConcatenationUID"), part_number, total)
    number = tags.get_optional_number(dataset, "SeriesNumber")
    return Header(
        path=path,
        kind="other" if reason else _KINDS.get(modality, "image"),
        reason=reason,
        modality=modality,
        sop_class=sop_class,
        instance_uid=tags.get_code(dataset, "SOPInstanceUID"),
        series_uid=tags.get_code(dataset, "SeriesInstanceUID"),
        study_uid=tags.get_code(dataset, "StudyInstanceUID"),
        frame_of_reference=tags.get_code(dataset, "FrameOfReferenceUID"),
        patient_id=tags.get_text(dataset, "PatientID"),
        number=None if number is None else int(number),
        description=tags.get_text(dataset, "SeriesDescription"),
        synthetic=tags.get_code(dataset, "Manufacturer") == SYNTHETIC_MARK,
        burned_in_annotation=tags.get_code(dataset, "BurnedInAnnotation").upper() == "YES",
        lossy=tags.get_code(dataset, "LossyImageCompression") == "01",
        concatenation=concatenation,
    )


def read_layout(dataset: Dataset, *, offset: int, length: int) -> PixelLayout:
    signed = bool(tags.get_uint16(dataset, "PixelRepresentation"))
    # The padding value has the sign of the pixels, whichever of US and SS it was written as.
    keywords = ("PixelPaddingValue", "PixelPaddingRangeLimit")
    bounds = [bound for keyword in keywords if (bound := tags.get_uint16(dataset, keyword, signed=signed)) is not None]
    bits = tags.get_uint16(dataset, "BitsAllocated") or 0
    return PixelLayout(
        syntax=tags.get_code(dataset.file_meta, "TransferSyntaxUID"),
        offset=offset,
        length=length,
        encapsulated=length == _UNDEFINED_LENGTH,
        frames=max(1, int(tags.get_optional_number(dataset, "NumberOfFrames") or 1)),
        rows=tags.get_uint16(dataset, "Rows") or 0,
        columns=tags.get_uint16(dataset, "Columns") or 0,
        bits_allocated=bits,
        bits_stored=tags.get_uint16(dataset, "BitsStored") or bits,
        signed=signed,
        padding=(min(bounds), max(bounds)) if bounds else None,
    )


def _measure_pixel_data(stream: BinaryIO, pixels: PixelLayout) -> int | None:
    """Return the length of the pixel data, or None if the file ends before it does."""
    stream.seek(0, os.SEEK_END)
    size = stream.tell()
    if not pixels.encapsulated:
        expected_length = pixels.frames * pixels.rows * pixels.columns * pixels.bits_allocated // 8
        return expected_length if expected_length <= min(pixels.length, size - pixels.offset) else None
    position = pixels.offset
    while position + 8 <= size:
        stream.seek(position)
        item, length = struct.unpack("<4sL", stream.read(8))
        if item != b"\xfe\xff\x00\xe0":
            return position - pixels.offset if item == b"\xfe\xff\xdd\xe0" else None
        position += 8 + length
    return None


def read_slices(dataset: Dataset, header: Header, pixels: PixelLayout) -> list[Slice]:
    """Return a file's slices, from its tags or functional groups. Raises ValueError for invalid geometry."""
    shared = tags.get_items(dataset, "SharedFunctionalGroupsSequence")
    groups = [[item, *shared] for item in tags.get_items(dataset, "PerFrameFunctionalGroupsSequence")] or [shared]
    if len(groups) != pixels.frames:
        raise ValueError("PerFrameFunctionalGroupsSequence differs in length from NumberOfFrames.")
    return [_read_slice(dataset, group, header, pixels, frame) for frame, group in enumerate(groups)]


def _read_slice(dataset: Dataset, groups: list[Dataset], header: Header, pixels: PixelLayout, frame: int) -> Slice:
    def get_group_item(sequence: str | None) -> Dataset:
        if not (groups and sequence):
            return dataset
        return next((item for group in groups for item in tags.get_items(group, sequence)), dataset)

    measures, transform = get_group_item("PixelMeasuresSequence"), get_group_item("PixelValueTransformationSequence")
    position = tags.get_numbers(get_group_item("PlanePositionSequence"), "ImagePositionPatient")
    orientation = tags.get_numbers(get_group_item("PlaneOrientationSequence"), "ImageOrientationPatient")
    per_row, per_column = tags.get_numbers(measures, "PixelSpacing")
    slope, intercept = tags.get_numbers(transform, "RescaleSlope"), tags.get_numbers(transform, "RescaleIntercept")
    a, b, c, d, e, f = orientation
    skew = max(abs(a * a + b * b + c * c - 1), abs(d * d + e * e + f * f - 1), abs(a * d + b * e + c * f))
    if len(position) != 3 or skew > 0.02 or min(per_row, per_column) <= 0 or slope[:1] == (0,):
        raise ValueError("The position, orientation, spacing or rescale slope is invalid.")
    rescale = ((*slope, 1.0)[0], (*intercept, 0.0)[0]) if slope or intercept else None
    if header.modality == "MR" and tags.get_code(dataset, "PhotometricInterpretation") == "MONOCHROME1":
        # Mirror the stored range, so that air is darkest. HU do not depend on how they are displayed.
        factor, offset = rescale or (1.0, 0.0)
        rescale = -factor, offset + factor * (-1 if pixels.signed else 2**pixels.bits_stored - 1)
    frame_type = get_group_item(f"{header.modality}ImageFrameTypeSequence" if header.modality in ("CT", "MR") else None)
    mappings = tags.get_items(dataset, "RealWorldValueMappingSequence")
    mapping = mappings[0] if mappings else get_group_item("RealWorldValueMappingSequence")
    return Slice(
        header=header,
        pixels=pixels,
        frame=frame,
        position=position,
        orientation=orientation,
        spacing=(per_column, per_row),
        thickness=abs(tags.get_optional_number(measures, "SliceThickness") or 0.0),
        rescale=rescale,
        skip_reason=content_type.get_skip_reason(dataset, header.modality, frame_type, transform, mapping),
        phase=tuple(
            tags.get_bytes(get_group_item(group), keyword) if groups or not group else b""
            for group, keyword in _PHASE_TAGS
        ),
        order=frame if pixels.frames > 1 else tags.get_optional_number(dataset, "InstanceNumber"),
        time=tags.get_code(dataset, "AcquisitionTime"),
    )
