import hypothesis
import nibabel
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from data_prep.scan import Scan
from pipeline.measure.lesions import MAX_MEASURED_LESIONS, measure_lesions


def make_scan(array, spacing=(1, 1, 1), modality="ct"):
    return Scan(array=array, affine=np.diag([*spacing, 1.0]), modality=modality)


def make_ellipsoid(semi_axes, spacing, degrees, shift):
    """Return the mask and its centre. It is rotated by ``degrees`` about z, and offset by ``shift`` voxels."""
    half_extent = np.array([max(semi_axes[:2])] * 2 + [semi_axes[2]])
    shape = np.ceil(2 * half_extent / spacing).astype(int) + 4
    centre = (shape // 2 + np.array(shift)) * spacing
    x, y, z = (
        index * step - offset for index, step, offset in zip(np.ogrid[*map(slice, shape)], spacing, centre, strict=True)
    )
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    a, b, c = semi_axes
    mask = ((x * cos + y * sin) / a) ** 2 + ((y * cos - x * sin) / b) ** 2 + (z / c) ** 2 <= 1
    return mask.astype(np.uint8), centre


@hypothesis.given(
    semi_axes=st.tuples(st.floats(28, 40), st.floats(18, 24), st.floats(20, 40)),
    spacing=st.tuples(st.floats(0.5, 1), st.floats(0.5, 1), st.floats(1, 5)),
    degrees=st.floats(0, 180),
    shift=st.tuples(*[st.floats(-0.5, 0.5)] * 3),
)
def test_ellipsoids_with_unequal_spacing_are_within_two_percent(semi_axes, spacing, degrees, shift):
    mask, centre = make_ellipsoid(semi_axes, spacing, degrees, shift)
    (lesion,) = measure_lesions(mask, make_scan(mask, spacing)).largest
    a, b, c = semi_axes
    measured = lesion.volume, lesion.longest.length, lesion.perpendicular.length, lesion.craniocaudal
    assert measured == pytest.approx((4 / 3 * np.pi * a * b * c, 2 * a, 2 * b, 2 * c), rel=0.02)
    assert lesion.centre_ras == pytest.approx(centre, abs=0.4)


@hypothesis.given(order=st.permutations(range(3)), flips=st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_measurements_are_invariant_to_axis_order(order, flips):
    mask, _ = make_ellipsoid((15, 8, 25), (0.8, 1.1, 3), 30, (0.2, 0.3, 0.1))
    image = np.random.default_rng(0).integers(-100, 200, mask.shape, np.int16)
    scan = make_scan(image, (0.8, 1.1, 3))
    (expected,) = measure_lesions(mask, scan).largest
    reoriented_mask, reoriented = (
        nibabel.Nifti1Image(array, scan.affine).as_reoriented(np.stack([order, flips], axis=1))
        for array in (mask, image)
    )
    scan = Scan(array=np.asarray(reoriented.dataobj), affine=reoriented.affine, modality="ct")
    (lesion,) = measure_lesions(np.asarray(reoriented_mask.dataobj), scan).largest
    assert lesion.centre_ras == pytest.approx(expected.centre_ras, abs=1e-3)
    assert lesion.hu == pytest.approx(expected.hu)
    for size in (lambda x: x.volume, lambda x: x.craniocaudal, lambda x: x.longest.length):
        assert size(lesion) == pytest.approx(size(expected), rel=1e-3)


def test_oblique_slices_keep_their_sizes_and_state_their_tilt():
    mask, centre = make_ellipsoid((30, 20, 25), (0.8, 0.8, 2), 0, (0, 0, 0))
    rotation = Rotation.from_euler("x", 20, degrees=True).as_matrix()
    affine = nibabel.affines.from_matvec(rotation * (0.8, 0.8, 2), [5, 6, 7])
    lesions = measure_lesions(mask, Scan(array=mask, affine=affine, modality="mr"))
    (lesion,) = lesions.largest
    assert lesions.axes.tilt_degrees == pytest.approx(20)
    assert (lesion.longest.length, lesion.craniocaudal) == pytest.approx((60, 50), rel=0.02)
    assert lesion.centre_ras == pytest.approx(rotation @ centre + [5, 6, 7], abs=0.1)


def test_flat_ends_count_whole_slices_and_a_voxel_has_its_own_size():
    mask = np.zeros((30, 30, 20), np.uint8)
    mask[5:15, 5:25, 3:12] = mask[28, 28, 19] = 1
    box, voxel = measure_lesions(mask, make_scan(mask, (0.5, 2, 5))).largest
    assert (box.volume, box.craniocaudal, box.first_slice, box.last_slice) == pytest.approx((5 * 40 * 45, 45, 3, 11))
    assert (voxel.longest.length, voxel.perpendicular.length, voxel.craniocaudal) == pytest.approx((2, 0.5, 5))


def test_hounsfield_statistics_match_numpy_and_require_ct():
    mask, _ = make_ellipsoid((40, 40, 60), (1, 1, 1), 0, (0, 0, 0))
    image = np.random.default_rng(0).integers(-1000, 3000, mask.shape, np.int16)
    values = image[mask > 0]
    expected = {"mean": values.mean(), "sd": values.std(), "median": np.median(values), "min": -1000, "max": 2999}
    assert measure_lesions(mask, make_scan(image)).largest[0].hu == pytest.approx(expected)
    assert measure_lesions(mask, make_scan(image, modality="mr")).largest[0].hu == {}


def test_interior_voxel_of_a_ring_is_foreground():
    mask, _ = make_ellipsoid((20, 20, 10), (1, 1, 1), 0, (0, 0, 0))
    mask[12:32, 12:32] = 0
    lesions = measure_lesions(mask, make_scan(mask))
    assert lesions.axes.transpose(mask)[lesions.largest[0].interior_voxel] == 1


def test_components_beyond_the_limit_count_in_the_totals():
    mask = np.zeros((40, 40, 10), np.uint8)
    mask[::2, ::2, 0] = 1
    mask[10:20, 10:20, 5:] = 2
    lesions = measure_lesions(mask, make_scan(mask))
    assert (lesions.count, len(lesions.largest), lesions.largest[0].label) == (401, MAX_MEASURED_LESIONS, 2)
    assert lesions.volumes == pytest.approx({1: 400, 2: 500})


def test_an_empty_mask_has_no_lesions():
    mask = np.zeros((4, 5, 6), np.uint8)
    lesions = measure_lesions(mask, make_scan(mask))
    assert (lesions.count, lesions.largest, lesions.volumes) == (0, [], {})


def test_real_tumour_matches_simpleitk_and_brute_force_diameter(real_data):
    import SimpleITK

    image, label = (real_data / "sarcoma_ct" / directory / "STS_002.nii.gz" for directory in ("images", "labels"))
    volume, mask = nibabel.load(image), np.asarray(nibabel.load(label).dataobj, np.uint8)
    scan = Scan(array=np.asarray(volume.dataobj), affine=volume.affine, modality="ct")
    (lesion,) = measure_lesions(mask, scan).largest
    itk_statistics = SimpleITK.LabelIntensityStatisticsImageFilter()
    itk_statistics.Execute(SimpleITK.ReadImage(label, SimpleITK.sitkUInt8), SimpleITK.ReadImage(image))
    assert lesion.volume == pytest.approx(itk_statistics.GetPhysicalSize(1), rel=1e-5)
    assert lesion.centre_ras * [-1, -1, 1] == pytest.approx(itk_statistics.GetCentroid(1), abs=1e-3)
    assert lesion.hu["mean"] == pytest.approx(itk_statistics.GetMean(1))
    longest = max(
        pdist(np.argwhere(plane) * scan.spacing[:2]).max() for plane in mask.transpose(2, 0, 1) if plane.any()
    )
    assert 0.999 * longest <= lesion.longest.length <= longest + 2 * scan.spacing[0]


def test_a_diameter_stays_within_one_connected_component_of_a_slice():
    x, y = np.indices((120, 60))
    mask = np.zeros((120, 60, 3), np.uint8)
    mask[..., 0] = (np.hypot(x - 25, y - 30) <= 20) | (np.hypot(x - 100, y - 30) <= 10)
    # Bars of under 40 mm each join the two discs through the other slices.
    mask[40:65, 30, 1] = mask[65:80, 30, 2] = mask[80:95, 30, 1] = 1
    (lesion,) = measure_lesions(mask, make_scan(mask)).largest
    assert (lesion.longest.length, lesion.perpendicular.length) == pytest.approx((40, 40), rel=0.02)
    assert lesion.interior_voxel[0] == 0
    assert lesion.interior_voxel[2] <= 45
