import shutil
import subprocess

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from data_prep.errors import InputError
from tests.data_prep.dicom.exports import (
    build_enhanced,
    get_only_series,
    get_tilted_orientation,
    group_directory,
    make_datasets,
    make_volume,
    save_datasets,
)

ENCODERS = {
    uid.JPEGLosslessSV1: lambda plane: imagecodecs.jpeg8_encode(plane.view("u2"), lossless=True, bitspersample=16),
    uid.JPEGLSLossless: lambda plane: imagecodecs.jpegls_encode(plane.view("u2")),
    uid.JPEG2000Lossless: lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True),
    uid.HTJ2KLossless: lambda plane: imagecodecs.htj2k_encode(plane, reversible=True),
}


def compress_dataset(dataset, syntax, planes, **options):
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encapsulate([bytes(ENCODERS[syntax](plane)) for plane in planes], **options)


def save_and_read(datasets, directory):
    save_datasets(datasets, directory)
    return get_only_series(directory).read().array.T


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("signed", [True, False])
def test_compressed_slices_and_frames(tmp_path, syntax, signed):
    hu = make_volume(5, 40, 36)
    stored = hu if signed else (hu + 1024).astype("u2")
    datasets = make_datasets(stored, RescaleIntercept=0 if signed else -1024)
    frames = build_enhanced(datasets)
    compress_dataset(frames, syntax, stored, has_bot=False)
    for dataset, plane in zip(datasets, stored, strict=True):
        compress_dataset(dataset, syntax, [plane], fragments_per_frame=2)
    np.testing.assert_array_equal(save_and_read(datasets, tmp_path / "classic"), hu)
    np.testing.assert_array_equal(save_and_read([frames], tmp_path / "enhanced"), hu)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.DeflatedExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_syntaxes_that_pydicom_writes(tmp_path, syntax):
    datasets = make_datasets(make_volume())
    for dataset in datasets:
        if syntax.is_compressed:
            dataset.compress(syntax)
        dataset.file_meta.TransferSyntaxUID = syntax
    np.testing.assert_array_equal(save_and_read(datasets, tmp_path), make_volume())


@pytest.mark.parametrize(
    "command", ["dcmcjpeg", "dcmcjpeg +el +sv 6", "dcmcjpls", "dcmcrle", "dcmconv +tb", "dcmconv +td"]
)
def test_syntaxes_that_dcmtk_writes(tmp_path, command):
    if not shutil.which(command.split()[0]):
        pytest.skip("DCMTK is not installed")
    hu = make_volume(2, 40, 36)
    for path in save_datasets(make_datasets(hu, BitsStored=12, HighBit=11), tmp_path):
        subprocess.run([*command.split(), path, path], check=True)
    np.testing.assert_array_equal(get_only_series(tmp_path).read().array.T, hu)


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_a_truncated_stream_in_a_complete_file_is_rejected(tmp_path, syntax):
    stored = make_volume(2, 40, 36)
    datasets = make_datasets(stored)
    datasets[1].file_meta.TransferSyntaxUID = syntax
    datasets[1].PixelData = encapsulate([bytes(ENCODERS[syntax](stored[1]))[:1500]])
    with pytest.raises(InputError, match=r"IM0001\.dcm is corrupt"):
        save_and_read(datasets, tmp_path)


@pytest.mark.parametrize(
    ("syntax", "dtype", "bits"), [(uid.JPEGBaseline8Bit, "u1", 8), (uid.JPEGExtended12Bit, "u2", 12)]
)
def test_lossy_jpeg(tmp_path, syntax, dtype, bits):
    stored = (np.indices((2, 40, 36)).sum(axis=0) * 2**bits // 80).astype(dtype)
    datasets = make_datasets(stored, BitsStored=bits, HighBit=bits - 1)
    for dataset, plane in zip(datasets, stored, strict=True):
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.PixelData = encapsulate([bytes(imagecodecs.jpeg8_encode(plane, level=100, bitspersample=bits))])
    np.testing.assert_allclose(save_and_read(datasets, tmp_path), stored, atol=2)


def test_a_file_deleted_after_grouping_is_named_in_the_error(tmp_path):
    paths = save_datasets(make_datasets(make_volume()), tmp_path)
    series = get_only_series(tmp_path)
    paths[3].unlink()
    with pytest.raises(InputError, match="IM0003"):
        series.read()


def test_an_unknown_compression_is_rejected_from_the_header(tmp_path):
    datasets = make_datasets(make_volume(2), PixelData=encapsulate([b"video."]))
    for dataset in datasets:
        dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    save_datasets(datasets, tmp_path)
    assert "MPEG2" in group_directory(tmp_path).refused[0][1]


@pytest.mark.parametrize(
    ("rescales", "dtype"),
    [
        ([(1, 0), (2, -1000), (1, -1024)], np.int16),
        ([(1, 0), (0.25, -1000.5), (1, 0)], np.float32),
        ([(1, 0), (20, 0), (1, 31000)], np.float32),
    ],
)
def test_each_slice_is_rescaled_by_its_own_tags(tmp_path, rescales, dtype):
    stored = (make_volume(3) + 1000).astype("u2")
    datasets = make_datasets(stored)
    for dataset, (slope, intercept) in zip(datasets, rescales, strict=True):
        dataset.RescaleSlope, dataset.RescaleIntercept = slope, intercept
    result = save_and_read(datasets, tmp_path)
    assert result.dtype == dtype
    np.testing.assert_array_equal(
        result, [plane * float(slope) + intercept for plane, (slope, intercept) in zip(stored, rescales, strict=True)]
    )


def test_unsigned_values_past_the_range_of_int16(tmp_path):
    stored = (make_volume().astype(int) + 32768).astype("u2")
    np.testing.assert_array_equal(
        save_and_read(make_datasets(stored, RescaleIntercept=-32768), tmp_path / "ct"), make_volume()
    )
    np.testing.assert_array_equal(save_and_read(make_datasets(stored, Modality="MR"), tmp_path / "mr"), stored)


def test_bits_above_those_stored_are_ignored(tmp_path):
    with_overlay = (make_volume() & 0x0FFF) | 0x4000
    np.testing.assert_array_equal(
        save_and_read(make_datasets(with_overlay, BitsStored=12, HighBit=11), tmp_path), make_volume()
    )


@pytest.mark.parametrize(
    ("value", "intercept", "declared"),
    [(-2000, 0, None), (-2000, -1024, None), (-3024, 0, None), (-1200, 0, -1200), (-1200, 0, 64336), (32767, 0, 32767)],
)
def test_padding_becomes_air_before_anything_is_interpolated(tmp_path, value, intercept, declared):
    stored = np.full((6, 12, 10), 40 - intercept, np.int16)
    air = stored.copy()
    stored[:, :3], air[:, :3] = value, -1024 - intercept
    padded, clean = (
        make_datasets(array, RescaleIntercept=intercept, orientation=get_tilted_orientation(17))
        for array in (stored, air)
    )
    for dataset in padded if declared else ():
        dataset.add_new("PixelPaddingValue", "SS" if declared < 0 else "US", declared)
    np.testing.assert_array_equal(save_and_read(padded, tmp_path / "padded"), save_and_read(clean, tmp_path / "clean"))


def test_a_padding_value_of_water_is_ignored(tmp_path):
    datasets = make_datasets(np.zeros((2, 4, 4), np.int16))
    for dataset in datasets:
        dataset.add_new("PixelPaddingValue", "SS", 0)
    assert not save_and_read(datasets, tmp_path).any()


def test_negative_mr_values_are_not_padding(tmp_path):
    np.testing.assert_array_equal(save_and_read(make_datasets(-make_volume(), Modality="MR"), tmp_path), -make_volume())
