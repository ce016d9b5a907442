import numpy as np
import pytest
from scipy import stats

from pipeline.compare.statistics import (
    SIGNIFICANCE_LEVEL,
    adjust_holm,
    compute_min_patient_count,
    compute_paired_p,
    estimate_mean,
)

TRIAL_COUNT = 1000


def simulate_dice(generator, patient_count, network_count):
    """Skewed scores with no true difference. Patients have up to four cases, with correlated scores."""
    patient_ids = np.repeat(np.arange(patient_count), generator.integers(1, 5, patient_count))
    logits = generator.normal(1, 1, patient_count) + generator.normal(0, 0.6, (network_count, patient_count))
    return 1 / (
        1 + np.exp(-logits[:, patient_ids] - generator.normal(0, 0.2, (network_count, len(patient_ids))))
    ), patient_ids


def is_above_level(count):
    return stats.binomtest(count, TRIAL_COUNT, SIGNIFICANCE_LEVEL, alternative="greater").pvalue < 0.01


@pytest.mark.parametrize("patient_count", [9, 20])
def test_the_type_i_error_rate_does_not_exceed_the_significance_level(patient_count):
    generator, p_values = np.random.default_rng(0), []
    for _ in range(TRIAL_COUNT):
        (reference, *others), patient_ids = simulate_dice(generator, patient_count, 4)
        p = [compute_paired_p(other - reference, patient_ids, resample_count=599) for other in others]
        by_case = compute_paired_p(others[0] - reference, np.arange(len(patient_ids)), resample_count=99)
        p_values.append([p[0], min(adjust_holm(p)), min(p), by_case])
    single, corrected, uncorrected, ignoring_patients = (np.array(p_values) <= SIGNIFICANCE_LEVEL).sum(axis=0).tolist()
    assert single > 0.5 * SIGNIFICANCE_LEVEL * TRIAL_COUNT
    assert not is_above_level(single)
    assert not is_above_level(corrected)
    # The simulation detects both common mistakes: no correction, and no clustering by patient.
    assert is_above_level(uncorrected)
    assert is_above_level(ignoring_patients)


def test_p_equals_scipys_exact_test():
    differences = np.random.default_rng(1).normal(0.4, 1, 9)
    expected = stats.permutation_test((differences,), np.mean, permutation_type="samples").pvalue
    assert compute_paired_p(differences, range(9)) == pytest.approx(expected)
    assert compute_paired_p(np.zeros(9), range(9)) == 1


def test_holm_equals_a_worked_example():
    assert adjust_holm([0.04, 0.01, 0.03, 0.6, 0.005]) == pytest.approx([0.09, 0.04, 0.09, 0.6, 0.025])


@pytest.mark.parametrize("comparison_count", [1, 2, 6, 9])
def test_the_min_patient_count_is_the_smallest_that_reaches_significance(comparison_count):
    min_count = compute_min_patient_count(comparison_count)
    enough, too_few = (comparison_count * compute_paired_p(np.ones(n), range(n)) for n in (min_count, min_count - 1))
    assert enough <= SIGNIFICANCE_LEVEL < too_few


@pytest.mark.parametrize("patient_count", [4, 10])
def test_interval_coverage_is_about_95_percent(patient_count):
    generator = np.random.default_rng(0)
    true_mean, covered_count = simulate_dice(generator, 100_000, 1)[0].mean(), 0
    for _ in range(TRIAL_COUNT):
        [dice], patient_ids = simulate_dice(generator, patient_count, 1)
        _, low, high = estimate_mean(dice, patient_ids, (0, 1), resample_count=399)
        covered_count += low <= true_mean <= high
    assert 0.92 <= covered_count / TRIAL_COUNT <= 0.98


def test_more_slices_of_the_same_patients_do_not_narrow_an_interval():
    dice = np.random.default_rng(0).uniform(0.5, 0.9, 60)
    estimate = estimate_mean(dice, range(60), (0, 1))
    assert estimate_mean(dice.repeat(30), np.arange(60).repeat(30), (0, 1)) == pytest.approx(estimate)
    assert estimate[1:] == pytest.approx(stats.ttest_1samp(dice, 0).confidence_interval(), abs=0.002)


def test_one_patient_gives_the_widest_interval_and_p_of_1():
    assert estimate_mean([0.5, 0.7], ["a", "a"], (0, 1)) == pytest.approx((0.6, 0, 1))
    assert compute_paired_p([0.5, 0.7], ["a", "a"]) == 1
