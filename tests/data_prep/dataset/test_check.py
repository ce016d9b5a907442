import shutil

import nibabel as nib
import pytest

from data_prep.convert import convert
from data_prep.dataset.check import check_dataset
from tests.data_prep.factories import AFFINE, make_ct, make_volume_mask, write_nifti, write_pairs


@pytest.fixture
def source(tmp_path):
    return write_pairs(tmp_path / "source", range(3))


def convert_and_check(source):
    convert(source, output_directory := source.parent / "out")
    return check_dataset(output_directory)


def test_empty_masks_are_reported_only_if_all_are_empty(source):
    for index, problem_count in enumerate([0, 0, 1]):
        write_nifti(source / f"labels/c{2 - index}.nii.gz", make_volume_mask(0))
        (source / "cases.csv").write_text("image,split\nimages/c0.nii.gz,train\n")
        assert len(convert_and_check(source)) == problem_count


def test_scans_without_labels_convert_and_are_reported(source):
    shutil.rmtree(source / "labels")
    (problem,) = convert_and_check(source)
    assert "No label for 3 images" in problem


def test_patient_in_two_splits_is_reported(source):
    rows = [
        f"images/c{index}.nii.gz,labels/c{index}.nii.gz,{columns}"
        for index, columns in enumerate(["Ann,train", "ann,test", "Bo,val"])
    ]
    (source / "cases.csv").write_text("\n".join(["image,label,patient,split", *rows]))
    (problem,) = convert_and_check(source / "cases.csv")
    assert "Ann is in more than one split: c0 (train), c1 (test)" in problem


def test_duplicate_image_is_detected_across_dtype_and_axis_order(source):
    duplicate = nib.Nifti1Image(make_ct(0).astype("f4"), AFFINE).as_reoriented([[1, -1], [2, 1], [0, 1]])
    nib.save(duplicate, source / "images/c2.nii.gz")
    (problem,) = convert_and_check(source)
    assert "same image appears 2 times: c0" in problem


@pytest.mark.parametrize(
    ("label", "cause"), [(None, "missing"), (make_volume_mask()[1:], "size"), (make_volume_mask(7), "not labels of")]
)
def test_label_modified_after_conversion_is_reported(source, label, cause):
    assert convert_and_check(source) == []
    path = source.parent / "out/labels/c1.nii.gz"
    path.unlink() if label is None else write_nifti(path, label)
    (problem,) = check_dataset(source.parent / "out")
    assert cause in problem


def test_thorough_check_detects_corruption_at_unchanged_file_size(source):
    convert_and_check(source)
    path = source.parent / "out/images/c1.nii.gz"
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    assert "c1.nii.gz" in check_dataset(source.parent / "out", thorough=True)[0]
