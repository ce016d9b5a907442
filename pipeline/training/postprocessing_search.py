"""The threshold and the minimum component size, chosen on validation cases."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product

import numpy as np
import torch

from data_prep.annotations.stripes import find_bounding_box
from pipeline.geometry.components import label_components
from pipeline.geometry.grid import threshold_probabilities
from pipeline.metrics.overlap import compute_mean_dice

_THRESHOLD_OFFSETS = (0, -0.2, -0.1, 0.1, 0.2)
# Of the smallest lesion trained on. Nothing near a real lesion's size is ever removed, however many there are.
_SIZE_FRACTIONS = (0, 0.1, 0.3)
# Nor is a component as large as a sphere of 10 mm, the smallest lesion that RECIST measures.
_MEASURABLE_MM3 = np.pi / 6 * 10**3
_MIN_GAIN, _MIN_CASES = 0.001, 3
# In a volume, one false lesion weighs as much as this loss of Dice, however small it is.
_DICE_PER_FALSE_LESION = 0.01


def measure_smallest_lesion(mask: np.ndarray) -> int:
    """The voxel count of the smallest component, or 0. Components below 1% of the foreground are ignored."""
    sizes = label_components(mask[find_bounding_box(mask)] if mask.any() else mask[:1])[1]
    lesion_sizes = sizes[sizes > sizes.sum() / 100]
    return int(lesion_sizes.min()) if lesion_sizes.size else 0


class PostprocessingSearch:
    """Scores every candidate on each case that is added, so that no probabilities need to be kept.

    Args:
        smallest_lesions: The voxels of each training case's smallest lesion.
        voxel_mm3: A voxel's volume, where it is known.
        default_threshold: The threshold that the others must beat.
    """

    def __init__(
        self, smallest_lesions: Iterable[int], voxel_mm3: float | None = None, default_threshold: float = 0.5
    ) -> None:
        self.thresholds = [round(default_threshold + offset, 2) for offset in _THRESHOLD_OFFSETS]
        smallest = min(filter(None, smallest_lesions), default=0)
        limit = int(_MEASURABLE_MM3 / voxel_mm3) if voxel_mm3 else smallest
        self.sizes = [min(round(fraction * smallest), limit) for fraction in _SIZE_FRACTIONS]
        self.scores: list[list[float]] = []
        self._false_counts: list[list[int]] = []
        self._penalty = _DICE_PER_FALSE_LESION if voxel_mm3 else 0
        self._label_scores: dict[tuple[float, int], list[float]] = defaultdict(list)

    def add_case(self, probabilities: torch.Tensor, reference: np.ndarray) -> None:
        is_relevant = (probabilities.sum(0) > min(self.thresholds)).numpy() | (reference > 0)
        box = find_bounding_box(is_relevant) if is_relevant.any() else (slice(1),)
        probabilities, reference, scores, false_counts = probabilities[:, *box], reference[box], [], []
        for threshold in self.thresholds:
            mask = threshold_probabilities(probabilities, threshold).numpy()
            is_foreground = (mask > 0) | (reference > 0)
            components, sizes = label_components(mask)
            predicted, expected, size = mask[is_foreground], reference[is_foreground], sizes[components[is_foreground]]
            scores += [
                compute_mean_dice(predicted * (size >= min_size), expected, len(probabilities))
                for min_size in self.sizes
            ]
            false_sizes = np.delete(sizes, [0, *np.unique(components[reference > 0])])
            false_counts += [int(np.count_nonzero(false_sizes >= min_size)) for min_size in self.sizes]
            for label in np.unique(expected[expected > 0]).tolist():
                self._label_scores[threshold, label].append(compute_mean_dice(predicted == label, expected == label))
        self.scores.append(scores)
        self._false_counts.append(false_counts)

    def get_false_lesion_rate(self, threshold: float, min_size: int) -> float:
        """The mean number of components per case that touch no label."""
        index = list(product(self.thresholds, self.sizes)).index((threshold, min_size))
        return float(np.mean([counts[index] for counts in self._false_counts]))

    def get_label_dice(self, threshold: float) -> dict[int, float]:
        """Each label's mean Dice at ``threshold``, over the cases that hold it."""
        scores = self._label_scores.items()
        return {label: float(np.mean(values)) for (candidate, label), values in scores if candidate == threshold}

    def select_best(self) -> tuple[float, int]:
        """The default threshold and no removal, unless another choice gains more than its standard error."""
        if len(self.scores) < _MIN_CASES:
            return self.thresholds[0], 0
        scores = np.array(self.scores) - self._penalty * np.array(self._false_counts)
        gains = scores - scores[:, :1]
        lower_bounds = gains.mean(0) - gains.std(0, ddof=1) / np.sqrt(len(gains))
        return list(product(self.thresholds, self.sizes))[
            int(lower_bounds.argmax()) if lower_bounds.max() > _MIN_GAIN else 0
        ]
