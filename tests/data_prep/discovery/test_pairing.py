"""Classification of files as images, labels or overlays, and errors for unused annotations and options."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK
from PIL import Image

from data_prep.cli import main
from data_prep.dicom.seg import write_seg
from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.options import Options
from tests.data_prep.dicom.test_labels import make_box_contour, save_structures
from tests.data_prep.factories import (
    discover_cases,
    get_label_pairs,
    make_ct,
    make_photo,
    make_photo_mask,
    make_volume_mask,
    write_files,
    write_image,
    write_nifti,
    write_pairs,
    write_series,
)


def list_images(root):
    result = find_cases(root, labelled=False)
    return sorted(Path(case.source).relative_to(root).as_posix() for case in result.cases)


def read_labels(source, **options):
    return [case.read_raw_label(case.read()).array for case in discover_cases(source, **options).cases]


def test_a_mask_beside_a_structure_set_is_its_export(tmp_path):
    for name in "ab":
        images = write_series(tmp_path / name, PatientID=name)
        save_structures(tmp_path / "rt", images[0], {"GTV": [make_box_contour(images[0], 2, 5)]}).rename(
            tmp_path / f"{name}.dcm"
        )
    result = discover_cases(write_files(tmp_path, [], ["export_mask.nii"]))
    assert (len(result.cases), result.errors) == (2, [])
    assert result.skipped_files == [(f"{tmp_path}/export_mask.nii", "a mask beside the RTSTRUCT or SEG that is used")]


@pytest.mark.parametrize("label", ["c{}.seg.nrrd", "c{}.mha", "c{}-label.nrrd"])
def test_itk_masks_beside_their_images(tmp_path, label):
    expected = {f"c{number}.nrrd": label.format(number) for number in (1, 2)}
    for index, (image, mask) in enumerate(expected.items()):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(make_ct().T), tmp_path / image)
        SimpleITK.WriteImage(
            SimpleITK.GetImageFromArray(make_volume_mask(index).T), tmp_path / mask
        )  # The first is empty.
    assert get_label_pairs(tmp_path) == expected
    assert list_images(tmp_path) == list(expected)


def test_a_mask_with_no_hint_in_its_name_is_rejected_when_read_unless_listed_as_an_image(tmp_path):
    many_labels = np.kron(np.arange(40).reshape(2, 4, 5).clip(15) - 15, np.ones((8, 8, 8))).astype(np.int16) * 50
    colours = np.zeros((96, 128, 3), np.uint8)
    colours[10:50, 9:99], colours[61:90, 5:70] = (250, 50, 83), (51, 221, 255)
    single_voxel = np.zeros((90, 90, 90), np.uint8)
    single_voxel[1, 1, 1] = 1
    for path in (
        write_nifti(tmp_path / "a.nii", make_volume_mask().astype(np.float32)),
        write_nifti(tmp_path / "b.nii", many_labels),
        write_nifti(tmp_path / "c.nii", single_voxel),
        write_image(tmp_path / "d.png", Image.fromarray(colours).reduce(2)),
        write_image(tmp_path / "e.jpg", make_photo_mask()),
        write_image(tmp_path / "f.png", 255 - make_photo_mask()),
    ):
        with pytest.raises(InputError, match="is a mask, not an image"):
            find_cases(path, labelled=False).cases[0].read()
    (tmp_path / "cases.csv").write_text("image\nf.png\n")
    assert discover_cases(tmp_path / "cases.csv").cases[0].read().shape == (24, 32)


def test_a_skull_stripped_8_bit_scan_is_an_image(tmp_path):
    array = np.zeros((20, 20, 20), np.uint8)
    array[5:15, 5:15, 5:15] = np.random.default_rng(0).integers(40, 120, (10, 10, 10))
    assert discover_cases(write_nifti(tmp_path / "brain.nii", array)).cases[0].read().modality == "mr"


@pytest.mark.parametrize(
    "overlay", ["images/overlay_{}.png", "overlays/{}.png", "drawn/{}.png", "images/{}_checked.png", "viz/{}.png"]
)
def test_an_overlay_is_neither_image_nor_label(tmp_path, overlay):
    write_files(tmp_path, ["images/0.png", "images/1.png"], ["masks/0.png", "masks/1.png"])
    for seed in (0, 1):
        write_image(
            tmp_path / overlay.format(seed),
            np.where(make_photo_mask()[..., None], np.uint8([0, 255, 0]), make_photo(seed)),
        )
    assert get_label_pairs(tmp_path) == {"images/0.png": "masks/0.png", "images/1.png": "masks/1.png"}
    assert list_images(tmp_path) == ["images/0.png", "images/1.png"]
    assert discover_cases(tmp_path).errors == []


def test_labels_that_share_only_a_number_with_their_images_are_paired_when_named(tmp_path):
    write_files(tmp_path, ["a/x1.png", "a/x2.png"], ["b/y01.png", "b/y02.png"])
    with pytest.raises(InputError, match="matches no image"):
        discover_cases(tmp_path)
    assert get_label_pairs(tmp_path, labels="b") == {"a/x1.png": "b/y01.png", "a/x2.png": "b/y02.png"}


def test_contour_drawings_are_labels_only_when_named(tmp_path):
    write_files(tmp_path, ["images/a.png"], ["contours/a.png"])
    with pytest.raises(InputError, match="a drawing of contours"):
        discover_cases(tmp_path)
    assert get_label_pairs(tmp_path, labels="contours") == {"images/a.png": "contours/a.png"}


def test_monai_label_drafts_are_used_only_when_named(tmp_path):
    write_files(tmp_path, ["a.nii", "b.nii"], ["labels/final/a.nii", "labels/original/a.nii", "labels/original/b.nii"])
    result = discover_cases(tmp_path)
    assert [case.label_source for case in result.cases] == [f"{tmp_path}/labels/final/a.nii"]
    assert [rejected.name for rejected in result.refused] == ["b"]
    assert get_label_pairs(tmp_path, labels="labels/original")["a.nii"] == "labels/original/a.nii"
    assert list_images(tmp_path) == ["a.nii", "b.nii"]


@pytest.mark.parametrize(
    "choices",
    [
        {"labels/reader1": "labels/reader1/a1.png", "labels/reader2": "labels/reader2/a1.png"},
        {"labels/anna": "labels/a1/anna/a1.png", "labels/bob": "labels/a1/bob/a1.png"},
        {"masks": "masks/a1.png", "masks/old": "masks/old/a1.png"},
        {".": "a1_mask.png", "masks": "masks/a1_mask.png"},
        {"SegmentationClass": "SegmentationClass/a1.png", "SegmentationObject": "SegmentationObject/a1.png"},
    ],
)
def test_every_listed_choice_is_resolved_by_the_labels_option(tmp_path, choices):
    write_files(tmp_path, ["a1.jpg"], choices.values())
    assert ", ".join(choices) in discover_cases(tmp_path).refused[0].reason
    for labels, expected in choices.items():
        assert get_label_pairs(tmp_path, labels=labels) == {"a1.jpg": expected}


@pytest.mark.parametrize("label", ["p{}/segmentations/{}.nii", "p{}/{}_mask.nii", "p{}/ct_{}.nii", "labels/p{}/{}.nii"])
def test_one_file_per_structure(tmp_path, label):
    masks = {
        "liver": make_volume_mask(),
        "kidney_left": np.roll(make_volume_mask(), 3, 0),
        "kidney_right": np.roll(make_volume_mask(), 3, 2),
    }
    for number in (1, 2):
        write_nifti(tmp_path / f"p{number}/ct.nii", make_ct())
        for name, mask in masks.items():
            write_nifti(tmp_path / label.format(number, name), mask)
    assert "--structure NAME" in discover_cases(tmp_path).refused[0].reason
    (tmp_path / label.format(2, "liver")).unlink()
    structures = ("kidney=kidney_left,Kidney Right", "Liver")
    result = discover_cases(tmp_path, structures=structures)
    assert result.label_names == {1: "kidney", 2: "Liver"}
    assert "no mask file for --structure Liver" in result.refused[0].reason
    expected = masks["kidney_left"] + masks["kidney_right"] + 2 * masks["liver"]
    np.testing.assert_array_equal(read_labels(tmp_path, structures=structures), [expected])


def test_different_structures_of_different_cases_are_not_one_label(tmp_path):
    write_files(tmp_path, ["p1/ct.nii", "p2/ct.nii"], ["p1/liver.nii", "p2/spleen.nii"])
    assert [("liver, spleen" in rejected.reason) for rejected in discover_cases(tmp_path).refused] == [True, True]
    assert len(get_label_pairs(tmp_path, structures=("organ=liver,spleen",))) == 2


@pytest.mark.parametrize("has_description", [False, True])
def test_four_digit_ids_are_no_channel_numbers(tmp_path, has_description):
    names = [f"liver_000{number}" for number in range(3)]
    write_files(tmp_path, [f"imagesTr/{name}.nii" for name in names])
    if has_description:
        (tmp_path / "dataset.json").write_text(json.dumps({"modality": {"0": "CT"}}))
    else:
        write_files(tmp_path, [], [f"labelsTr/{name}.nii" for name in names])
    assert [case.name for case in discover_cases(tmp_path).cases] == names


def test_the_ignore_label_is_rejected_by_name(tmp_path):
    (write_pairs(tmp_path, [1]) / "dataset.json").write_text(json.dumps({"labels": {"tumor": 1, "ignore": 2}}))
    with pytest.raises(InputError, match="'ignore' label"):
        discover_cases(tmp_path)
    assert list_images(tmp_path) == ["images/c1.nii.gz"]


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("a.json", '{"version": "5", "shapes": []}', "LabelMe"),
        ("coco.json", '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": []}', "COCO"),
        ("export.xml", '<?xml version="1.0"?>\n<annotations>\n<image/></annotations>', "CVAT"),
        ("labels/a.txt", "0 0.1 0.2 0.3 0.2 0.3 0.4\n", "YOLO"),
        ("a.roi", "Iout", "ImageJ"),
        ("a_mask.npy", "", ".npy"),
    ],
)
def test_an_annotation_without_a_reader_is_an_error(tmp_path, name, content, format_name):
    (write_files(tmp_path, ["a.jpg"]) / "labels").mkdir()
    (tmp_path / "a.jpg.json").write_text('{"Modality": "OP", "ImageType": ["ORIGINAL"]}')
    assert discover_cases(tmp_path).errors == []
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}: an annotation in {format_name}"):
        discover_cases(tmp_path)
    assert get_label_pairs(tmp_path, labels="none") == {"a.jpg": ""}
    write_files(tmp_path, [], ["masks/a.png"])
    assert len(discover_cases(tmp_path).errors) == 1
    assert discover_cases(tmp_path, labels="masks").errors == []


def test_a_structure_set_that_labels_nothing_is_an_error_unless_an_option_excludes_its_series(tmp_path):
    source = tmp_path / "raw"
    for name, modality in (("a", "CT"), ("b", "MR")):
        images = write_series(source / name, PatientID=name, Modality=modality)
        save_structures(source / f"rt_{name}", images[0], {"GTV": [make_box_contour(images[0], 2, 5)]})
    assert discover_cases(source, modality="ct").errors == []
    (source / "b").rename(tmp_path / "b")
    (error,) = discover_cases(source, modality="ct").errors
    assert error.startswith(f"{source}/rt_b/RS.dcm: RTSTRUCT that was drawn on no usable series")
    assert main(["convert", str(source), "--out", str(tmp_path / "dataset")]) == 1


def test_a_predicted_seg_is_a_label_only_when_named(tmp_path):
    write_series(tmp_path / "ct")
    write_seg(tmp_path / "prediction.dcm", discover_cases(tmp_path).cases[0].series, make_volume_mask(), {1: "tumour"})
    with pytest.raises(InputError, match=r"prediction\.dcm: dualclaw's uncorrected prediction"):
        discover_cases(tmp_path)
    np.testing.assert_array_equal(read_labels(tmp_path, labels="prediction.dcm"), [make_volume_mask()])
    (tmp_path / "cases.csv").write_text("image,label\nct,prediction.dcm\n")
    np.testing.assert_array_equal(read_labels(tmp_path), [make_volume_mask()])


@pytest.mark.parametrize(
    ("source", "options", "flag"),
    [
        (".", {"series": "2"}, "series"),
        (".", {"modality": "ct"}, "modality"),
        (".", {"png": True, "window": "lung"}, "window"),
        (".", {"png": True}, "png"),
        (".", {"test_share": 0.5}, "test-share"),
        (".", {"labels": "none", "structures": ("a",)}, "structure"),
        ("cases.csv", {"label_suffix": "_mask"}, "label-suffix"),
        ("cases.csv", {"labels": "masks"}, "labels"),
    ],
)
def test_an_option_without_effect_is_an_error(tmp_path, source, options, flag):
    (write_files(tmp_path, ["a.png"], ["a_mask.png"]) / "cases.csv").write_text(
        "image,label,split\na.png,a_mask.png,test\n"
    )
    with pytest.raises(InputError, match=f"--{flag} has no effect"):
        find_cases(tmp_path / source, Options(**options), labelled=True)
