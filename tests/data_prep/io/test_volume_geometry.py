import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from data_prep.errors import InputError
from data_prep.images import read_scan
from data_prep.io.limits import check_spacing
from data_prep.io.volumes import read_layers, read_volume, write_volume
from tests.data_prep.factories import AFFINE, make_ct, make_volume_mask

DIRECTIONS = "space directions: (2,0,0) (0,3,0) (0,0,4)\nspace origin: (1,2,3)\n"
SHIFTED = AFFINE + np.pad([[12], [-7], [30]], ((0, 1), (3, 0)))


def write_text_header(path, fields, array=None):
    array = make_ct() if array is None else array
    sizes = " ".join(map(str, array.shape))
    if path.suffix == ".nrrd":
        header = f"NRRD0005\ntype: short\ndimension: {array.ndim}\nsizes: {sizes}\nendian: little\nencoding: raw\n"
        header += f"{fields}\n"
    else:
        header = f"NDims = 3\nDimSize = {sizes}\nElementType = MET_SHORT\n{fields}ElementDataFile = LOCAL\n"
    path.write_bytes(header.encode() + array.astype("<i2").tobytes("F"))
    return path


def write_transforms(path, qform_code, sform_code, unit="mm"):
    to_unit = np.diag([*[{"meter": 1e-3, "micron": 1e3}.get(unit, 1)] * 3, 1])
    image = nib.Nifti1Image(make_ct(), None)
    image.header.set_qform(to_unit @ AFFINE, qform_code)
    image.header.set_sform(to_unit @ SHIFTED, sform_code)
    image.header.set_xyzt_units(unit, "sec")
    nib.save(image, path)
    return path


def get_itk_geometry(path):
    image = sitk.ReadImage(path)
    return [*image.GetOrigin(), *image.GetSpacing(), *image.GetDirection()]


@pytest.mark.parametrize("unit", ["mm", "unknown", "meter", "micron"])
@pytest.mark.parametrize("codes", [(1, 2), (1, 1), (1, 0), (0, 4), (0, 0)])
def test_a_mask_has_the_transforms_codes_and_units_of_its_nifti_source(tmp_path, codes, unit):
    source = write_transforms(tmp_path / "image.nii.gz", *codes, unit)
    write_volume(mask := tmp_path / "mask.nii.gz", make_volume_mask(), read_scan(source))
    assert get_itk_geometry(mask) == get_itk_geometry(source)
    actual, expected = nib.load(mask).header, nib.load(source).header
    np.testing.assert_equal(actual.get_qform(coded=True), expected.get_qform(coded=True))
    np.testing.assert_equal(actual.get_sform(coded=True), expected.get_sform(coded=True))
    assert actual.get_xyzt_units() == (unit, "sec")


@pytest.mark.parametrize("codes", [(1, 2), (0, 0)])
def test_the_alternative_affine_is_the_one_that_itk_writes(tmp_path, codes):
    source = write_transforms(tmp_path / "image.nii.gz", *codes)
    sitk.WriteImage(sitk.ReadImage(source), tmp_path / "copy.nii.gz")
    scan = read_scan(source)
    np.testing.assert_allclose(scan.affine, nib.load(source).affine)
    np.testing.assert_allclose(scan.alternative_affine, nib.load(tmp_path / "copy.nii.gz").affine, atol=1e-5)
    assert read_scan(tmp_path / "copy.nii.gz").alternative_affine is None


def test_slicer_layers_and_segment_names_are_read(tmp_path):
    layers = np.stack([make_volume_mask(), make_volume_mask(2)[::-1]])
    fields = "space: LPS\nkinds: list domain domain domain\n" + DIRECTIONS.replace(": (2", ": none (2")
    path = write_text_header(tmp_path / "a.seg.nrrd", fields + "Segment0_ID:=a\nSegment0_Name:=Lésion\n", layers)
    volumes = read_layers(path)
    np.testing.assert_array_equal([volume.array for volume in volumes], layers)
    assert volumes[1].metadata["Segment0_Name"] == "Lésion"
    with pytest.raises(InputError, match="2 layers"):
        read_volume(path)


@pytest.mark.parametrize(
    ("suffix", "fields", "spacing", "has_orientation"),
    [
        (".nrrd", "", None, False),
        (".nrrd", "space: LPS\n", None, False),
        (".nrrd", "spacings: 2 3 nan\n", None, False),
        (".nrrd", "spacings: 2 3 4\n", (2, 3, 4), False),
        (".nrrd", 'spacings: 0.2 0.3 4\nunits: "cm" "cm" "mm"\n', (2, 3, 4), False),
        (".nrrd", "space dimension: 3\n" + DIRECTIONS, (2, 3, 4), False),
        (".nrrd", "space: scanner-xyz\n" + DIRECTIONS, (2, 3, 4), False),
        (".nrrd", "space: RAS\n" + DIRECTIONS, (2, 3, 4), True),
        (".nrrd", 'space: RAS\nspace units: "pixel" "pixel" "pixel"\n' + DIRECTIONS, None, True),
        (".mha", "", None, False),
        (".mha", "TransformMatrix = 1 0 0 0 1 0 0 0 1\n", None, True),
        (".mha", "ElementSize = 2 3 4\n", (2, 3, 4), False),
        (".mha", "ElementSpacing = 0.2 0.3 0.4\nDistanceUnits = cm\nOffset = 1 2 3\n", (2, 3, 4), False),
    ],
)
def test_unknown_geometry_is_not_invented_by_reading_or_copying(tmp_path, suffix, fields, spacing, has_orientation):
    source = scan = read_scan(write_text_header(tmp_path / f"a{suffix}", fields))
    for _ in range(3):
        assert scan.spacing == pytest.approx(spacing)
        assert ("left and right" not in " ".join(scan.quality_warnings)) == has_orientation
        assert ("no voxel spacing" in " ".join(scan.quality_warnings)) == (spacing is None)
        np.testing.assert_allclose(scan.affine, source.affine, atol=1e-5)
        write_volume(copy := tmp_path / "copy.nii.gz", scan.array, scan)
        header = nib.load(copy).header
        assert header.get_xyzt_units()[0] == ("mm" if spacing else "unknown")
        assert (header["sform_code"] == 1) == has_orientation
        scan = read_scan(copy)


def test_a_nifti_without_transforms_has_no_orientation(tmp_path):
    scan = read_scan(write_transforms(tmp_path / "a.nii", 0, 0))
    assert scan.spacing == pytest.approx((0.5, 0.8, 2.5))
    assert "left and right" in scan.quality_warnings[0]
    nib.save(nib.Nifti1Image(make_ct(), None), tmp_path / "default.nii")
    assert read_scan(tmp_path / "default.nii").spacing is None


@pytest.mark.parametrize(("unit", "millimetres"), [("cm", 10), ("m", 1000), ("um", 1e-3), ("microns", 1e-3)])
def test_space_units_scale_the_spacing_and_the_origin(tmp_path, unit, millimetres):
    x, y, z = np.array([2, 3, 4]) / millimetres
    fields = f"space: RAS\nspace directions: ({x},0,0) (0,{y},0) (0,0,{z})\nspace origin: ({z},{y},{x})\n"
    path = write_text_header(tmp_path / "a.nrrd", fields + f'space units: "{unit}" "{unit}" "{unit}"\n')
    np.testing.assert_allclose(read_scan(path).affine[:3], [[2, 0, 0, 4], [0, 3, 0, 3], [0, 0, 4, 2]])


def test_an_unknown_unit_is_rejected(tmp_path):
    with pytest.raises(InputError, match="'inch'"):
        read_scan(write_text_header(tmp_path / "a.nrrd", 'spacings: 1 1 1\nunits: "inch" "inch" "inch"\n'))


@pytest.mark.parametrize(
    ("shape", "spacing", "message"),
    [
        ((512, 512, 600), (0.00098, 0.00098, 0.003), "in metres"),
        ((35, 50, 35), (0.001, 0.001, 0.001), "in metres"),
        ((512, 512, 100), (700, 700, 3000), "in micrometres"),
        ((600, 600, 600), (9, 9, 9), "in micrometres"),
        ((512, 512, 100), (0.7, 0.7, 0.003), "different units"),
        ((512, 512, 100), (0.7, 0.7, 0), "above 0"),
        ((4, 4, 30000), (0.1, 0.1, 0.1), "along one axis"),
        ((4, 4, 10000), (1, 1, 1), "extent is 10000 mm"),
    ],
)
def test_implausible_geometry_is_rejected_before_any_voxel_is_read(tmp_path, shape, spacing, message):
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    header.set_sform(np.diag([*spacing, 1]), 1)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock))
    with pytest.raises(InputError, match=rf"a\.nii\.gz .*{message}"):
        read_scan(tmp_path / "a.nii.gz")


@pytest.mark.parametrize(
    ("shape", "spacing"),
    [
        ((1000, 1000, 800), (0.001, 0.001, 0.001)),  # Micro-CT of a bone sample.
        ((64, 64, 64), (0.009, 0.009, 0.009)),  # A crop of a mouse's micro-CT.
        ((256, 256, 12), (0.05, 0.05, 1)),  # MR of a mouse.
        ((512, 512, 8), (0.6, 0.6, 40)),  # Sparse high-resolution CT.
        ((512, 512, 3400), (1.5, 1.5, 0.6)),  # A whole body.
    ],
)
def test_real_geometries_are_plausible(shape, spacing):
    check_spacing(shape, spacing, "scan")
