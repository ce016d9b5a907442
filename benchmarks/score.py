"""Scoring a 512x512x300 pair, against MONAI's metrics for the same values. The target is at most half their time.

    python benchmarks/score.py [--repeats 3]

Both sides start from masks in memory, with their imports done. MONAI computes Dice, IoU, precision, recall, F1, both
Hausdorff distances, the mean surface distance and the surface Dice; dualclaw also counts lesions and scores slices.
"""

import argparse
import math
import sys
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from monai import metrics

from pipeline.metrics import score_case

SHAPE, SPACING, TARGET = (512, 512, 300), (0.7, 0.7, 1.25), 0.5


def make_ellipsoid(centre: tuple[int, ...], radii: tuple[int, ...]) -> np.ndarray:
    """In the memory order of a mask read from NIfTI."""
    mask = np.zeros(SHAPE, np.uint8, order="F")
    box = tuple(slice(middle - radius, middle + radius + 1) for middle, radius in zip(centre, radii, strict=True))
    axes = zip(np.ogrid[box], centre, radii, strict=True)
    mask[box] = sum(((indices - middle) / radius) ** 2 for indices, middle, radius in axes) <= 1
    return mask


def make_pairs() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    reference = make_ellipsoid((250, 330, 120), (32, 26, 22))
    prediction = make_ellipsoid((253, 328, 121), (29, 28, 20))
    noisy_prediction = prediction.copy(order="F")
    for x, y, z in np.random.default_rng(0).integers(20, np.subtract(SHAPE, 20), (30, 3)):
        noisy_prediction[x : x + 4, y : y + 4, z : z + 2] = 1
    organ = make_ellipsoid((200, 240, 160), (125, 100, 70)), make_ellipsoid((203, 238, 161), (121, 103, 68))
    tumours = {"4 cm tumour": (prediction, reference), "tumour and 30 false positives": (noisy_prediction, reference)}
    return tumours | {"17 cm organ": organ}


def score_with_dualclaw(prediction: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    return score_case(prediction, reference, spacing=SPACING, label_names={1: "tumour"})[0]


def score_with_monai(prediction: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    # Contiguous booleans without a copy, and one confusion matrix for all five overlaps: MONAI's fastest path.
    tensors = [torch.from_numpy(mask.T.view(bool))[None, None] for mask in (prediction, reference)]
    options = {"include_background": True, "spacing": SPACING[::-1]}
    matrix = metrics.get_confusion_matrix(*(mask.view(torch.uint8) for mask in tensors))  # It miscounts booleans.
    names = {"dice": "f1", "f1": "f1", "iou": "threat score", "precision": "precision", "recall": "recall"}
    values = {name: metrics.compute_confusion_matrix_metric(alias, matrix) for name, alias in names.items()} | {
        "hausdorff": metrics.compute_hausdorff_distance(*tensors, **options),
        "hausdorff95": metrics.compute_hausdorff_distance(*tensors, percentile=95, **options),
        "mean_surface_distance": metrics.compute_average_surface_distance(*tensors, symmetric=True, **options),
        "surface_dice": metrics.compute_surface_dice(*tensors, [2.0], **options),
    }
    return {name: value.item() for name, value in values.items()}


def time_scoring(score: Callable[..., dict[str, float]], pair: tuple, repeats: int) -> tuple[float, dict[str, float]]:
    best = math.inf
    for _ in range(repeats):
        start = time.perf_counter()
        values = score(*pair)
        best = min(best, time.perf_counter() - start)
    return best, values


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, is_target_met = parser.parse_args().repeats, True
    warnings.simplefilter("ignore", FutureWarning)
    scorers = score_with_dualclaw, score_with_monai
    for score in scorers:
        score(*np.ones((2, 4, 4, 4), np.uint8))
    print("| Pair | dualclaw | MONAI | Time ratio | Largest relative difference |\n|---|--:|--:|--:|--:|")
    for name, pair in make_pairs().items():
        (own_seconds, actual), (monai_seconds, expected) = (time_scoring(score, pair, repeats) for score in scorers)
        difference = max(abs(actual[metric] / value - 1) for metric, value in expected.items())
        ratio = own_seconds / monai_seconds
        print(f"| {name} | {own_seconds:.2f} s | {monai_seconds:.2f} s | {ratio:.2f} | {difference:.0e} |", flush=True)
        is_target_met &= ratio <= TARGET and difference < 1e-4
    print(f"Target of {TARGET} of MONAI's time for the same values: {'met' if is_target_met else 'MISSED'}")
    return int(not is_target_met)


if __name__ == "__main__":
    sys.exit(main())
