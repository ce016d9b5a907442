import gzip
import json
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from data_prep.convert import convert
from data_prep.dataset import is_dataset, load_dataset
from data_prep.dataset.writer import DatasetWriter
from data_prep.errors import InputError
from data_prep.images import read_scan
from data_prep.masks import read_mask
from data_prep.options import Options
from tests.data_prep.dicom.exports import SECRETS
from tests.data_prep.factories import (
    AFFINE,
    discover_cases,
    make_ct,
    make_photo,
    make_photo_mask,
    make_volume_mask,
    read_voxels,
    write_files,
    write_image,
    write_nifti,
    write_pairs,
    write_series,
)


@pytest.fixture
def source(tmp_path):
    return write_pairs(tmp_path / "source", range(5))


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_all_bytes(directory):
    contents = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    return b"\n".join(
        bytes(path.relative_to(directory)) + (gzip.decompress(data) if path.suffix == ".gz" else data)
        for path, data in contents.items()
    )


def test_voxels_and_geometry_are_preserved_and_monai_loads_the_datalist(source, output_directory):
    from monai.data import load_decathlon_datalist

    assert "Taken as CT" in str(convert(source, output_directory))
    datalists = [
        load_decathlon_datalist(output_directory / "dataset.json", True, key)
        for key in ("training", "validation", "test")
    ]
    assert list(map(len, datalists)) == [3, 1, 1]
    for entry in datalists[0]:
        np.testing.assert_array_equal(read_voxels(entry["image"]), make_ct(int(entry["name"][1:])))
        np.testing.assert_array_equal(read_voxels(entry["label"]), make_volume_mask())
        np.testing.assert_allclose(nib.load(entry["label"]).affine, AFFINE)
    moved_dataset = load_dataset(shutil.move(output_directory, output_directory.with_name("moved")))
    assert all(case.image.exists() for case in moved_dataset.cases)
    assert [case.split for case in discover_cases(moved_dataset.directory).cases] == [
        case.split for case in moved_dataset.cases
    ]


def test_statistics_exclude_the_test_split(tmp_path, output_directory):
    write_files(tmp_path, ["a.nii"], ["a_mask.nii"])
    write_nifti(tmp_path / "b.nii", make_ct() + 500 * make_volume_mask().astype(np.int16), np.eye(4))
    write_nifti(tmp_path / "b_mask.nii", make_volume_mask(), np.eye(4))
    (tmp_path / "cases.csv").write_text("image,label,split\na.nii,a_mask.nii,train\nb.nii,b_mask.nii,test\n")
    convert(tmp_path / "cases.csv", output_directory)
    statistics = load_dataset(output_directory).statistics
    assert statistics["spacing"] == pytest.approx([0.5, 0.8, 2.5])
    assert statistics["foreground"]["mean"] == pytest.approx(make_ct()[make_volume_mask() > 0].mean(), abs=1)
    assert statistics["intensity"]["std"] == pytest.approx(make_ct().std(), rel=0.01)


def test_labels_are_renumbered_across_the_dataset_when_masks_change(source, output_directory):
    def convert_and_read_labels():
        convert(source, output_directory)
        dataset = load_dataset(output_directory)
        return [int(read_voxels(case.label).max()) for case in dataset.cases], dataset.label_values

    for index, value in enumerate([1, 255, 0, 1, 1]):
        write_nifti(source / f"labels/c{index}.nii.gz", make_volume_mask(value))
    assert convert_and_read_labels() == ([1, 1, 0, 1, 1], {1: 1})
    for index, value in enumerate([5, 5, 0, 5, 5]):
        write_nifti(source / f"labels/c{index}.nii.gz", make_volume_mask(value))
    assert convert_and_read_labels() == ([1, 1, 0, 1, 1], {1: 5})
    before = load_dataset(output_directory).cases[0].fingerprint
    write_nifti(source / "labels/c4.nii.gz", make_volume_mask(2))
    assert convert_and_read_labels() == ([2, 2, 0, 2, 1], {1: 2, 2: 5})
    assert load_dataset(output_directory).cases[0].fingerprint != before


def test_white_is_a_separate_label_if_other_masks_have_grey_levels(tmp_path, output_directory):
    source = write_files(tmp_path / "source", ["a.png", "b.png"], ["a_mask.png"])
    write_image(source / "b_mask.png", make_photo_mask(128))
    convert(source, output_directory)
    assert [read_mask(case.label, read_scan(case.image)).max() for case in load_dataset(output_directory).cases] == [
        2,
        1,
    ]


def test_only_modified_cases_are_reconverted(source, output_directory):
    convert(source, output_directory)
    first = (output_directory / "dataset.json").read_text()
    assert len(convert(source, output_directory).skipped) == 5
    assert (output_directory / "dataset.json").read_text() == first
    write_nifti(source / "images/c0.nii.gz", make_ct(9))
    write_nifti(source / "labels/c1.nii.gz", make_volume_mask(0))
    (output_directory / "images/c2.nii.gz").write_bytes(b"")
    (source / "images/c3.nii.gz").unlink()
    summary = convert(source, output_directory)
    assert (summary.done, summary.skipped) == (["c0", "c1", "c2"], ["c4"])
    np.testing.assert_array_equal(read_voxels(output_directory / "images/c0.nii.gz"), make_ct(9))
    assert not (output_directory / "images/c3.nii.gz").exists()


def test_existing_discovery_result_is_reused(source, output_directory, monkeypatch):
    discovery = discover_cases(source)
    monkeypatch.delattr("data_prep.convert.find_cases")
    assert len(convert(source, output_directory, discovery=discovery).done) == 5


def test_killed_conversion_cannot_be_loaded_and_resumes(source, output_directory):
    script = """
import os, pathlib, sys
from data_prep.convert import convert
from data_prep.dataset import conversion
conversion._WORKER_COUNT = 1
replace = pathlib.Path.replace
pathlib.Path.replace = lambda path, target: os._exit(9) if target.match("labels/c3*") else replace(path, target)
convert(*sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, source, output_directory], capture_output=True).returncode == 9
    assert list(output_directory.rglob(".partial*"))
    with pytest.raises(InputError, match="did not finish"):
        load_dataset(output_directory)
    summary = convert(source, output_directory)
    assert (summary.skipped, summary.done) == (["c0", "c1", "c2"], ["c3", "c4"])
    assert not list(output_directory.rglob(".partial*"))


def test_test_split_is_stable_when_cases_are_added(source, output_directory):
    def convert_and_get_test_patients():
        convert(source, output_directory)
        return {case.patient for case in load_dataset(output_directory).cases if case.split == "test"}

    before = convert_and_get_test_patients()
    write_pairs(source, range(5, 20))
    after = convert_and_get_test_patients()
    assert (len(after), after & {f"c{index}" for index in range(5)}) == (4, before)


def test_invalid_cases_are_rejected_individually_and_write_no_files(source, output_directory):
    (source / "images/c0.nii.gz").write_bytes(b"not an image")
    write_nifti(source / "labels/c1.nii.gz", make_volume_mask()[1:])
    write_nifti(source / "images/c2.nii.gz", (make_ct() + 1000).astype(np.uint16))
    summary = convert(source, output_directory)
    assert summary.done == ["c3", "c4"]
    for rejected_case, cause in zip(summary.refused, ["cannot be read", "size", "is MR"], strict=True):
        assert cause in rejected_case.reason
    assert sorted(path.name for path in (output_directory / "images").iterdir()) == ["c3.nii.gz", "c4.nii.gz"]


def test_unrelated_files_are_never_overwritten(source, output_directory, tmp_path):
    before = read_all_bytes(source)
    for target in (source, source / "images", tmp_path):
        with pytest.raises(InputError, match="--out"):
            convert(source, target)
    assert read_all_bytes(source) == before
    convert(source, output_directory)
    with pytest.raises(InputError, match="another source"):
        convert(write_pairs(tmp_path / "other", [7]), output_directory)
    with DatasetWriter(output_directory, Options()).lock_dataset(), pytest.raises(InputError, match="Another process"):
        convert(source, output_directory)
    convert(source, source / "prepared")
    assert len(convert(source, source / "prepared").skipped) == 5


def test_newer_format_version_is_rejected(source, output_directory):
    convert(source, output_directory)
    assert is_dataset(output_directory) and not is_dataset(source)
    content = json.loads((output_directory / "dataset.json").read_text())
    (output_directory / "dataset.json").write_text(json.dumps(content | {"format_version": 2}))
    with pytest.raises(InputError, match="newer"):
        load_dataset(output_directory)


def test_headers_cause_no_identifier_leak_or_path_traversal(tmp_path, output_directory):
    write_series(tmp_path / "source/a", PatientID="../../escape", SeriesDescription=SECRETS["PatientName"])
    summary = convert(tmp_path / "source", output_directory, Options(png=True))
    assert summary.done == ["escape"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]
    for secret in SECRETS.values():
        assert secret.encode() not in read_all_bytes(output_directory) + str(summary).encode()


def test_pseudonyms_replace_ids_and_paths_in_an_existing_dataset(tmp_path, output_directory):
    source = tmp_path / "Hospital"
    for index in range(4):
        write_series(source / f"Miller{index}", index, PatientID=f"MRN{index}", depths=[0, 2, 4, 7, 9, 11])
    (source / "Miller3/IM0002.dcm").write_bytes(b"")
    convert(source, output_directory)
    splits = {case.patient: case.split for case in load_dataset(output_directory).cases}
    summary = convert(source, output_directory, Options(pseudonymise=True))
    for secret in (b"MRN", b"Miller", b"Hospital"):
        assert secret not in read_all_bytes(output_directory) + str(summary).encode()
    key = json.loads((tmp_path / "out.key.json").read_text())
    assert {key["patients"][case.patient]: case.split for case in load_dataset(output_directory).cases} == splits
    assert "IM0002.dcm" in key["cases"][summary.refused[0].name]["refused"]
    assert convert(source, output_directory, Options(pseudonymise=True)).skipped == summary.done
    assert set(convert(source, tmp_path / "other", Options(pseudonymise=True)).done).isdisjoint(summary.done)


@pytest.mark.parametrize(("window", "low", "high"), [(None, -160, 240), ("Lung", -1350, 150), ("-50,200", -150, 50)])
def test_png_slices_are_windowed_and_in_radiological_orientation(tmp_path, output_directory, window, low, high):
    (source := tmp_path / "source").mkdir()
    for name, array in (("a.nii", make_ct()), ("a_mask.nii", make_volume_mask())):
        nib.save(nib.Nifti1Image(array, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]]), source / name)
    convert(source, output_directory)
    convert(source, output_directory, Options(png=True, window=window))
    expected = np.interp(make_ct().T[1], [low, high], [0, 255])
    np.testing.assert_allclose(Image.open(output_directory / "png/a/0002.png"), expected, atol=0.51)
    np.testing.assert_array_equal(Image.open(output_directory / "png/a/0002_mask.png"), make_volume_mask(255).T[1])
    convert(output_directory / "png", tmp_path / "again", Options(modality="ct"))
    (case,) = load_dataset(tmp_path / "again").cases
    assert read_scan(case.image).spacing is None
    np.testing.assert_array_equal(read_voxels(case.label), make_volume_mask())


def test_exif_is_stripped_and_pixels_are_preserved(tmp_path, output_directory):
    exif = Image.Exif()
    exif[315] = "Miller"
    convert(write_image(tmp_path / "a.png", make_photo(), exif=exif), output_directory)
    assert b"Miller" not in read_all_bytes(output_directory)
    np.testing.assert_array_equal(Image.open(output_directory / "images/a.png"), make_photo())


def test_real_contours_match_the_published_labels(real_data, output_directory):
    assert len(convert(real_data / "sarcoma_dicom", output_directory).done) == 3
    for case in load_dataset(output_directory).cases:
        actual, expected = (
            nib.as_closest_canonical(nib.load(path))
            for path in (case.label, real_data / "sarcoma_ct/labels" / case.label.name)
        )
        np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-2)
        np.testing.assert_array_equal(actual.dataobj, expected.dataobj)
