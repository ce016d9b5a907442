import json
import shutil
import zipfile

import numpy as np
import pytest

from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.images import read_scan
from data_prep.utils.storage import OUTPUT_MARKER
from tests.data_prep.factories import (
    discover_cases,
    get_label_pairs,
    make_ct,
    make_photo,
    make_volume_mask,
    write_files,
    write_image,
    write_nifti,
    write_series,
)

LAYOUTS = [
    ("images/{}.png", "labels/{}.png"),
    ("Images/{}.JPG", "Ground Truth/{}.tif"),
    ("images/{}.png", "vessels/{}.png"),
    ("train/images/{}.png", "train/masks/{}_mask.png"),
    ("images/train/{}.png", "masks/train/{}.png"),
    ("train_images/{}.png", "train_masks/{}.png"),
    ("{}.png", "masks/{}.png"),
    ("{}.jpg", "{}_1stHO.png"),
    ("im{}.ppm", "im{}.ah.ppm"),
    ("im{}.ppm", "labels-ah/im{}.ah.ppm"),
    ("training/images/{}_training.tif", "training/1st_manual/{}_manual1.gif"),
    ("{}_image.png", "{}_label.png"),
    ("eye_{}.png", "mask_eye_{}.png"),
    ("imagesTr/a_{}_0000.nii.gz", "labelsTr/a_{}.nii.gz"),
    ("img/img{}.nii", "label/label{}.nii"),
    ("volume-{}.nii", "segmentation-{}.nii"),
    ("case_{}/imaging.nii.gz", "case_{}/segmentation.nii.gz"),
    ("p{}/t2.nii.gz", "p{}/tumour_mask.nii.gz"),
    ("p{}/ct.nii.gz", "p{}/segmentations/liver.nii.gz"),
    ("liver_segmentation/c{}.nii.gz", "liver_segmentation/c{}_seg.nii.gz"),
    ("c{}.nii.gz", "c{}.nii"),
    ("{}.jpg", "{}.png"),
    ("{}.png", "{}.jpg"),
    ("{}.png", "vessels_{}.png"),
    ("p{}/ct.nii.gz", "p{}/tumour.nii.gz"),
    ("p{}/ct.nii.gz", "p{}/segmentations/rib_left_7.nii.gz"),
    ("p{}/fundus.jpg", "p{}/vessels.png"),
    ("eyes/e{}.jpg", "drawn/e{}.png"),
    ("c{}.nii.gz", "labels/final/c{}.nii.gz"),
    ("images/c{}.nii.gz", "labels/c{}/liver.nii.gz"),
    ("segmentation/images/{}.png", "segmentation/masks/{}.png"),
    ("Segmentation/p{}/ct.nii.gz", "Segmentation/p{}/liver.nii.gz"),
    ("images/p{}/t2.nii.gz", "labels/p{}/tumour.nii.gz"),
    ("c{0}/images/c{0}.png", "c{0}/masks/nucleus7.png"),
    ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
    ("图 像 [1]/images/{}.png", "图 像 [1]/labels/{}.png"),
]


@pytest.mark.parametrize(("image", "label"), LAYOUTS)
def test_each_image_gets_its_own_label_and_no_label_is_classified_as_a_scan(tmp_path, image, label):
    expected = {image.format(number): label.format(number) for number in (1, 2, 11)}
    write_files(tmp_path, expected, expected.values())
    assert get_label_pairs(tmp_path) == expected
    assert {case.source for case in find_cases(tmp_path, labelled=False).cases} == {str(tmp_path / x) for x in expected}
    assert len({case.patient for case in discover_cases(tmp_path).cases}) == 3


def test_photos_whose_names_extend_one_another_are_all_scans(tmp_path):
    write_files(tmp_path, ["eye.jpg", "eye_2.jpg", "eye copy.jpg", "mask_study_7.jpg"])
    assert len(find_cases(tmp_path, labelled=False).cases) == 4


def test_duplicate_names_are_disambiguated(tmp_path):
    write_files(tmp_path, ["a/1.png", "b/1.png", "b/1.jpg", "c/X.png", "c/x.png", "-=rm;..png"])
    names = [case.name for case in find_cases(tmp_path, labelled=False).cases]
    assert sorted(names) == ["X", "a_1", "b_1_jpg", "b_1_png", "rm", "x_2"]


def test_two_suffixes_are_ambiguous_even_for_an_image_that_has_only_one(tmp_path):
    write_files(tmp_path, ["a.jpg", "b.jpg"], ["a_1stHO.png", "a_2ndHO.png", "b_2ndHO.png"])
    assert [("_1stHO, _2ndHO" in rejected.reason) for rejected in discover_cases(tmp_path).refused] == [True, True]
    for suffix in ("_2ndHO", "2ndho", "_2ndHO.png"):
        assert get_label_pairs(tmp_path, label_suffix=suffix) == {"a.jpg": "a_2ndHO.png", "b.jpg": "b_2ndHO.png"}
    assert [rejected.name for rejected in discover_cases(tmp_path, label_suffix="_1stHO").refused] == ["b"]


def test_two_directories_are_ambiguous(tmp_path):
    root = write_files(tmp_path / "set", ["images/a.jpg"], ["manual1/a.tif", "mask/a_mask.tif", "../apart/a.png"])
    assert "manual1, mask" in discover_cases(root).refused[0].reason
    for labels in ("manual1", "manual1/", root / "manual1"):
        assert get_label_pairs(root, labels=labels) == {"images/a.jpg": "manual1/a.tif"}
    assert get_label_pairs(root, labels=tmp_path / "apart") == {"images/a.jpg": str(tmp_path / "apart/a.png")}
    assert get_label_pairs(root / "images", labels=root / "mask") == {"a.jpg": str(root / "mask/a_mask.tif")}
    assert get_label_pairs(root, labels="none") == {"images/a.jpg": ""}
    with pytest.raises(InputError, match="manual2"):
        discover_cases(root, labels="manual2")


def test_an_image_without_a_label_is_rejected_and_a_label_without_an_image_is_an_error(tmp_path):
    result = discover_cases(write_files(tmp_path, ["images/1.nii", "images/2.nii"], ["labels/1.nii", "labels/3.nii"]))
    assert [rejected.name for rejected in (*result.cases, *result.refused)] == ["1", "2"]
    assert [error.partition(".nii: a label that matches no image")[0] for error in result.errors] == [
        f"{tmp_path}/labels/3"
    ]


@pytest.mark.parametrize(
    "description",
    [
        {"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "head", "2": "tail"}},
        {"channel_names": {"0": "T2"}, "labels": {"background": 0, "head": 1, "tail": 2, "whole": [1, 2]}},
    ],
)
def test_decathlon_and_nnunet(tmp_path, description):
    images = ["imagesTr/a.nii.gz", "imagesTr/b_0000.nii.gz", "imagesTr/b_0001.nii.gz", "imagesTs/c.nii.gz"]
    write_files(tmp_path, images, ["labelsTr/a.nii.gz", "labelsTr/b.nii.gz"])
    (tmp_path / "imagesTr/._a.nii.gz").write_bytes(b"\0")
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    result = discover_cases(tmp_path)
    assert result.label_names == {1: "head", 2: "tail"}
    assert [(case.name, case.split, case.read().modality) for case in result.cases] == [("a", None, "mr")]
    assert ["second channel" in rejected.reason for rejected in result.refused] == [True]
    write_files(tmp_path, [], ["labelsTs/c.nii.gz"])
    assert [case.split for case in discover_cases(tmp_path).cases] == ["train", "test"]


def write_teddy_cup(root, dicom):
    for patient in ("1001", "1002"):
        for start, phase in ((10001, "arterial phase"), (20001, "venous phase")):
            directory = root / patient / phase
            if dicom:  # File names are in reverse slice order.
                write_series(directory, name="{}.dcm", start=start, PatientID="", depths=2.5 * np.arange(6)[::-1])
            for k in range(6):
                number = start + k if dicom else 8 + k
                if not dicom:
                    write_image(directory / f"{number}.png", make_photo(k, (12, 10)))
                write_image(directory / f"{number}_mask.png", make_volume_mask(255).T[k])
                write_image(directory / f"{number}_contour.png", make_photo(k, (12, 10, 3)))
    return root


@pytest.mark.parametrize("dicom", [True, False])
def test_the_ct_papers_layout(tmp_path, dicom):
    result = discover_cases(write_teddy_cup(tmp_path / "export/data", dicom).parent)
    names = [f"{patient}_{phase}_phase" for patient in ("1001", "1002") for phase in ("arterial", "venous")]
    assert [(case.name, case.patient) for case in result.cases] == [(name, name[:4]) for name in names]
    assert [case.name for case in find_cases(tmp_path, labelled=False).cases] == names
    assert [(case.name, case.patient) for case in discover_cases(tmp_path / "export/data/1001").cases] == [
        (name, "1001") for name in names[:2]
    ]
    assert [case.name for case in discover_cases(tmp_path, series="Venous").cases] == names[1::2]
    scan = result.cases[0].read()
    np.testing.assert_array_equal(result.cases[0].read_label(scan), make_volume_mask()[..., :: -1 if dicom else 1])
    if not dicom:
        assert (scan.modality, scan.spacing) == ("slices", None)
        np.testing.assert_array_equal(scan.array.T, [make_photo(k, (12, 10)) for k in range(6)])


def test_missing_slice_masks_are_background_only_where_no_blank_ones_were_saved(tmp_path):
    directory = write_teddy_cup(tmp_path, dicom=False) / "1001/arterial phase"
    (directory / "8_mask.png").unlink()
    (case,) = discover_cases(directory).cases
    with pytest.raises(InputError, match=r"8\.png has no mask"):
        case.read_label(case.read())
    for number in (11, 12, 13):
        (directory / f"{number}_mask.png").unlink()
    (case,) = discover_cases(directory).cases
    np.testing.assert_array_equal(case.read_label(case.read()), make_volume_mask())


def test_grey_photos_are_stacked_only_in_directories_of_patients(tmp_path):
    for directory in ("sorted/healthy", "sorted/ill", "scans/p1", "scans/p2"):
        for k in range(8):
            write_image(tmp_path / directory / f"{k}.png", make_photo(k, (12, 10)))
    assert (
        len(discover_cases(tmp_path / "sorted").cases)
        == len(discover_cases(tmp_path / "scans", modality="photo").cases)
        == 16
    )
    assert [case.name for case in discover_cases(tmp_path / "scans").cases] == ["p1", "p2"]
    assert len(discover_cases(tmp_path / "scans/p1", modality="ct").cases) == 1


@pytest.mark.parametrize(
    ("directory", "label"),
    [
        ("images/s{}", "labels/s{}.nii.gz"),
        ("s{}/DICOM", "s{}/label.nii.gz"),
        ("s{}", "s{}/tumour.nii.gz"),
        ("export/x{}/y", "masks/ID{}.nii.gz"),
    ],
)
def test_dicom_with_a_nifti_label(tmp_path, directory, label):
    for number in (1, 2):
        write_series(tmp_path / directory.format(number), PatientID=f"ID{number}")
        write_nifti(tmp_path / label.format(number), make_volume_mask())
    assert get_label_pairs(tmp_path) == {directory.format(number): label.format(number) for number in (1, 2)}
    assert len(find_cases(tmp_path, labelled=False).cases) == 2


def test_series_are_filtered_and_screenshots_are_skipped(tmp_path):
    (first, *_) = write_series(tmp_path, name="a{}", SeriesNumber=2, SeriesDescription="Native 3mm")
    write_series(tmp_path, name="b{}", SeriesNumber=3, SeriesDescription="Portal")
    write_files(tmp_path, ["screenshot.png"])
    assert [case.name for case in discover_cases(tmp_path).cases] == ["P1_2", "P1_3"]
    for query, number in (("3", 3), ("native", 2), (first.SeriesInstanceUID, 2)):
        assert [case.series.number for case in discover_cases(tmp_path, series=query).cases] == [number]
    with pytest.raises(InputError, match=r"series 3 \(Portal\) does not match"):
        discover_cases(tmp_path, series="9")
    with pytest.raises(InputError, match="2 scans"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("names", "patients"),
    [
        (["Image_01L.jpg", "Image_01R.jpg", "Image_02L.jpg"], 2),
        (["7_OD_1.jpg", "7_OS_2.jpg", "8_OD.jpg"], 2),
        (["anna left.png", "anna right.png", "carl.png"], 2),
        (["left/1.png", "right/1.png", "left/2.png"], 2),
        (["p1/a.png", "p1/b.png", "p2/a.png"], 2),
        (["healthy/a.png", "healthy/b.png", "ill/c.png"], 3),
        (["01_dr.png", "01_g.png", "01_h.png"], 3),
        (["sub-01_ses-1.nii", "sub-01_ses-2.nii", "c3_arterial.nii", "c3_venous.nii"], 2),
    ],
)
def test_patients_are_inferred_with_a_note(tmp_path, names, patients):
    result = discover_cases(write_files(tmp_path, names))
    assert len({case.patient for case in result.cases}) == patients
    assert "cases.csv" in result.notes[0]


def test_a_zip_reads_like_its_directory_and_messages_name_the_zip(tmp_path):
    write_teddy_cup(tmp_path / "tree", dicom=True)
    (tmp_path / "tree/1002/venous phase/20003.dcm").write_bytes(b"")
    archive = shutil.make_archive(tmp_path / "scans", "zip", tmp_path / "tree")
    result = discover_cases(archive)
    assert [case.name for case in result.cases] == [case.name for case in discover_cases(tmp_path / "tree").cases]
    assert [case.fingerprint for case in result.cases] == [case.fingerprint for case in discover_cases(archive).cases]
    assert result.refused[0].reason.startswith(f"{archive}/1002/venous phase/20003.dcm")
    np.testing.assert_array_equal(result.cases[0].read().array, make_ct()[..., ::-1])


def test_names_in_a_zip_cannot_escape_the_extraction_directory(tmp_path, monkeypatch):
    (temporary_directory := tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    content = write_image(tmp_path / "eye.png", make_photo()).read_bytes()
    (source := tmp_path / "source").mkdir()
    with zipfile.ZipFile(source / "a.zip", "w") as archive:
        for name in ("../../up.png", f"{tmp_path}/absolute.png", "..\\windows.png", "__MACOSX/._up.png"):
            archive.writestr(name, content)
    (source / "truncated.zip").write_bytes(b"PK")
    result = discover_cases(source)
    assert sorted(case.name for case in result.cases) == ["absolute", "up", "windows"]
    assert "truncated.zip cannot be extracted" in result.refused[0].reason
    (directory,) = {
        temporary_directory / path.relative_to(temporary_directory).parts[0]
        for path in temporary_directory.rglob("*.png")
    }
    assert [path for path in tmp_path.rglob("*.png") if directory not in path.parents] == [tmp_path / "eye.png"]


def test_output_directories_and_symlink_cycles_are_not_searched(tmp_path):
    write_files(tmp_path, ["a.png"], ["out/masks/a.png"])
    (tmp_path / "out" / OUTPUT_MARKER).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    assert get_label_pairs(tmp_path) == {"a.png": ""}
    with pytest.raises(InputError, match="results"):
        discover_cases(tmp_path / "out")


def test_a_missing_path_and_an_empty_directory_are_errors(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        discover_cases(tmp_path / "typo")
    with pytest.raises(InputError, match="holds no CT"):
        discover_cases(tmp_path)
