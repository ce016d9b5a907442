"""The checks behind the status ``doubtful``. ``docs/quality.md`` states each limit."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from data_prep.scan import Scan
from pipeline.geometry.grid import Grid
from pipeline.inference.features import FeatureExtractor, compute_feature_distance
from pipeline.measure.statistics import compute_image_statistics, compute_mask_statistics
from pipeline.model import Model

MIN_VALIDATION_DICE = 0.4


class Quantity(NamedTuple):
    """A statistic is expected from ``min / factor - offset`` to ``max * factor + offset`` of the training cases."""

    description: str
    unit: str = ""
    factor: float = 1.4
    offset: float = 0


QUANTITIES = {
    "slice_spacing_mm": Quantity("slice spacing", " mm"),
    "pixel_spacing_mm": Quantity("pixel spacing", " mm"),
    "scan_length_mm": Quantity("scan length", " mm"),
    "field_of_view_mm": Quantity("field of view", " mm"),
    "image_size_px": Quantity("image size", " px"),
    "slice_count": Quantity("slice count"),
    "body_median_hu": Quantity("median density of the body", " HU", factor=1, offset=60),
    "brightness_percent": Quantity("brightness", "%"),
    "red_percent": Quantity("fraction of red", "%"),
    "contrast_percent": Quantity("contrast", "%"),
    "foreground_ml": Quantity("predicted volume", " mL", factor=2),
    "foreground_percent": Quantity("predicted fraction of the image", "%", factor=2),
    "lesion_count": Quantity("predicted lesion count", factor=2, offset=3),
}


def compute_uncertain_fraction(probabilities: torch.Tensor) -> float:
    """Of the voxels with a foreground probability above 0.2, the fraction that stays below 0.8."""
    foreground = probabilities[0] if len(probabilities) == 1 else probabilities.sum(0)
    possible_count, certain_count = (int(torch.count_nonzero(foreground > level)) for level in (0.2, 0.8))
    return 1 - certain_count / possible_count if possible_count else 0.0


def get_validation_warnings(model: Model) -> list[str]:
    """The warnings that apply to every result of ``model``."""
    if model.training["validation_dice"] is None:
        return ["The model had no validation cases, so its accuracy is unknown."]
    label_dice = model.training["label_dice"] or {", ".join(model.plan.labels): model.training["validation_dice"]}
    return [
        f"The model failed validation: its Dice for {label} is {dice:.2f}; expected at least {MIN_VALIDATION_DICE}."
        for label, dice in label_dice.items()
        if dice < MIN_VALIDATION_DICE
    ]


def get_range_warnings(statistics: Mapping[str, float], ranges: Mapping[str, list[float]]) -> Iterator[str]:
    if "image_size_px" in ranges and "pixel_spacing_mm" in statistics.keys() - ranges.keys():
        yield "The scan has a spacing in millimetres; expected none, since the training cases had none."
    for key, value in statistics.items():
        if key not in ranges:  # Models of formats 1 and 2 store fewer ranges.
            continue
        description, unit, factor, offset = QUANTITIES[key]
        low, high = ranges[key][0] / factor - offset, ranges[key][1] * factor + offset
        if not low <= value <= high:
            low = low if unit == " HU" else max(0, low)
            expected = f"{_format_number(low)} to {_format_number(high)}{unit}"
            yield f"The {description} is {_format_number(value)}{unit}; expected {expected} from the training cases."


def _format_number(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


class QualityChecker:
    """Compares a case and its prediction with what ``model`` stores of its training and validation cases."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._extractor = None
        if model.trained_on["features"]:  # An ensemble stores the statistics of its first member.
            self._extractor = FeatureExtractor(Model.load(model.members[0]).load_network(), model.plan)

    def get_quality_warnings(
        self, scan: Scan, grid: Grid, image: torch.Tensor, probabilities: torch.Tensor, mask: np.ndarray
    ) -> list[str]:
        """Why the result is doubtful. ``image`` and ``probabilities`` lie on ``grid``, and ``mask`` on ``scan``'s."""
        statistics = compute_image_statistics(scan, grid) | compute_mask_statistics(mask, scan)
        return [
            *get_validation_warnings(self.model),
            *self._check_features(image),
            *get_range_warnings(statistics, self.model.trained_on["ranges"]),
            *self._check_slice_count(grid),
            *self._check_uncertainty(probabilities),
        ]

    def _check_features(self, image: torch.Tensor) -> Iterator[str]:
        if self._extractor:
            distribution = self.model.trained_on["features"]
            distance = compute_feature_distance(self._extractor(image), distribution)
            if not distance <= distribution["max_distance"]:
                yield (
                    f"The image is out of distribution: its feature distance from the training cases is "
                    f"{distance:.2f}; expected 0 to {distribution['max_distance']:.2f}."
                )

    def _check_slice_count(self, grid: Grid) -> Iterator[str]:
        """For models that store no extent: a volume needs at least the slices of one network input."""
        plan, slice_count = self.model.plan, grid.source_shape[0]
        has_extent = self.model.trained_on["ranges"].keys() & {"scan_length_mm", "slice_count"}
        min_slice_count = 2 * plan.stage.context + 1
        if not has_extent and slice_count < min_slice_count:
            yield f"The slice count is {slice_count}; expected at least {min_slice_count}."

    def _check_uncertainty(self, probabilities: torch.Tensor) -> Iterator[str]:
        median, fraction = self.model.trained_on["uncertain_share"], compute_uncertain_fraction(probabilities)
        limit = 0.5 if median is None else max(0.25, min(2 * median, (1 + median) / 2))
        if fraction > limit:
            yield f"The uncertain fraction of the predicted foreground is {fraction:.0%}; expected 0 to {limit:.0%}."
