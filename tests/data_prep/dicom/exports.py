"""DICOM exports for tests, and their expected geometry, built with pydicom alone."""

from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from data_prep.annotations.dicom_files import read_annotation
from data_prep.dicom.series import group

AXIAL = (1, 0, 0, 0, 1, 0)
SECRETS = {"PatientName": "Secretname^Test", "PatientBirthDate": "19470311", "AccessionNumber": "ACC778899"}


def build_item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def make_volume(slices=6, rows=12, columns=10, seed=0):
    return np.random.default_rng(seed).integers(-1000, 2000, (slices, rows, columns), dtype=np.int16)


def format_decimals(values):
    return [f"{value:.7f}" for value in values]


def make_datasets(stored, *, depths=None, positions=None, orientation=AXIAL, spacing=(0.8, 0.5), **tags):
    """Return a dataset for each of ``stored[slice, row, column]``. ``spacing`` is PixelSpacing: rows first."""
    if positions is None:
        positions = [(-20, 30, z) for z in (2.5 * np.arange(len(stored)) if depths is None else depths)]
    shared = {
        **SECRETS,
        **{f"{name}UID": uid.generate_uid() for name in ("StudyInstance", "SeriesInstance", "FrameOfReference")},
        "SOPClassUID": uid.MRImageStorage if tags.get("Modality") == "MR" else uid.CTImageStorage,
        "Modality": "CT",
        "PatientID": "P1",
        "SeriesNumber": 2,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImageOrientationPatient": format_decimals(orientation),
        "PixelSpacing": format_decimals(spacing),
        "RescaleSlope": 1,
        "RescaleIntercept": 0,
        "Rows": stored.shape[1],
        "Columns": stored.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": stored.itemsize * 8,
        "BitsStored": stored.itemsize * 8,
        "HighBit": stored.itemsize * 8 - 1,
        "PixelRepresentation": int(stored.dtype.kind == "i"),
    }
    datasets = []
    for index, (plane, position) in enumerate(zip(stored, positions, strict=True)):
        slice_tags = {"SOPInstanceUID": uid.generate_uid(), "InstanceNumber": index + 1, "PixelData": plane.tobytes()}
        dataset = build_item(**{**shared, **slice_tags, "ImagePositionPatient": format_decimals(position), **tags})
        dataset.file_meta = FileMetaDataset(build_item(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
        datasets.append(dataset)
    return datasets


def build_enhanced(datasets):
    """Return the slices as the frames of one enhanced multi-frame dataset, in the same order."""
    first = datasets[0]
    functional_group_keywords = (
        "ImagePositionPatient",
        "ImageOrientationPatient",
        "PixelSpacing",
        "RescaleSlope",
        "RescaleIntercept",
    )
    dataset = build_item(
        **{element.keyword: element.value for element in first if element.keyword not in functional_group_keywords}
    )
    dataset.file_meta = first.file_meta
    dataset.SOPClassUID = uid.EnhancedCTImageStorage
    dataset.NumberOfFrames = len(datasets)
    dataset.PixelData = b"".join(image.PixelData for image in datasets)
    dataset.SharedFunctionalGroupsSequence = [
        build_item(
            PlaneOrientationSequence=[build_item(ImageOrientationPatient=first.ImageOrientationPatient)],
            PixelMeasuresSequence=[build_item(PixelSpacing=first.PixelSpacing)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        build_item(
            PlanePositionSequence=[build_item(ImagePositionPatient=image.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                build_item(RescaleSlope=image.RescaleSlope, RescaleIntercept=image.RescaleIntercept)
            ],
            FrameContentSequence=[build_item(TemporalPositionIndex=image.get("TemporalPositionIndex", 1))],
        )
        for image in datasets
    ]
    return dataset


def save_datasets(datasets, directory: Path, name="IM{:04}.dcm", start=0):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / name.format(start + index) for index in range(len(datasets))]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.preamble = bytes(128)
        dataset.save_as(path)
    return paths


def group_directory(directory: Path):
    return group(path for path in directory.rglob("*") if path.is_file())


def get_only_series(directory: Path):
    grouping = group_directory(directory)
    assert grouping.refused == []
    (series,) = grouping.series
    return series


def read_structures(annotation, series, structures):
    return read_annotation(annotation.path, series, structures=structures).array


def get_position(dataset, column, row):
    """Return the LPS position of a pixel, by PS3.3 equation C.7.6.2.1-1."""
    row_direction, column_direction = np.array(dataset.ImageOrientationPatient, float).reshape(2, 3)
    per_row, per_column = map(float, dataset.PixelSpacing)
    offset = np.multiply.outer(column, row_direction * per_column) + np.multiply.outer(row, column_direction * per_row)
    return np.array(dataset.ImagePositionPatient, float) + offset


def get_voxel_index(scan, lps):
    return (lps * (-1, -1, 1) - scan.affine[:3, 3]) @ np.linalg.inv(scan.affine[:3, :3]).T


def get_tilted_orientation(degrees):
    return (1, 0, 0, 0, np.cos(np.radians(degrees)), np.sin(np.radians(degrees)))
