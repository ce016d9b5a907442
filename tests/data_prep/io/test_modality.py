import json

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.images import read_scan
from data_prep.io.modality import infer_modality_from_values
from data_prep.options import Options
from tests.data_prep.factories import make_ct, read_voxels, write_nifti

NOISE = np.random.default_rng(0).normal(size=(20, 20, 20))
LIVER = (80 + 10 * NOISE).astype(np.int16)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (make_ct(), "ct"),
        (np.where(NOISE > 1.5, -100, LIVER), "ct"),  # No air, but fat.
        (LIVER, None),
        (LIVER.astype(np.uint8), "mr"),
        (NOISE, "mr"),  # Standardised.
        (600 + 250 * NOISE, "mr"),  # With the undershoot of interpolation.
        (np.linspace(-4096, 4095, 8000).reshape(20, 20, 20), "mr"),  # Phase.
    ],
)
def test_modality_is_inferred_from_values(array, expected):
    assert infer_modality_from_values(array) == expected


def test_an_ambiguous_crop_follows_its_data_set_or_the_model(tmp_path):
    path = write_nifti(tmp_path / "crop.nii", LIVER)
    assert read_scan(path).modality == "mr"
    assert read_scan(path, "ct").modality == "ct"
    assert find_cases(path, Options(expect="ct"), labelled=False).cases[0].read().modality == "ct"
    write_nifti(tmp_path / "whole.nii", make_ct())
    assert [case.read().modality for case in find_cases(tmp_path, labelled=False).cases] == ["ct", "ct"]


def test_real_scans_and_crops_of_them_without_air(real_data):
    for path in sorted((real_data / "hippocampus_mr/images").iterdir()):
        assert read_scan(path).modality == "mr", path
    for path in sorted((real_data / "sarcoma_ct/images").iterdir())[::4]:
        array = read_scan(path).array
        foreground = np.argwhere(read_voxels(real_data / "sarcoma_ct/labels" / path.name))
        assert infer_modality_from_values(array) == "ct", path
        assert (
            infer_modality_from_values(array[tuple(map(slice, foreground.min(0), foreground.max(0), strict=True))])
            != "mr"
        ), path


def make_uptake():
    """SUV of a body with one lesion, in voxels of 4 mm."""
    radius = np.linalg.norm(np.indices((30, 30, 30)) - 15, axis=0)
    activity = 0.8 * (radius < 13) + 12 * (radius < 3)
    return ndimage.gaussian_filter(np.random.default_rng(0).poisson(activity * 5) / 5, 1).astype(np.float32)


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha"])
@pytest.mark.parametrize(("scale", "dtype"), [(1, np.float32), (4000, np.float32), (4000, np.uint16)])
@pytest.mark.parametrize(("zoom", "order"), [(1, 0), (4, 0), (4, 1)])
def test_pet_is_rejected_by_its_values_unless_the_modality_is_stated(tmp_path, suffix, scale, dtype, zoom, order):
    uptake = ndimage.zoom(make_uptake()[::3] * scale, (1, zoom, zoom), order=order)
    image = sitk.GetImageFromArray(uptake.astype(dtype))
    image.SetSpacing((4 / zoom, 4 / zoom, 12))
    sitk.WriteImage(image, path := tmp_path / f"a.{suffix}")
    with pytest.raises(InputError, match=rf"a\.{suffix} appears to be PET"):
        find_cases(path, Options(expect="mr"), labelled=False).cases[0].read()
    assert read_scan(path, "mr").modality == "mr"


@pytest.mark.parametrize(
    ("name", "sidecar", "array", "expected"),
    [
        ("a", {"Modality": "PT"}, LIVER, "PET"),
        ("a", {"Units": "Bq/mL"}, LIVER, "PET"),
        ("a", {"TracerName": "FDG"}, LIVER, "PET"),
        ("sub-01_pet", None, LIVER, "PET"),
        ("p1SUV", None, LIVER, "PET"),
        ("CHUM-001__PT", None, LIVER, "PET"),
        ("PET/a", None, LIVER, "PET"),
        ("a", {"Modality": "CT"}, LIVER, "ct"),
        ("a", {"Modality": "MR"}, make_uptake(), "mr"),
        ("a", [1, 2], LIVER, "mr"),
        ("pt_01", None, LIVER, "mr"),
        ("Peters", None, LIVER, "mr"),
        ("pet_study_T1", None, LIVER, "mr"),
        ("pet_ct_01", None, make_ct(), "ct"),
    ],
)
def test_sidecars_and_names_decide_the_modality(tmp_path, name, sidecar, array, expected):
    path = write_nifti(tmp_path / f"{name}.nii.gz", array, np.diag([4, 4, 4, 1]))
    if sidecar:
        (tmp_path / f"{name}.json").write_text(json.dumps(sidecar))
    if expected == "PET":
        with pytest.raises(InputError, match="appears to be PET"):
            read_scan(path)
    else:
        assert read_scan(path).modality == expected


def test_real_pet_is_rejected(real_data):
    for path in sorted((real_data / "sarcoma_pet/images").iterdir()):
        with pytest.raises(InputError, match="appears to be PET"):
            read_scan(path)


@pytest.mark.parametrize(("noise_sigma", "blur_sigma"), [(0, 0), (8, 0), (8, 0.8)])
@pytest.mark.parametrize("spacing", [(2, 2, 6), (3, 3, 6)])
def test_coarse_mr_with_a_bright_lesion_is_mr(tmp_path, noise_sigma, blur_sigma, spacing):
    radius = np.linalg.norm(np.indices((40, 40, 40)) - 20, axis=0)
    signal = ndimage.gaussian_filter(150.0 * (radius < 16) + 900 * (radius < 5), blur_sigma)
    real, imaginary = np.random.default_rng(0).normal(0, noise_sigma, (2, *signal.shape))
    array = np.hypot(signal + real, imaginary).astype(np.int16)
    assert read_scan(write_nifti(tmp_path / "a.nii", array, np.diag([*spacing, 1]))).modality == "mr"
