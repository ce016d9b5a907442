"""Attributes shared by the SEG and RTSTRUCT writers: patient, study, slice references and equipment."""

import colorsys
import uuid
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydicom import DataElement, Dataset, config, dcmread, uid

from data_prep.dicom import tags
from data_prep.dicom.headers import Slice
from data_prep.errors import InputError

if TYPE_CHECKING:
    from data_prep.dicom.series import Series

SOFTWARE = "dualclaw"
_REQUIRED_KEYWORDS = (
    *("PatientName", "PatientID", "PositionReferenceIndicator"),
    *("StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
# Also required, but copied without validation: pydicom logs an invalid value of these VRs verbatim.
_UNVALIDATED_VRS = {"PatientBirthDate": "DA", "PatientSex": "CS", "StudyDate": "DA", "StudyTime": "TM"}
_OPTIONAL_KEYWORDS = (
    *("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod"),
    *("DeidentificationMethodCodeSequence", "LongitudinalTemporalInformationModified"),
)
_LONG_STRING_BYTES, _SHORT_TEXT_BYTES = 64, 1024


def build_item(**values: Any) -> Dataset:
    dataset = Dataset()
    dataset.update(values)  # type: ignore[arg-type]  # pydicom's hints omit keywords.
    return dataset


def is_own_output(dataset: Dataset) -> bool:
    return SOFTWARE in (tags.get_code(dataset, "Manufacturer"), tags.get_code(dataset, "ManufacturerModelName"))


def get_software_version() -> str:
    return version(SOFTWARE)


def format_series_description(series: Series, trial: bool, quality_warnings: Sequence[str]) -> str:
    """Return the SeriesDescription, which a PACS shows in its list, within the length limit of the LO type."""
    flags = {"DOUBTFUL": bool(quality_warnings), "TRIAL MODEL": trial, "SYNTHETIC": series.synthetic}
    terms = [term for term, applies in flags.items() if applies]
    text = f"{SOFTWARE}: {', '.join([*terms, 'automatic', 'research only'])}"
    return text if len(text) <= _LONG_STRING_BYTES else text.replace("automatic, ", "")


def format_warnings(quality_warnings: Sequence[str]) -> str:
    """Return the warnings as one value of the ST type."""
    return _truncate_text(" ".join(["DOUBTFUL:", *quality_warnings]), _SHORT_TEXT_BYTES)


def get_label_color(value: int) -> tuple[int, int, int]:
    """Return the RGB colour of a label. Hues start at red and advance by the golden angle."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb((value - 1) * 0.382 % 1, 0.8, 0.95))
    return red, green, blue


def format_long_string(name: str) -> str:
    """Return ``name`` as a valid LO value: no backslash or control character, and 64 bytes at most."""
    return _truncate_text(name, _LONG_STRING_BYTES) or "unnamed"


def _truncate_text(text: str, byte_count: int) -> str:
    printable = "".join(character if character.isprintable() and character != "\\" else " " for character in text)
    return printable.encode()[:byte_count].decode(errors="ignore").strip()


def get_source_planes(series: Series, mask: np.ndarray, label_names: Mapping[int, str]) -> np.ndarray:
    """Return ``mask``, which is on the scan's grid, as ``[slice, row, column]`` on the source slices."""
    planes = series.to_slices(mask).T
    mask_values = {int(value) for plane in planes if plane.any() for value in np.unique(plane[plane != 0])}
    if not label_names or not mask_values <= set(label_names):
        raise InputError(f"The mask has the labels {sorted(mask_values)}, but label_names has {sorted(label_names)}.")
    return planes


def copy_identity(series: Series) -> Dataset:
    """Return the patient, study and frame of reference of ``series``, by which a PACS indexes a result."""
    source = _read_source(series.files[0])
    dataset = build_item(SpecificCharacterSet="ISO_IR 192")
    for keyword in (*_REQUIRED_KEYWORDS, *(keyword for keyword in _OPTIONAL_KEYWORDS if source.get(keyword))):
        value = source.get(keyword)
        # As text, so that a name is re-encoded and not copied in the source's character set.
        setattr(dataset, keyword, str(value or "") if keyword == "PatientName" else value or "")
    for keyword, vr in _UNVALIDATED_VRS.items():
        dataset.add(DataElement(keyword, vr, tags.get_code(source, keyword), validation_mode=config.IGNORE))
    for code in dataset.get("DeidentificationMethodCodeSequence", ()):
        code.decode()
    has_method = "DeidentificationMethod" in dataset or "DeidentificationMethodCodeSequence" in dataset
    if dataset.get("PatientIdentityRemoved") == "YES" and not has_method:  # The standard requires one of the two.
        dataset.DeidentificationMethod = "Not recorded in the source images"
    dataset.StudyInstanceUID = series.study_uid or _derive_uid(series, "study")
    dataset.FrameOfReferenceUID = series.frame_of_reference or _derive_uid(series, "frame of reference")
    return dataset


def get_lossy_compression(series: Series) -> Dataset:
    """Return the attributes by which a derived image records lossy compression of its source (PS3.3, C.8.20.2.2)."""
    lossy_syntaxes = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
    for image in series.slices:
        if image.header.lossy or image.pixels.syntax in lossy_syntaxes:
            source, keywords = _read_source(image.path), ("LossyImageCompressionRatio", "LossyImageCompressionMethod")
            return build_item(
                LossyImageCompression="01", **{key: source.get(key) for key in keywords if source.get(key)}
            )
    return build_item(LossyImageCompression="00")


def _read_source(path: Path) -> Dataset:
    try:
        return dcmread(path, force=True, stop_before_pixels=True)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Keep it until the run ends.") from None


def get_series_uid(series: Series) -> str:
    return series.uid or _derive_uid(series, "series")


def build_reference(series: Series, image: Slice, *, frame: bool = True) -> Dataset:
    """Return the sequence item that references the slice ``image``, or with ``frame=False`` its file."""
    reference = build_item(
        ReferencedSOPClassUID=image.header.sop_class
        or (uid.CTImageStorage if series.modality == "ct" else uid.MRImageStorage),
        ReferencedSOPInstanceUID=image.header.instance_uid or _derive_uid(series, image.path.name),
    )
    if frame and image.pixels.frames > 1:
        reference.ReferencedFrameNumber = image.frame + 1
    return reference


def build_file_references(series: Series) -> list[Dataset]:
    slice_by_header = {image.header: image for image in series.slices}
    return [build_reference(series, image, frame=False) for image in slice_by_header.values()]


def _derive_uid(series: Series, purpose: str) -> str:
    """Replace a UID that an anonymiser emptied, identically in every file written for ``series`` (PS3.5, B.2)."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_URL, ascii((str(series.files[0].absolute()), purpose))).int}"
