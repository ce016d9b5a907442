"""Per-lesion and per-slice metrics of volumes."""

from collections.abc import Mapping
from statistics import fmean

import numpy as np

from pipeline.geometry.components import label_components
from pipeline.metrics.overlap import compute_harmonic_mean, compute_overlap_scores, count_overlap

LESION_COUNTS = ("lesions_true", "lesions_found", "lesions_missed", "lesions_false")
SLICE_COUNTS = ("tumour_slices", "false_slices")
SLICE_MEANS = ("slice_dice", "slice_precision", "slice_recall")


def compute_lesion_scores(prediction: np.ndarray, reference: np.ndarray) -> dict[str, int]:
    """A lesion is a 26-connected component. Any overlap with the other mask makes it a true positive."""
    intersection = prediction & reference

    def count_components(mask: np.ndarray) -> tuple[int, int]:
        components, sizes = label_components(mask)
        overlapping_count = len(np.unique(components[intersection]))
        return overlapping_count, len(sizes) - 1 - overlapping_count

    (detected_count, missed_count), (_, false_count) = count_components(reference), count_components(prediction)
    counts = detected_count + missed_count, detected_count, missed_count, false_count
    return dict(zip(LESION_COUNTS, counts, strict=True))


def compute_slice_scores(prediction: np.ndarray, reference: np.ndarray, axis: int) -> dict[str, float | None]:
    """The CT paper's metrics: means over the slices with a reference tumour. False-positive slices are counted."""
    slice_pairs = zip(np.moveaxis(prediction, axis, 0), np.moveaxis(reference, axis, 0), strict=True)
    counts = [count_overlap(*pair) for pair in slice_pairs]
    scores = [compute_overlap_scores(tp, fp, fn) for tp, fp, fn in counts if tp + fn]
    means = {name: fmean(score[name.removeprefix("slice_")] for score in scores) for name in SLICE_MEANS if scores}
    false_slice_count = sum(bool(fp) and not tp + fn for tp, fp, fn in counts)
    return add_slice_f1(means) | dict(zip(SLICE_COUNTS, (len(scores), false_slice_count), strict=True))


def add_slice_f1(means: Mapping[str, float]) -> dict[str, float | None]:
    """Add the F1 of the mean precision and recall, as the paper's tables do. With no slice, all four are None."""
    if not means:
        return dict.fromkeys((*SLICE_MEANS, "slice_f1"))
    return {**means, "slice_f1": compute_harmonic_mean(means["slice_precision"], means["slice_recall"])}
