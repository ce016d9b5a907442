import gzip

import hypothesis
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from data_prep.annotations.mask_files import write_mask
from data_prep.errors import InputError
from data_prep.images import read_scan
from data_prep.io import volumes
from tests.data_prep.factories import AFFINE, make_ct, read_voxels, write_nifti


@hypothesis.given(
    angles=st.tuples(*[st.floats(-180, 180)] * 3),
    spacing=st.tuples(*[st.floats(0.3, 5)] * 3),
    mirror=st.sampled_from([1, -1]),
    suffix=st.sampled_from([".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"]),
)
def test_a_marked_point_keeps_its_position_and_the_mask_is_written_on_the_same_grid(
    tmp_path_factory, angles, spacing, mirror, suffix
):
    directory = tmp_path_factory.mktemp("volume")
    image = sitk.Image(5, 6, 7, sitk.sitkInt16)
    image[1, 4, 2] = 99
    image.SetSpacing(spacing)
    image.SetOrigin((10, -20, 30))
    image.SetDirection((Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * (1, 1, mirror)).ravel())
    sitk.WriteImage(image, directory / f"a{suffix}")
    point = image.TransformIndexToPhysicalPoint((1, 4, 2))

    scan = read_scan(directory / f"a{suffix}")
    (index,) = np.argwhere(scan.array == 99)
    np.testing.assert_allclose((scan.affine @ [*index, 1])[:3] * (-1, -1, 1), point, atol=1e-2)
    mask = sitk.ReadImage(write_mask(directory / "mask", scan.array == 99, scan))
    assert mask.GetSize() == image.GetSize()
    assert mask[mask.TransformPhysicalPointToIndex(point)] == 1


@pytest.mark.parametrize("threaded_from", [0, 1 << 30])
@pytest.mark.parametrize("array", [make_ct(), make_ct().T, make_ct()[::-1], make_ct().astype(">f4")])
def test_nibabel_reads_what_is_written(tmp_path, monkeypatch, array, threaded_from):
    monkeypatch.setattr(volumes, "_THREADED_BYTES", threaded_from)
    monkeypatch.setattr(volumes, "_CHUNK_BYTES", 500)
    volumes.write_nifti(path := tmp_path / "a.nii.gz", array, AFFINE, modality="mr", synthetic=True)
    np.testing.assert_array_equal(read_voxels(path), array)
    np.testing.assert_allclose(nib.load(path).get_qform(), AFFINE, atol=1e-6)
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.array, array)
    assert (scan.modality, scan.synthetic, scan.notes) == ("mr", True, ())


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
def test_scaling_byte_order_units_extensions_and_a_fourth_axis_of_one(tmp_path, kind):
    image = kind(make_ct()[..., None] / 3, AFFINE / [[1000], [1000], [1000], [1]], kind.header_class(endianness=">"))
    image.set_data_dtype(np.int16)
    image.header.set_xyzt_units("meter")
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * 300))
    nib.save(image, tmp_path / "a.nii.gz")
    scan = read_scan(tmp_path / "a.nii.gz")
    np.testing.assert_allclose(scan.array, make_ct() / 3, atol=0.01)
    np.testing.assert_allclose(scan.affine, AFFINE, atol=1e-4)


def test_nan_becomes_the_lowest_value(tmp_path):
    array = make_ct().astype(float)
    array[5, 5, 5] = np.nan
    scan = read_scan(write_nifti(tmp_path / "a.nii", array))
    assert scan.array[5, 5, 5] == -1000
    assert "NaN" in scan.notes[0]


@pytest.mark.parametrize(
    "corrupt_data", [lambda data: b"", lambda data: data[:-200], lambda data: data[:-8] + bytes(4) + data[-4:]]
)
def test_corrupt_files_are_rejected_by_name(tmp_path, corrupt_data):
    path = write_nifti(tmp_path / "a.nii.gz", make_ct())
    path.write_bytes(corrupt_data(path.read_bytes()))
    with pytest.raises(InputError, match=r"a\.nii\.gz cannot be read"):
        read_scan(path)


def test_several_channels_are_rejected(tmp_path):
    with pytest.raises(InputError, match="4x4x4x2"):
        read_scan(write_nifti(tmp_path / "a.nii", np.zeros((4, 4, 4, 2), np.int16)))


def test_the_limit_is_applied_to_the_header(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((512, 512, 5000))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock))
    (tmp_path / "a.nrrd").write_text(
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 512 512 5000\nendian: little\nencoding: raw\n\n"
    )
    for name in ("a.nii.gz", "a.nrrd"):
        with pytest.raises(InputError, match="over the limit"):
            read_scan(tmp_path / name)
