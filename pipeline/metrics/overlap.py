"""Overlap metrics, computed from the confusion matrix."""

import numpy as np

OVERLAPS = ("dice", "precision", "recall", "f1", "iou")
COUNTS = ("true_positives", "false_positives", "false_negatives")


def count_overlap(prediction: np.ndarray, reference: np.ndarray) -> tuple[int, int, int]:
    """The true positives, false positives and false negatives of two boolean masks."""
    tp = int(np.count_nonzero(prediction & reference))
    return tp, int(np.count_nonzero(prediction)) - tp, int(np.count_nonzero(reference)) - tp


def compute_overlap_scores(tp: int, fp: int, fn: int) -> dict[str, float]:
    """The ``OVERLAPS`` from the ``COUNTS``. All are 1 if both masks are empty, and 0 if only one is."""
    if not tp:
        return dict.fromkeys(OVERLAPS, 0.0 if fp or fn else 1.0)
    dice = 2 * tp / (2 * tp + fp + fn)
    return {"dice": dice, "precision": tp / (tp + fp), "recall": tp / (tp + fn), "f1": dice, "iou": tp / (tp + fp + fn)}


def compute_mean_dice(prediction: np.ndarray, reference: np.ndarray, label_count: int = 1) -> float:
    """The Dice of two label maps, averaged over the labels 1 to ``label_count``."""
    counts = [count_overlap(prediction == label, reference == label) for label in range(1, label_count + 1)]
    return float(np.mean([compute_overlap_scores(*label_counts)["dice"] for label_counts in counts]))


def compute_harmonic_mean(first: float, second: float) -> float:
    return 2 * first * second / (first + second) if first + second else 0.0
