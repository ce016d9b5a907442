"""Test inputs, written by nibabel, Pillow and pydicom rather than by the code under test."""

from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image

from data_prep.discovery.sources import find_cases
from data_prep.options import Options
from tests.data_prep.dicom import exports

AFFINE = np.array([[-0.5, 0, 0, 20], [0, -0.8, 0, -30], [0, 0, 2.5, 0], [0, 0, 0, 1]])  # As in the DICOM exports.


def make_ct(seed=0):
    """A volume of soft tissue with air on one side."""
    array = np.random.default_rng(seed).normal(40, 30, (10, 12, 6)).astype(np.int16)
    array[:2] = -1000
    return array


def make_volume_mask(value=1):
    mask = np.zeros((10, 12, 6), np.uint8)
    mask[3:6, 4:9, 1:3] = value
    return mask


def make_photo(seed=0, shape=(24, 32, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def make_photo_mask(value=255, shape=(24, 32)):
    mask = np.zeros(shape, np.uint8)
    mask[3:9, 2:] = value
    return mask


def write_nifti(path, array, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(array, affine, dtype=array.dtype), path)
    return path


def write_image(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path, **options)
    return path


def write_series(directory, seed=0, name="IM{:04}.dcm", start=0, **tags):
    datasets = exports.make_datasets(np.ascontiguousarray(make_ct(seed).T), **tags)
    exports.save_datasets(datasets, directory, name, start)
    return datasets


def write_pairs(root, indices):
    for index in indices:
        write_nifti(root / f"images/c{index}.nii.gz", make_ct(index))
        write_nifti(root / f"labels/c{index}.nii.gz", make_volume_mask())
    return root


def write_files(root, images, masks=()):
    """Write images and masks in the format of each name's suffix."""
    for seed, name in enumerate(images):
        write_nifti(root / name, make_ct(seed)) if ".nii" in name else write_image(root / name, make_photo(seed))
    for name in masks:
        write_nifti(root / name, make_volume_mask()) if ".nii" in name else write_image(root / name, make_photo_mask())
    return root


def discover_cases(source, **options):
    return find_cases(source, Options(**options), labelled=True)


def get_label_pairs(root, **options):
    discovery = discover_cases(root, **options)
    assert discovery.refused == []
    return {
        Path(case.source).relative_to(root).as_posix(): case.label_source.removeprefix(f"{root}/")
        for case in discovery.cases
    }


def read_voxels(path):
    return np.asanyarray(nib.load(path).dataobj)
