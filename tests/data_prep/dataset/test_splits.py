from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from data_prep.dataset.splits import split_cases


def assign_splits(patients, test_fraction=0.2, previous_splits=None):
    return dict(
        zip(
            patients,
            split_cases([(patient, None) for patient in patients], test_fraction, previous_splits),
            strict=True,
        )
    )


def test_split_sizes_follow_the_fractions():
    assert Counter(assign_splits([f"p{index}" for index in range(100)]).values()) == {
        "test": 20,
        "val": 16,
        "train": 64,
    }
    assert [sorted(assign_splits("abc"[:index]).values()) for index in (1, 2, 3)] == [
        ["train"],
        ["train", "val"],
        ["test", "train", "val"],
    ]
    assert "test" not in assign_splits("abcdef", 0).values()
    assert set(assign_splits("abcdef", 1).values()) == {"test"}


@given(st.lists(st.text("abc", max_size=3), min_size=1), st.lists(st.text("abcd", max_size=3)))
def test_splits_are_per_patient_and_test_membership_is_stable(patients_before, added_patients):
    splits = split_cases([(patient, None) for patient in patients_before], 0.2)
    before = dict(zip(patients_before, splits, strict=True))
    assert [before[patient] for patient in patients_before] == splits
    assert assign_splits(patients_before[::-1]) == before
    after = assign_splits(patients_before + added_patients, previous_splits=before)
    assert all((after[patient] == "test") == (split == "test") for patient, split in before.items())


def test_explicit_splits_are_kept_and_apply_to_the_whole_patient():
    cases = [("a", "test"), ("a", None), ("b", "val"), ("b", None), ("c", None), ("d", "train"), ("d", "test")]
    assert split_cases(cases, 0.5) == ["test", "test", "val", "val", "train", "train", "test"]
    assert sorted(split_cases([(patient, "train") for patient in "abcde"], 0.2)) == ["train"] * 4 + ["val"]
