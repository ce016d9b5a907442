"""The keywords in file and directory names that denote images, labels, splits and phases."""

import re
from pathlib import PurePath

IMAGE = {"image", "images", "img", "imgs", "im", "imaging", "volume", "volumes", "vol", "scan", "scans", "photo"}
IMAGE |= {"photos", "picture", "pictures", "original", "originals", "raw", "ct", "mr", "mri", "dicom", "dcm", "data"}
IMAGE |= {"nifti", "nii", "png", "jpg", "slices", "series", "study", "jpegimages"}
LABEL = {"label", "labels", "lbl", "mask", "masks", "seg", "segs", "segmentation", "segmentations", "gt", "truth"}
LABEL |= {"groundtruth", "annotation", "annotations", "manual", "labelmap"}
# Visualisations derived from an image and its label.
PREVIEW = {"preview", "thumb", "thumbnail", "thumbnails"}
CONTOUR = {"contour", "contours", "outline"}
_OVERLAY = {"overlay", "overlays", "overlaid", "overlayed", "superimposed", "visualization", "visualisation"}
PREVIEW |= CONTOUR | _OVERLAY | {"previews", "viz", "visualizations", "visualisations", "blend", "blended"}
PHASE = {"phase", "arterial", "venous", "portal", "delayed", "动脉期", "静脉期", "门静脉期"}
SPLITS = {"train": "train", "training": "train", "tr": "train", "test": "test", "testing": "test", "ts": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val"}
_STOP_WORDS = {"ground", "st", "nd", "rd", "set", *SPLITS}
_STRICT_IMAGE = {"image", "images", "img", "imgs", "photos", "pictures", "jpegimages"}


def split_words(name: str) -> list[str]:
    """``imagesTr_01`` is ``images``, ``tr`` and ``01``."""
    return re.findall(r"\d+|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def contains_word(name: str, vocabulary: set[str]) -> bool:
    return not vocabulary.isdisjoint(split_words(name))


def is_label_directory(name: str) -> bool:
    """``labelsTr``, ``1st_manual`` and ``Ground Truth`` are; ``liver_segmentation_study`` is not."""
    return contains_word(name, LABEL) and all(
        word in LABEL or word in _STOP_WORDS or word.isdigit() for word in split_words(name)
    )


def is_image_directory(name: str) -> bool:
    return contains_word(name, IMAGE) and all(word in IMAGE or word in _STOP_WORDS for word in split_words(name))


def is_in_image_directory(path: PurePath) -> bool:
    """Whether the innermost non-split directory has a name like ``images``. ``data`` and ``raw`` are too vague."""
    name = next((part for part in reversed(path.parent.parts) if part.casefold() not in SPLITS), "")
    return is_image_directory(name) and contains_word(name, _STRICT_IMAGE)


def is_overlay_name(name: str) -> bool:
    return contains_word(name, _OVERLAY) and not contains_word(name, {"no", "without"})


def is_generic(name: str) -> bool:
    """Whether a name consists only of keywords, and so identifies no patient or case."""
    return all(word in IMAGE | LABEL | PHASE | _STOP_WORDS for word in split_words(name))


def infer_split(directory: PurePath) -> str | None:
    """The split that the innermost directory such as ``test`` or ``imagesTs`` denotes."""
    splits = (SPLITS.get(word) for part in reversed(directory.parts) if is_generic(part) for word in split_words(part))
    return next(filter(None, splits), None)


def extract_identity(*names: str) -> tuple[str, ...]:
    """The words of ``names`` without keywords: equal for ``p1/volume-3`` and ``p1/segmentation-3``."""
    tokens = [word for name in names for word in split_words(re.sub(r"(?i)manual\d$", "", name))]
    return tuple(word for word in tokens if word not in IMAGE and word not in LABEL and word not in _STOP_WORDS)
