"""Patient-level training, validation and test splits."""

import hashlib
from collections.abc import Mapping, Sequence

VALIDATION_FRACTION = 0.2


def split_cases(
    cases: Sequence[tuple[str, str | None]], test_fraction: float, previous_splits: Mapping[str, str] | None = None
) -> list[str]:
    """Return the split of each ``(patient, explicit split)`` in ``cases``.

    Explicit splits are kept even if they put a patient in two splits, which `check_dataset` reports. Test patients are
    sampled only if no split is explicit, and validation patients only if none is explicitly ``val``. A patient in
    ``previous_splits`` keeps that split, so only new patients are used to reach the fractions.
    """
    explicit: dict[str, str] = {}
    for patient, split in cases:
        if split and explicit.get(patient) != "test":
            explicit[patient] = split
    # Sorting by hash makes the sample independent of file order and machine.
    patients = sorted({patient for patient, _ in cases}, key=lambda text: hashlib.sha256(ascii(text).encode()).digest())
    previous = previous_splits or {}

    def sample_patients(pool: list[str], split: str, fraction: float, min_pool_size: int) -> set[str]:
        retained = {patient for patient in pool if previous.get(patient) == split}
        target_count = round(fraction * len(pool))
        if 0 < fraction < 1:
            target_count = min(max(target_count, len(pool) >= min_pool_size), len(pool) - 1)
        candidates = [patient for patient in pool if patient not in previous]
        if not retained and not candidates and split == "val":  # Training needs one, and the test split is unaffected.
            candidates = pool
        return retained.union(candidates[: max(0, target_count - len(retained))])

    if explicit:
        test = {patient for patient in patients if explicit.get(patient, previous.get(patient)) == "test"}
    else:
        test = sample_patients(patients, "test", test_fraction, 3)
    remaining = [patient for patient in patients if patient not in test]
    has_validation = any(split == "val" for _, split in cases)
    validation = set() if has_validation else sample_patients(remaining, "val", VALIDATION_FRACTION, 2)
    return [
        "val" if patient in validation else split or ("test" if patient in test else explicit.get(patient, "train"))
        for patient, split in cases
    ]
