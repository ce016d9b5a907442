"""Plausibility checks for masks that are valid files but probably annotation errors."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher

import numpy as np

from data_prep.annotations.classes import LabelClass
from data_prep.annotations.stripes import find_bounding_box, find_stripes
from data_prep.errors import InputError
from data_prep.scan import Scan
from data_prep.utils.filenames import format_list

_DEFAULT_NAME = re.compile(r"segment[_ ]\d+", re.IGNORECASE)


def check_stripes(mask: np.ndarray, classes: Sequence[LabelClass], like: Scan, source: object) -> None:
    """Raise ``InputError`` if a region of a class was drawn on every n-th slice only, along any axis."""
    if mask.ndim != 3 or not classes:
        return
    outer_box, spacing = find_bounding_box(mask), np.array(like.spacing or (1, 1, 1))
    cropped = mask[outer_box]
    for label_class in classes:
        region = cropped == label_class.value
        box = find_bounding_box(region)
        for axis in range(3):
            planes, labels = (np.moveaxis(array[box], axis, 0) for array in (region, cropped))
            depths = np.arange(len(planes)) * spacing[axis]
            if stripes := find_stripes(planes, depths, np.delete(spacing, axis), labels):
                first, middle, last = (outer_box[axis].start + box[axis].start + index + 1 for index in stripes)
                raise InputError(
                    f"{source} has a region of {label_class} on the slices {first}, {middle} and {last} of the "
                    f"{mask.shape[axis]} along array axis {axis} but not between them, so it is striped. "
                    "Interpolate it in the annotation tool, and export it again."
                )


def measure_border_fraction(mask: np.ndarray) -> float:
    """Return the foreground fraction of an image's border pixels, or of the voxels on a volume's 12 edges."""
    edges = [
        np.moveaxis(mask, axis, -1)[np.ix_(*[[0, -1]] * (mask.ndim - 1))].ravel()
        for axis in range(mask.ndim)
        if mask.shape[axis] > 1
    ]
    return float(np.mean(np.concatenate(edges) != 0)) if edges else 0.0


def find_inverted_masks(border_fractions: Mapping[str, float]) -> list[str]:
    """Report a problem if the border is foreground in some masks and background in the others.

    Args:
        border_fractions: `measure_border_fraction` of each mask that is not empty.
    """
    covered = [name for name, fraction in border_fractions.items() if fraction > 0.75]
    uncovered = [name for name, fraction in border_fractions.items() if fraction < 0.4]
    # Tiles and close crops have any fraction in between.
    if not covered or not uncovered or len(covered) + len(uncovered) < 0.9 * len(border_fractions):
        return []
    outliers, others = (covered, uncovered) if len(covered) <= len(uncovered) else (uncovered, covered)
    actual, expected = (np.median([border_fractions[name] for name in names]) for names in (outliers, others))
    return [
        f"The label covers {actual:.0%} of the image border in {format_list(outliers)}, but {expected:.0%} in the "
        f"other masks ({format_list(others, 3)}), so one group looks inverted. Save all masks with 0 as background."
    ]


def find_outlier_classes(labels: Mapping[str, Sequence[int]], classes: Mapping[int, LabelClass]) -> list[str]:
    """Report each class that is probably another class with a wrong value, colour or spelling.

    Such a class is rare, and replaces the majority class instead of co-occurring with it. A name exempts it.

    Args:
        labels: The labels in each mask that is not empty.
        classes: The class of each label.
    """
    counts = Counter(label for mask_labels in labels.values() for label in mask_labels)
    names = [label_class.name for label_class in classes.values() if label_class.name]
    problems = []
    for label, count in sorted(counts.items()):
        label_class = classes[label]
        cases = [name for name, mask_labels in labels.items() if label in mask_labels]
        if names and not label_class.name:
            problems.append(
                f"{format_list(cases)}: {label_class} is none of the named classes ({format_list(names, 12)}). "
                "Correct these masks, or add the class to the class list."
            )
            continue
        cooccurring = {other for name in cases for other in labels[name]}
        other_count = len(labels) - count
        # A majority class occurs in nearly all other masks, and in none of these.
        majority = [other for other in counts if other not in cooccurring and counts[other] >= 0.9 * other_count]
        is_rare = other_count >= (2 if count == 1 else 4 * count)
        if label_class.name:
            majority = [other for other in majority if _is_misspelling(label_class.name, classes[other].name or "")]
        if is_rare and majority:
            remedy = (
                f"merge them with --structure {classes[majority[0]].name}={label_class.name}"
                if label_class.name
                else "or if it is a separate class, name the classes in a classes.txt or labelmap.txt in the source"
            )
            problems.append(
                f"{format_list(cases)}: the mask has {label_class}, where {counts[majority[0]]} other masks have "
                f"{classes[majority[0]]}, and no mask has both. Correct it, {remedy}."
            )
    return problems


def _is_misspelling(name: str, other_name: str) -> bool:
    if _DEFAULT_NAME.fullmatch(name):
        return True
    # Names that differ in a separate suffix, such as tumor_a and tumor_b, are intentionally distinct.
    words, other_words = (re.findall(r"[^\W\d_]+|\d+", text.casefold()) for text in (name, other_name))
    return "".join(words) == "".join(other_words) or (
        len(words) == len(other_words)
        and all(
            word == other or (word.isalpha() and SequenceMatcher(None, word, other).ratio() > 0.85)
            for word, other in zip(words, other_words, strict=True)
        )
    )
