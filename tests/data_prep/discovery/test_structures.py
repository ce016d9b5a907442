import numpy as np
import pytest

from data_prep.errors import InputError
from data_prep.masks import read_mask
from tests.data_prep.dicom.test_labels import make_box_contour, save_structures
from tests.data_prep.factories import discover_cases, write_series


def write_patients(root, *structures):
    for number, names in enumerate(structures):
        images = write_series(root / f"p{number}", number, PatientID=f"P{number}")
        save_structures(
            root / f"p{number}", images[0], {name: [make_box_contour(images[k], 2, 5)] for k, name in enumerate(names)}
        )
    return root


def test_the_only_structure_is_selected_case_insensitively(tmp_path):
    write_series(tmp_path / "p0/other", PatientID="P0", SeriesNumber=9)
    result = discover_cases(write_patients(tmp_path, ["GTV"], ["gtv"]))
    assert (result.label_names, result.refused) == ({1: "GTV"}, [])
    assert [case.read_label(case.read()).sum() for case in result.cases] == [9, 9]
    assert "another series" in result.skipped_files[0].reason


@pytest.mark.parametrize("structures", [[["BODY"]], [["GTV", "Bladder"]], [["GTV"], ["Tumor"]]])
def test_ambiguous_structures_are_listed(tmp_path, structures):
    result = discover_cases(write_patients(tmp_path, *structures))
    assert not result.cases
    assert all(name in result.refused[0].reason for names in structures for name in [*names, "--structure"])


def test_aliases_give_the_same_value_in_every_patient(tmp_path):
    write_patients(tmp_path, ["Node", "GTV"], ["tumor", "node"], ["Liver"], ["GTV"])
    result = discover_cases(tmp_path, structures=("tumour=gtv, Tumor", "node"))
    assert result.label_names == {1: "tumour", 2: "node"}
    first, second = (case.read_raw_label(case.read()) for case in result.cases)
    assert (first.array[3, 3, :2].tolist(), second.array[3, 3, :2].tolist()) == ([2, 1], [1, 2])
    assert "no structure named node" in result.refused[1].reason
    assert "It has: Liver" in result.refused[0].reason
    assert discover_cases(tmp_path, structures=("node",)).cases[0].fingerprint != result.cases[0].fingerprint


def test_two_files_with_one_structure_are_ambiguous(tmp_path):
    images = write_series(tmp_path)
    for reader, size in (("first", 4), ("second", 5)):
        save_structures(tmp_path / reader, images[0], {"GTV": [make_box_contour(images[0], 2, size)]})
    assert "--labels" in discover_cases(tmp_path).refused[0].reason
    (case,) = discover_cases(tmp_path, labels="second").cases
    assert case.read_label(case.read()).sum() == 9


def test_real_segments_equal_their_nrrd_and_overlap_needs_a_choice(real_data):
    directory = real_data / "dicom/with_seg"

    def find_case(**options):
        (case,) = [case for case in discover_cases(directory, **options).cases if "ct-3slice" in case.source]
        return case

    scan = (liver := find_case(labels="liver.dcm")).read()
    np.testing.assert_array_equal(liver.read_label(scan), read_mask(directory / "liver_seg.nrrd", scan))
    with pytest.raises(InputError, match=r"overlap.*--structure"):
        find_case(labels="partial_overlaps.dcm").read_label(scan)
    assert find_case(structures=("green",)).read_label(scan).any()


def test_an_unused_alias_gets_a_note(tmp_path):
    result = discover_cases(write_patients(tmp_path, ["GTV"], ["GTV"]), structures=("tumour=GTV,GTV_Mass",))
    assert (len(result.cases), result.refused) == (2, [])
    assert "no file has GTV_Mass" in result.notes[0]
