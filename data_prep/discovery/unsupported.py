"""Recognising annotation files in formats that have no reader, so that they are not skipped silently."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePath

from data_prep.discovery import words
from data_prep.discovery.pairing import split_suffixes

_HEADER_BYTES = 1 << 20
_FORMATS_BY_SUFFIX = {".roi": "ImageJ ROI", ".geojson": "GeoJSON", ".fcsv": "3D Slicer markups", ".ndpa": "NDPA"}
_FORMATS_BY_CONTENT = {
    ".json": {
        "LabelMe JSON": rb'"shapes"\s*:\s*\[',
        "COCO JSON": rb'"(category_id|iscrowd|coco_url)"\s*:|"images"\s*:\s*\[\s*\{[^}]*"file_name"',
        "VIA JSON": rb'"(shape_attributes|_via_img_metadata)"\s*:',
        "GeoJSON": rb'"type"\s*:\s*"Feature(Collection)?"',
        "3D Slicer markups": rb'"markups"\s*:\s*\[',
        "JSON": rb'"(annotations|objects|polygons?|points|contours?|segmentation|rle)"\s*:\s*\[\s*[\[{\d]',
    },
    ".xml": {
        "CVAT XML": rb"<annotations>",
        "Pascal VOC or LabelMe XML": rb"<annotation[ >]",
        "XML": rb"<(ASAP_)?Annotations[ >]|<LidcReadMessage|<key>ROIs</key>",
    },
    ".txt": {"YOLO": rb"\A\d+( +[01]\.\d+){4}"},
    ".csv": {"CSV": rb"(?i)\A.*\b(encoded_?pixels|rle(_?mask)?|region_shape_attributes)\b"},
}
# These may hold anything, so only their name or directory identifies them as labels.
_ARRAY_SUFFIXES = {".npy", ".npz", ".mat", ".h5", ".hdf5", ".mgz", ".hdr", ".mnc"}
_DRAWING_SUFFIXES = {".vtk", ".stl", ".svg", ".psd", ".xcf"}


def detect_unsupported_format(path: Path, relative_path: PurePath, image_stems: Collection[str]) -> str | None:
    """The annotation format of ``path``, or None if it has none. ``image_stems`` are case-folded."""
    suffix = path.suffix.lower()
    if suffix in _ARRAY_SUFFIXES | _DRAWING_SUFFIXES:
        is_named_after_image = any(name.casefold() in image_stems for name, _ in split_suffixes(path.stem))
        is_in_label_directory = any(map(words.is_label_directory, relative_path.parent.parts))
        is_label = is_in_label_directory or words.contains_word(path.stem, words.LABEL)
        return suffix if is_label or (is_named_after_image and suffix in (".svg", ".stl")) else None
    if patterns := _FORMATS_BY_CONTENT.get(suffix):
        with suppress(OSError), path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
            return next((name for name, pattern in patterns.items() if re.search(pattern, header)), None)
    return _FORMATS_BY_SUFFIX.get(suffix)
