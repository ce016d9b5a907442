"""Confidence intervals and tests clustered by patient, since a patient's slices, scans and eyes are correlated."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

type Values = Sequence[float] | np.ndarray

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 9999


def estimate_mean(
    values: Values, patients: Sequence[str], bounds: tuple[float, float], resample_count: int = RESAMPLE_COUNT
) -> tuple[float, float, float]:
    """The mean of ``values`` and the limits of its 95% interval within ``bounds``, by a bootstrap-t over patients.

    The plain percentile bootstrap is too narrow for the small patient counts of typical test sets.
    """
    sums, counts = _sum_by_patient(values, patients)
    mean, error = map(float, _compute_mean_and_error(sums, counts))
    if len(sums) < 2:
        return mean, *bounds
    indices = np.random.default_rng(0).integers(len(sums), size=(resample_count, len(sums)))
    means, errors = _compute_mean_and_error(sums[indices], counts[indices])
    t_statistics = np.abs(means - mean) / np.maximum(errors, 1e-15)
    half_width = error * float(np.quantile(t_statistics, 1 - SIGNIFICANCE_LEVEL, method="higher"))
    return mean, max(mean - half_width, bounds[0]), min(mean + half_width, bounds[1])


def compute_paired_p(differences: Values, patients: Sequence[str], resample_count: int = RESAMPLE_COUNT) -> float:
    """The two-sided p-value of a permutation test that swaps the two networks within patients. Exact up to 13 patients.

    SciPy's ``permutation_test`` gives the same, but rejects a single patient and is too slow to check by simulation.
    """
    sums, _ = _sum_by_patient(differences, patients)
    if 2 ** len(sums) <= resample_count:
        signs = np.array(list(itertools.product((1, -1), repeat=len(sums))))
    else:  # The observed signs count as one draw, which keeps the level exact.
        signs = np.vstack([np.ones(len(sums)), np.random.default_rng(0).choice((1, -1), (resample_count, len(sums)))])
    return float(np.mean(np.abs(signs @ sums) >= abs(sums.sum()) - 1e-12))


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values to control the family-wise error rate (Holm, 1979)."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


def compute_min_patient_count(comparison_count: int) -> int:
    """With fewer patients, not even a network that is better on all of them reaches significance."""
    return math.ceil(math.log2(2 * comparison_count / SIGNIFICANCE_LEVEL))


def _sum_by_patient(values: Values, patients: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    index = np.unique(patients, return_inverse=True)[1]
    return np.bincount(index, values), np.bincount(index)


def _compute_mean_and_error(sums: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over all values, and its standard error with patients, on the last axis, as clusters."""
    mean = sums.sum(-1) / counts.sum(-1)
    return mean, np.linalg.norm(sums - mean[..., None] * counts, axis=-1) / counts.sum(-1)
