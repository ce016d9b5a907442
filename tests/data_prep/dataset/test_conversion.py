"""Conversion into an existing data set never loses data silently."""

import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from data_prep.convert import convert
from data_prep.dataset import load_dataset, transaction
from data_prep.dataset.check import check_dataset, describe_empty_masks
from data_prep.discovery import sources
from data_prep.errors import InputError
from data_prep.options import Options
from tests.data_prep.factories import (
    discover_cases,
    make_ct,
    make_volume_mask,
    read_voxels,
    write_nifti,
    write_pairs,
    write_series,
)

EDITED_LABEL = np.roll(make_volume_mask(), 1, axis=0)


@pytest.fixture
def source(tmp_path):
    return write_pairs(tmp_path / "source", range(6))


@pytest.fixture
def output_directory(source, tmp_path):
    convert(source, tmp_path / "out")
    return tmp_path / "out"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != "lock"}


def get_fingerprints(directory):
    return {case.name: case.fingerprint for case in load_dataset(directory).cases}


def delete_cases(source, *indices):
    for index in indices:
        for path in source.glob(f"*/c{index}.nii.gz"):
            path.unlink()


def write_legacy_records(source, output_directory):
    """Rewrite the records in the format of earlier releases, and return the fingerprints that those computed."""
    fingerprints = {}
    for case in discover_cases(source).cases:
        path = output_directory / f".dualclaw-dataset/cases/{case.name}.json"
        record = json.loads(path.read_text())
        checks = {key: record[key] for key in ("digest", "image_bytes", "label_checksum")}
        legacy = {key: record[key] for key in ("modality", "synthetic", "notes", "about", "stored", "slice_masks")}
        legacy |= {"made_from": repr((1, case.legacy_fingerprint, False)), "values": [1], "binary": True}
        path.write_text(json.dumps(legacy | checks))
        fingerprints[case.name] = hashlib.sha256(f"{case.legacy_fingerprint} {checks}".encode()).hexdigest()[:32]
    return fingerprints


def test_an_edit_changes_the_fingerprint_and_is_kept(source, output_directory):
    before = get_fingerprints(output_directory)
    write_nifti(output_directory / "labels/c0.nii.gz", EDITED_LABEL)
    edited = get_fingerprints(output_directory)
    assert [name for name in before if before[name] != edited[name]] == ["c0"]
    for options in (Options(), Options(png=True), Options()):
        assert "c0: The label was edited" in str(convert(source, output_directory, options))
        np.testing.assert_array_equal(read_voxels(output_directory / "labels/c0.nii.gz"), EDITED_LABEL)
        assert get_fingerprints(output_directory) == edited
    (output_directory / "labels/c0.nii.gz").unlink()
    convert(source, output_directory)
    np.testing.assert_array_equal(read_voxels(output_directory / "labels/c0.nii.gz"), make_volume_mask())


@pytest.mark.parametrize("change", ["label", "image", "removal"])
def test_an_edit_is_backed_up_if_its_source_changes(source, output_directory, change):
    write_nifti(output_directory / "labels/c0.nii.gz", EDITED_LABEL)
    if change == "removal":
        delete_cases(source, 0)
    else:
        write_nifti(
            source / f"{change}s/c0.nii.gz", make_ct(9) if change == "image" else np.roll(make_volume_mask(), 2, axis=1)
        )
    summary = convert(source, output_directory)
    (backup,) = output_directory.glob("edited_labels/c0/*")
    assert backup.name in str(summary)
    np.testing.assert_array_equal(read_voxels(backup), EDITED_LABEL)
    if change != "removal":
        np.testing.assert_array_equal(
            read_voxels(output_directory / "labels/c0.nii.gz"), read_voxels(source / "labels/c0.nii.gz")
        )


def test_edit_is_preserved_by_renumbering_and_pseudonymisation(source, tmp_path):
    for index in range(6):
        write_nifti(source / f"labels/c{index}.nii.gz", make_volume_mask(5))
    convert(source, output_directory := tmp_path / "out")
    write_nifti(output_directory / "labels/c0.nii.gz", EDITED_LABEL)
    write_nifti(source / "labels/c1.nii.gz", make_volume_mask(2))
    for options in (Options(), Options(), Options(pseudonymise=True), Options()):
        convert(source, output_directory, options)
        assert (
            sum(
                np.array_equal(read_voxels(case.label), 2 * EDITED_LABEL)
                for case in load_dataset(output_directory).cases
            )
            == 1
        )


def test_label_edited_to_empty_is_reported(output_directory):
    write_nifti(output_directory / "labels/c3.nii.gz", make_volume_mask(0))
    assert describe_empty_masks(load_dataset(output_directory)) == ["1 empty mask, used as negative: c3."]


@pytest.mark.parametrize("fault", ["labels", "half", "unreadable", "other source"])
def test_large_removal_is_rejected_and_changes_nothing(source, output_directory, tmp_path, fault):
    before = read_files(output_directory)
    if fault == "labels":
        shutil.rmtree(source / "labels")
    elif fault == "half":
        delete_cases(source, 0, 1, 2)
    elif fault == "unreadable":
        for index in range(3):
            (source / f"labels/c{index}.nii.gz").write_bytes(b"")
    else:
        source = write_pairs(tmp_path / "other", range(6))
        for index in range(6):
            write_nifti(source / f"images/c{index}.nii.gz", make_ct(10 + index))
    with pytest.raises(InputError, match="nothing was changed"):
        convert(source, output_directory)
    assert read_files(output_directory) == before
    convert(source, output_directory, Options(allow_removal=True))
    assert read_files(output_directory) != before


def test_missing_small_site_is_rejected(tmp_path):
    write_pairs(tmp_path / "source/large", range(17))
    write_pairs(tmp_path / "source/small", range(17, 20))
    convert(tmp_path / "source", tmp_path / "out")
    shutil.rmtree(tmp_path / "source/small")
    with pytest.raises(InputError, match="remove 3 cases"):
        convert(tmp_path / "source", tmp_path / "out")


def test_moved_source_is_recognised_and_removed_case_is_reported(source, output_directory, tmp_path):
    moved = source.rename(tmp_path / "moved")
    delete_cases(moved, 4)
    summary = convert(moved, output_directory)
    assert (summary.done, summary.removed) == ([], ["c4"])
    assert "Removed from the data set: c4." in str(summary)


def test_an_interrupted_commit_is_completed(source, output_directory, monkeypatch):
    write_nifti(output_directory / "labels/c0.nii.gz", EDITED_LABEL)
    write_nifti(source / "labels/c1.nii.gz", make_volume_mask(0))
    move = shutil.move

    def move_or_interrupt(path, destination):
        if destination.name == "c1.json":
            raise KeyboardInterrupt
        move(path, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transaction.shutil, "move", move_or_interrupt)
        convert(source, output_directory)
    with pytest.raises(InputError, match="did not finish"):
        load_dataset(output_directory)
    assert "c0: The label was edited" in str(convert(source, output_directory))
    assert not read_voxels(output_directory / "labels/c1.nii.gz").any()


@pytest.mark.parametrize("is_copied", [False, True])
def test_legacy_dataset_keeps_fingerprints_and_edits(source, output_directory, is_copied):
    expected = write_legacy_records(source, output_directory)
    write_nifti(output_directory / "labels/c0.nii.gz", EDITED_LABEL)
    for path in source.glob("*/*") if is_copied else ():
        path.touch()
    convert(source, output_directory)
    assert get_fingerprints(output_directory).items() - expected.items() == {
        ("c0", get_fingerprints(output_directory)["c0"])
    }
    np.testing.assert_array_equal(read_voxels(output_directory / "labels/c0.nii.gz"), EDITED_LABEL)
    assert check_dataset(output_directory, thorough=True) == []


def test_a_rejected_case_keeps_its_split_and_changes_no_other(source, output_directory, tmp_path):
    expected = {case.name: case.split for case in load_dataset(output_directory).cases}
    name = next(name for name, split in expected.items() if split == "test")
    write_nifti(source / f"labels/{name}.nii.gz", make_volume_mask()[1:])
    convert(source, tmp_path / "fresh")
    dataset = load_dataset(tmp_path / "fresh")
    assert {case.name: case.split for case in (*dataset.cases, *dataset.rejected_cases)} == expected
    assert [(case.patient, case.split) for case in discover_cases(dataset.directory).refused] == [(name, "test")]


def test_a_prepared_source_keeps_values_and_scan_properties(source, tmp_path, monkeypatch):
    for index in range(6):
        write_nifti(source / f"labels/c{index}.nii.gz", make_volume_mask(5))
    read_file = sources.read_file
    with monkeypatch.context() as patch:
        patch.setattr(
            sources, "read_file", lambda *args: replace(read_file(*args), pixel_size=0.01, quality_warnings=("Noisy.",))
        )
        convert(source, tmp_path / "first")
    convert(tmp_path / "first", tmp_path / "second", Options(pseudonymise=True))
    assert load_dataset(tmp_path / "second").label_values == {1: 5}
    scan = discover_cases(tmp_path / "second").cases[0].read()
    assert (scan.pixel_size, scan.quality_warnings) == (0.01, ("Noisy.",))


def test_pseudonymised_runs_repeat_warnings_and_reject_burned_in_text(tmp_path):
    write_series(tmp_path / "source/Miller", 0, PatientID="MRN0", depths=[0, 2, 4, 7, 9, 11])
    write_series(tmp_path / "source/Smith", 1, PatientID="MRN1", BurnedInAnnotation="YES")
    output_directory, key_path = tmp_path / "model.run/data", tmp_path / "keys/model.json"
    first, second = (
        convert(tmp_path / "source", output_directory, Options(pseudonymise=True), key_path=key_path) for _ in range(2)
    )
    assert first.notes == second.notes
    assert any(note.startswith(first.done[0]) for note in second.notes)
    assert "BurnedInAnnotation" in second.refused[0].reason
    assert not any(secret in str(second) for secret in ("MRN", "Miller", "Smith"))
    assert key_path.exists() and not list(output_directory.parent.glob("*.json"))
