"""Classification of a DICOM file from its header: which files are unusable, and which series are skipped by default."""

import re

from pydicom import Dataset, uid

from data_prep.dicom import tags

STORAGE_PREFIX = "1.2.840.10008.5.1.4.1.1."
PHOTO_MODALITIES = ("OP", "XC", "DMS")
MODALITIES = {
    **{STORAGE_PREFIX + suffix: "CT" for suffix in ("2", "2.1", "2.2")},
    **{STORAGE_PREFIX + suffix: "MR" for suffix in ("4", "4.1", "4.4")},
    STORAGE_PREFIX + "481.3": "RTSTRUCT",
    **{STORAGE_PREFIX + suffix: "SEG" for suffix in ("66.4", "66.7")},
    **{STORAGE_PREFIX + "77.1.5." + suffix: "OP" for suffix in ("1", "2", "5", "6")},
    STORAGE_PREFIX + "77.1.4": "XC",
    STORAGE_PREFIX + "77.1.7": "DMS",
}
SCREEN_CAPTURE = "a screen capture or dose report (secondary capture)"
_EXCLUDED_IMAGE_TYPES = {
    "LOCALIZER": "a localizer",
    "SCOUT": "a localizer",
    "SCREEN SAVE": "a screen capture",
    "DOSE_INFO": "a dose report",
    "CT_SOM5 PROT": "a dose report",
    "PROJECTION IMAGE": "a projection",
    "MOSAIC": "a mosaic of slices; convert it with dcm2niix",
}
# "US" means unspecified. Scanners and ITK write it on ordinary CT.
_HU_RESCALE_TYPE = re.compile(r"|H\.?U\.?|HOUN.*|US|UNSPECIFIED|UNKNOWN|NONE")
_PROJECTION = re.compile(r"(?<![A-Z])(MIPS?|MIN[ _]?IP|MAX[ _]?IP)(?![A-Z])")
_PARAMETRIC_MAP = re.compile(
    r"(?<![A-Z])(R?CB[FV]|MTT|TTP|TTD|TMAX|BLOOD[ _]?(FLOW|VOLUME)|(PERFUSION|IODINE)[ _]?MAP|Z[ _]?EFF(ECTIVE)?"
    r"|EFF_ATOMIC_NUM|ELECTRON[ _]DENSITY|MAT_(SPECIFIC|FRACTIONAL|VALUE_BASED|MODIFIED))(?![A-Z])"
)


def is_secondary_capture(sop_class: str) -> bool:
    return (sop_class + ".").startswith(STORAGE_PREFIX + "7.")


def get_exclusion_reason(dataset: Dataset, sop_class: str, modality: str) -> str:
    """Describe a file that is no CT or MR slice, photograph or annotation. Return "" for a usable file."""
    if sop_class == uid.MediaStorageDirectoryStorage:
        return "a DICOMDIR index"
    if is_secondary_capture(sop_class):
        if modality not in PHOTO_MODALITIES and not _is_captured_slice(dataset, modality):
            return SCREEN_CAPTURE
    elif sop_class.startswith(STORAGE_PREFIX) and sop_class not in MODALITIES:
        return f"not a CT or MR image ({uid.UID(sop_class).name})"
    if modality in ("RTSTRUCT", "SEG"):
        return ""
    if modality not in ("CT", "MR", *PHOTO_MODALITIES):
        return f"not a CT or MR image (modality {modality})"
    for value in tags.get_code(dataset, "ImageType").upper().split("\\"):
        if value.strip() in _EXCLUDED_IMAGE_TYPES:
            return _EXCLUDED_IMAGE_TYPES[value.strip()]
    is_colour = (tags.get_uint16(dataset, "SamplesPerPixel") or 1) > 1
    return "a colour image" if is_colour and modality not in PHOTO_MODALITIES else ""


def _is_captured_slice(dataset: Dataset, modality: str) -> bool:
    """Whether a secondary capture has a position and original values. An 8-bit capture is windowed."""
    is_multi_frame = "PerFrameFunctionalGroupsSequence" in dataset
    return (
        modality in ("CT", "MR")
        and (tags.get_uint16(dataset, "BitsAllocated") or 0) > 8
        and (is_multi_frame or bool(tags.get_bytes(dataset, "ImagePositionPatient")))
    )


def get_skip_reason(dataset: Dataset, modality: str, frame_type: Dataset, transform: Dataset, mapping: Dataset) -> str:
    """Describe a slice that is an intensity projection, or CT in another unit than HU. Return "" for any other.

    Args:
        dataset: The file.
        modality: "CT" or "MR".
        frame_type: The frame's item of the frame type sequence, or ``dataset``.
        transform: The frame's item of PixelValueTransformationSequence, or ``dataset``.
        mapping: The frame's item of RealWorldValueMappingSequence, or ``dataset``.
    """
    image_type = (tags.get_code(frame_type, "FrameType") or tags.get_code(dataset, "ImageType")).upper()
    terms = f"{image_type} {tags.get_code(frame_type, 'VolumeBasedCalculationTechnique')}"
    # The source images of a perfusion or angiography protocol can carry the names of its results.
    if image_type.startswith("DERIVED"):
        terms += " " + tags.get_code(dataset, "SeriesDescription").upper()
    if _PROJECTION.search(terms) or image_type.split("\\")[3:4] in (["MAXIMUM"], ["MINIMUM"]):
        return "a maximum or minimum intensity projection (MIP)"
    if modality != "CT":
        return ""
    if match := _PARAMETRIC_MAP.search(terms):
        return f"a perfusion or material map ({match[0]}), not CT in HU"
    unit = tags.get_code(transform, "RescaleType").upper()
    if image_type.startswith("DERIVED") and "PERFUSION" in image_type and unit != "HU":
        return "a perfusion map, not CT in HU"
    if not _HU_RESCALE_TYPE.fullmatch(unit):
        return f"not CT in HU (RescaleType {unit})"
    for code in tags.get_items(mapping, "MeasurementUnitsCodeSequence") if mapping is not dataset else ():
        if (unit := tags.get_code(code, "CodeValue")) not in ("[hnsf'U]", "HU", ""):
            return f"not CT in HU (real-world unit {unit})"
    return ""
