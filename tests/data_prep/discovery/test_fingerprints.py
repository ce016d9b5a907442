import os
import shutil

import numpy as np
import pytest

from tests.data_prep.dicom import exports
from tests.data_prep.factories import discover_cases, make_ct, make_photo, make_volume_mask, write_image, write_nifti


def write_dicom(directory, seed, size):
    volume = np.random.default_rng(seed).integers(-1000, 1000, (2, size, size), dtype=np.int16)
    datasets = exports.make_datasets(
        volume, PatientID="", SeriesInstanceUID="", StudyInstanceUID="", FrameOfReferenceUID=""
    )
    for number, dataset in enumerate(datasets):
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = f"1.2.{number}"
    exports.save_datasets(datasets, directory, "{}.dcm", 0)


def write_detached_header(directory, seed):
    directory.mkdir(exist_ok=True)
    (directory / "a.mhd").write_text("NDims = 3\nDimSize = 6 12 10\nElementType = MET_SHORT\nElementDataFile = v.raw\n")
    make_ct(seed).tofile(directory / "v.raw")


WRITERS = {
    "nifti": lambda directory, seed: write_nifti(directory / "a.nii", make_ct(seed)),
    "photo": lambda directory, seed: write_image(directory / "a.bmp", make_photo(seed)),
    "label": lambda directory, seed: (
        write_nifti(directory / "a.nii", make_ct()),
        write_nifti(directory / "a_seg.nii", make_volume_mask(seed)),
    ),
    "detached header": write_detached_header,
    "small dicom": lambda directory, seed: write_dicom(directory, seed, 16),
    "large dicom": lambda directory, seed: write_dicom(directory, seed, 512),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_fingerprint_follows_content_at_equal_name_size_and_time_and_survives_a_move(tmp_path, kind):
    def write_case(seed):
        WRITERS[kind](tmp_path / "raw", seed)
        for path in (tmp_path / "raw").iterdir():
            os.utime(path, (1e9, 1e9))
        return discover_cases(tmp_path / "raw").cases[0].fingerprint, [
            path.stat().st_size for path in tmp_path.glob("raw/*")
        ]

    (first, first_sizes), (second, second_sizes) = write_case(1), write_case(2)
    assert first_sizes == second_sizes
    assert first != second
    assert discover_cases(shutil.move(tmp_path / "raw", tmp_path / "moved")).cases[0].fingerprint == second
