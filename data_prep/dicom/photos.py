"""Ophthalmic and visible-light photographs stored as DICOM."""

import math
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import get_frame
from pydicom.pixels import apply_color_lut, convert_color_space, pixel_array

from data_prep.dicom import tags
from data_prep.dicom.headers import EXPORT_AGAIN, read_header
from data_prep.dicom.pixels import decompress_frame
from data_prep.errors import InputError
from data_prep.io.limits import check_pixels
from data_prep.scan import Scan

_MAX_SPACING_DIFFERENCE = 0.01


def read_dicom_photo(path: Path) -> Scan:
    """Decode a single-frame photograph to RGB, with ``pixel_size`` from PixelSpacing.

    Raises:
        InputError: If the file is no photograph, has several frames or cannot be decoded.
    """
    header = read_header(path)
    if header is None or header.kind != "photo":
        raise InputError(f"{path} is not an image file or a DICOM photograph. Give a PNG, JPEG, TIFF or DICOM photo.")
    try:
        dataset = dcmread(path, force=True)
        check_pixels((dataset.Columns, dataset.Rows), path)
        if (frame_count := tags.get_optional_number(dataset, "NumberOfFrames") or 1) > 1:
            raise InputError(f"{path} has {frame_count:g} frames, but a photo has 1. Export each frame as a file.")
        array = _convert_to_rgb(dataset)
        measures = tags.get_items(dataset, "SharedFunctionalGroupsSequence", "PixelMeasuresSequence")
        spacing = tags.get_numbers((*measures, dataset)[0], "PixelSpacing")
    except InputError:
        raise
    except Exception:  # pydicom raises many types on corrupt files, and quotes their content.
        raise InputError(f"{path} is corrupt: its pixel data cannot be decoded. {EXPORT_AGAIN}.") from None
    pixel_size, notes = None, []
    if len(spacing) == 2 and min(spacing) > 0:
        if math.isclose(*spacing, rel_tol=_MAX_SPACING_DIFFERENCE):
            pixel_size = sum(spacing) / 2
        else:
            notes.append(f"PixelSpacing is {spacing[0]:g} x {spacing[1]:g} mm, not square, so no mm are reported.")
    return Scan(
        array=array,
        affine=np.eye(4),
        modality="photo",
        notes=tuple(notes),
        synthetic=header.synthetic,
        pixel_size=pixel_size,
        burned_in_annotation=header.burned_in_annotation,
    )


def _decode_samples(dataset: Dataset) -> np.ndarray:
    """Return ``[row, column]`` or ``[row, column, rgb]`` in the stored range."""
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    if not dataset["PixelData"].is_undefined_length or syntax in (uid.RLELossless, uid.JPEGBaseline8Bit):
        return pixel_array(dataset)
    # pydicom has no decoder for the other transfer syntaxes in the default install.
    samples = decompress_frame(get_frame(dataset.PixelData, 0, number_of_frames=1), syntax)
    if samples.ndim == 3 and samples.shape[1:] == (dataset.Rows, dataset.Columns):
        samples = np.moveaxis(samples, 0, 2)
    if samples.shape[:2] != (dataset.Rows, dataset.Columns):
        raise ValueError("The decoded size differs from Rows and Columns.")
    # The decoders invert the colour transforms of lossy JPEG and of JPEG 2000 (YBR_RCT, YBR_ICT) themselves.
    if dataset.PhotometricInterpretation == "YBR_FULL" and syntax != uid.JPEGExtended12Bit:
        return convert_color_space(samples, "YBR_FULL", "RGB")
    return samples


def _convert_to_rgb(dataset: Dataset) -> np.ndarray:
    """Return ``[row, column, rgb]`` in uint8 or uint16, with white at the maximum of the type."""
    samples, bit_depth = _decode_samples(dataset), dataset.BitsStored
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        samples = apply_color_lut(samples, dataset)[..., :3]
        bit_depth = 8 if samples.max() < 256 else 16  # Some writers store 8-bit entries in a 16-bit table.
    elif dataset.PixelRepresentation:
        samples = samples.astype(np.int32) + 2 ** (bit_depth - 1)
    stored_white, dtype = 2**bit_depth - 1, np.uint8 if bit_depth <= 8 else np.uint16
    if stored_white != (white := np.iinfo(dtype).max):
        samples = np.rint(np.minimum(samples, stored_white) * np.float32(white / stored_white))
    samples = samples.astype(dtype, order="C")
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        samples = ~samples
    return samples if samples.ndim == 3 else np.repeat(samples[..., None], 3, axis=2)
