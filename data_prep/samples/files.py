"""Writers of one sample case. Each writer returns the case's row of ``cases.csv``."""

from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from data_prep.io.photos import write_png
from data_prep.io.volumes import SYNTHETIC_MARK, write_nifti
from data_prep.samples.eye import draw_eye
from data_prep.samples.pelvis import Pelvis, compute_spacing
from data_prep.utils.storage import write_atomically

INTERCEPT = -1024
_TYPE_2 = ("PatientBirthDate", "PatientSex", "AccessionNumber", "ReferringPhysicianName", "PositionReferenceIndicator")


def count_tumours(index: int) -> int:
    """Of 20 patients, 4 have no tumour and 5 have two, with one of each among the test cases."""
    if index % 4 == 1 and index > 1:
        return 0
    return 2 if index % 4 == 2 else 1


def write_ct(
    output_directory: Path, index: int, shape: tuple[int, ...], rng: np.random.Generator, patient_suffix: str
) -> dict[str, str]:
    name = f"phantom_{index + 1:03d}"
    row = {"image": f"images/{name}", "label": f"labels/{name}.nii.gz", "patient": name + patient_suffix}
    pixel_size, gap = compute_spacing(shape)
    spacing = (pixel_size, pixel_size, gap)
    x, y, z = (round(-(size - 1) / 2 * step, 4) for size, step in zip(shape, spacing, strict=True))
    entropy = [name, str(shape), str(rng.integers(2**62))]
    dataset = _build_series_dataset(row["patient"], shape, entropy)
    mask = np.empty(shape[::-1], np.uint8)
    for slice_index, (image, mask[slice_index]) in enumerate(Pelvis(rng, count_tumours(index)).generate_slices(shape)):
        dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[*entropy, str(slice_index)])
        dataset.InstanceNumber = slice_index + 1
        dataset.ImagePositionPatient = [x, y, round(z + slice_index * gap, 4)]
        dataset.PixelData = (image - INTERCEPT).astype("<u2").tobytes()
        with write_atomically(output_directory / row["image"] / f"{slice_index + 1:04d}.dcm") as temporary_path:
            dataset.save_as(temporary_path, enforce_file_format=True)
    # DICOM coordinates are LPS, and NIfTI coordinates are RAS.
    affine = np.array([[-pixel_size, 0, 0, -x], [0, -pixel_size, 0, -y], [0, 0, gap, z], [0, 0, 0, 1]])
    write_nifti(output_directory / row["label"], mask.T, affine, modality="ct", synthetic=True)
    return row | {"modality": "ct"}


def write_photo(
    output_directory: Path, index: int, shape: tuple[int, ...], rng: np.random.Generator, patient_suffix: str
) -> dict[str, str]:
    name = f"eye_{index + 1:03d}"
    row = {"image": f"images/{name}.png", "label": f"labels/{name}.png", "patient": name + patient_suffix}
    image, mask = draw_eye(shape, rng)
    write_png(output_directory / row["image"], image, synthetic=True)
    write_png(output_directory / row["label"], mask * np.uint8(255), synthetic=True)
    return row


def _build_series_dataset(name: str, shape: tuple[int, ...], entropy: list[str]) -> Dataset:
    """Return the tags that all slices share: all that the CT Image IOD requires, with type 2 tags left empty."""
    pixel_size, gap = compute_spacing(shape)
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        setattr(dataset, keyword, uid.generate_uid(entropy_srcs=[*entropy, keyword]))
    tags: dict[str, Any] = {
        "SOPClassUID": uid.CTImageStorage,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "Modality": "CT",
        "Manufacturer": SYNTHETIC_MARK,
        "PatientName": f"Phantom^{name}",
        "PatientID": name,
        "PatientPosition": "HFS",
        "StudyDate": "20000101",
        "StudyTime": "120000",
        "StudyID": "1",
        "SeriesNumber": 1,
        "SeriesDescription": "Synthetic pelvis",
        "BodyPartExamined": "PELVIS",
        "AcquisitionNumber": 1,
        "KVP": 120,
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [pixel_size, pixel_size],
        "SliceThickness": gap,
        "Columns": shape[0],
        "Rows": shape[1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        "RescaleIntercept": INTERCEPT,
        "RescaleSlope": 1,
        "WindowCenter": 40,
        "WindowWidth": 400,
    }
    dataset.update(dict.fromkeys(_TYPE_2, "") | tags)  # type: ignore[arg-type]  # pydicom's hints omit keywords.
    return dataset
