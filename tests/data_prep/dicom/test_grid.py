import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.ndimage import center_of_mass, map_coordinates
from scipy.spatial.transform import Rotation

from tests.data_prep.dicom.exports import (
    get_only_series,
    get_position,
    get_tilted_orientation,
    get_voxel_index,
    group_directory,
    make_datasets,
    make_volume,
    save_datasets,
)


@st.composite
def generate_geometry(draw, uneven):
    """Draw any orientation, pixel size, tilt in both directions of the plane, gaps and file order."""
    angles = draw(st.tuples(*[st.sampled_from([0, 90, 180]) | st.floats(-180, 180)] * 3))
    row_direction, column_direction, normal = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    shear = np.tan(np.radians(draw(st.just((0, 0)) | st.tuples(st.floats(-5, 5), st.floats(-30, 30)))))
    gaps = np.full(6, draw(st.floats(0.5, 5)))
    if uneven:
        gaps *= draw(st.lists(st.sampled_from([1, 1, 1.4, 2, 3]), min_size=6, max_size=6))
    table_direction = (normal + shear[0] * row_direction + shear[1] * column_direction) * draw(st.sampled_from([1, -1]))
    origin = np.array(draw(st.tuples(*[st.floats(-500, 500)] * 3)))
    return {
        "positions": origin + np.outer(np.cumsum([0, *gaps]), table_direction),
        "orientation": (*row_direction, *column_direction),
        "spacing": draw(st.tuples(st.floats(0.3, 2), st.floats(0.3, 2))),
    }, draw(st.permutations(range(7)))


@hypothesis.given(generate_geometry(uneven=False), st.tuples(st.integers(0, 6), st.integers(0, 11), st.integers(0, 9)))
def test_a_marked_point_keeps_its_position(tmp_path_factory, geometry, mark):
    stored = np.zeros((7, 12, 10), np.int16)
    stored[mark] = 30000
    datasets = make_datasets(stored, **geometry[0], Modality="MR")
    save_datasets([datasets[index] for index in geometry[1]], directory := tmp_path_factory.mktemp("point"))
    scan = get_only_series(directory).read()

    axes = scan.affine[:3, :3] / scan.spacing
    np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-9)
    error = np.array(center_of_mass(scan.array)) - get_voxel_index(
        scan, get_position(datasets[mark[0]], mark[2], mark[1])
    )
    # A shear within the rounding error of the positions is not corrected.
    assert np.abs(error * scan.spacing).max() < (0.021 if scan.notes else 0.16)


@hypothesis.given(generate_geometry(uneven=True))
def test_a_linear_field_is_preserved_despite_uneven_gaps(tmp_path_factory, geometry):
    gradient = np.array([30.0, -50.0, 40.0])
    datasets = make_datasets(np.zeros((7, 64, 24), np.int16), **geometry[0], Modality="MR", RescaleSlope=0.5)
    rows, columns = np.indices((64, 24))
    centre = get_position(datasets[3], 12, 32)
    for dataset in datasets:
        dataset.PixelData = (
            np.rint((get_position(dataset, columns, rows) - centre) @ gradient * 2).astype("<i2").tobytes()
        )
    save_datasets([datasets[index] for index in geometry[1]], directory := tmp_path_factory.mktemp("field"))
    series = get_only_series(directory)
    scan = series.read()

    voxel = np.rint(get_voxel_index(scan, centre)).astype(int)
    lps = (scan.affine @ [*voxel, 1])[:3] * (-1, -1, 1)
    assert scan.array[tuple(voxel)] == pytest.approx((lps - centre) @ gradient, abs=0.16 * np.linalg.norm(gradient))
    gaps = np.abs(np.diff(get_voxel_index(scan, geometry[0]["positions"])[:, 2]))
    assert np.median(gaps) > 0.95


@hypothesis.given(generate_geometry(uneven=True))
def test_a_mask_round_trips_through_the_grid(tmp_path_factory, geometry):
    save_datasets(make_datasets(make_volume(7), **geometry[0]), directory := tmp_path_factory.mktemp("mask"))
    series = get_only_series(directory)
    mask = np.random.default_rng(0).integers(0, 3, series.source_shape, dtype=np.uint8)
    assert series.to_grid(mask).shape == series.shape
    np.testing.assert_array_equal(series.to_slices(series.to_grid(mask)), mask)


@pytest.mark.parametrize("degrees", [-25, 25])
def test_gantry_tilt_is_corrected_for_image_and_mask(tmp_path, degrees):
    stored = np.full((6, 12, 10), -1024, np.int16)
    stored[5, 3, 7] = 3000
    datasets = make_datasets(stored, orientation=get_tilted_orientation(degrees))
    save_datasets(datasets, tmp_path)
    series = get_only_series(tmp_path)
    scan, expected = series.read(), get_position(datasets[5], 7, 3)
    np.testing.assert_allclose(center_of_mass(scan.array + 1024), get_voxel_index(scan, expected), atol=0.01)
    np.testing.assert_allclose(center_of_mass(series.to_grid(stored.T > 0)), get_voxel_index(scan, expected), atol=0.5)
    assert "25.0°" in scan.notes[0]


@pytest.mark.parametrize("missing", [[4], [4, 5], [1, 8]])
def test_missing_slices_are_interpolated_and_the_others_unchanged(tmp_path, missing):
    stored = make_volume(10)
    present = [index for index in range(10) if index not in missing]
    save_datasets(make_datasets(stored[present], depths=np.round(0.625 * np.array(present), 1)), tmp_path)
    scan = get_only_series(tmp_path).read()
    np.testing.assert_array_equal(scan.array.T[present], stored[present])
    assert scan.array[3, 4, missing[0]] == round(np.interp(missing[0], present, stored[present, 4, 3]))
    assert "missing" in scan.notes[0]


@pytest.mark.parametrize("depths", [[0, 2, 4, 12, 14, 16], [0, 2, 60], [0, 2, 4, 6, 26, 46, 48, 50]])
def test_a_wide_gap_is_rejected(tmp_path, depths):
    save_datasets(make_datasets(make_volume(len(depths)), depths=depths), tmp_path)
    grouping = group_directory(tmp_path)
    assert grouping.series == []
    assert "too wide to interpolate" in grouping.refused[0][1]


def test_thin_slices_followed_by_thick_ones_keep_the_thin_step(tmp_path):
    depths = [*range(8), 12, 17, 22, 27]
    stored = make_volume(12)
    save_datasets(make_datasets(stored, depths=depths), tmp_path)
    scan = get_only_series(tmp_path).read()
    np.testing.assert_array_equal(scan.array.T[depths], stored)


@pytest.mark.parametrize(("gap", "digits"), [(0.625, 1), (0.625, 2), (1.25, 1), (3.27, 1)])
def test_rounded_positions_leave_voxels_unchanged(tmp_path, gap, digits):
    stored = make_volume(20)
    save_datasets(make_datasets(stored, depths=np.round(-101.33 + gap * np.arange(20), digits)), tmp_path)
    scan = get_only_series(tmp_path).read()
    np.testing.assert_array_equal(scan.array.T, stored)
    assert scan.notes == ()
    assert scan.spacing[2] == pytest.approx(gap, abs=0.006)


@pytest.mark.parametrize(("flip_x", "flip_y"), [(True, False), (True, True), (False, True)])
def test_feet_first_and_prone_hold_the_same_anatomy(tmp_path, flip_x, flip_y):
    stored = make_volume()
    supine = make_datasets(stored)
    signs = (-1 if flip_x else 1, -1 if flip_y else 1)
    corners = [get_position(dataset, 9 * flip_x, 11 * flip_y) for dataset in supine]
    flipped = stored[:, :: signs[1], :: signs[0]]
    save_datasets(make_datasets(flipped, positions=corners, orientation=(signs[0], 0, 0, 0, signs[1], 0)), tmp_path)
    scan = get_only_series(tmp_path).read()
    rows, columns = np.indices((12, 10))
    for dataset, plane in zip(supine, stored, strict=True):
        indices = np.rint(get_voxel_index(scan, get_position(dataset, columns, rows))).transpose(2, 0, 1)
        np.testing.assert_array_equal(map_coordinates(scan.array, indices, order=0), plane)
