import itertools

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from data_prep.errors import InputError
from data_prep.scan import Scan
from pipeline.geometry.grid import Grid, threshold_probabilities

orders = st.sampled_from(list(itertools.permutations(range(3))))
signs = st.tuples(*[st.sampled_from([-1, 1])] * 3)
spacings = st.tuples(*[st.floats(0.6, 3)] * 3)
planes = st.sampled_from(["SPL", "PIL", "LIP"])


def compute_world_coordinates(affine, shape):
    return np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]


def make_gaussian_scan(order, sign, spacing, centre=(3, -4, 5)):
    """A Gaussian blob at a known position in the patient, stored in any orientation."""
    shape = [round(50 / step) for step in spacing]
    affine = np.eye(4)
    affine[:3, :3] = np.eye(3)[:, order] * sign * spacing
    affine[:3, 3] = -affine[:3, :3] @ (np.array(shape) - 1) / 2
    array = np.exp(-((compute_world_coordinates(affine, shape) - centre) ** 2).sum(-1) / 50).astype(np.float32)
    return Scan(array=array, affine=affine, modality="mr")


@given(orders, signs, spacings, planes, spacings)
def test_resampling_keeps_world_coordinates_and_orients_the_axes(order, sign, spacing, axes, target_spacing):
    scan = make_gaussian_scan(order, sign, spacing)
    grid = Grid(scan, axes, target_spacing)
    image, affine = grid.resample(scan.array, dtype=torch.float32).numpy(), grid.compute_affine(scan.affine)
    assert "".join(nibabel.aff2axcodes(affine)) == axes
    assert np.allclose((affine @ [*ndimage.center_of_mass(image), 1])[:3], (3, -4, 5), atol=0.1)


@given(orders, signs, spacings, planes, spacings)
def test_a_sphere_is_restored_onto_the_source_grid(order, sign, spacing, axes, target_spacing):
    scan = make_gaussian_scan(order, sign, spacing)
    grid = Grid(scan, axes, target_spacing)
    distance = np.linalg.norm(
        compute_world_coordinates(grid.compute_affine(scan.affine), grid.shape) - (3, -4, 5), axis=-1
    )
    probabilities = torch.tensor(np.clip(0.5 + (12 - distance) / 12, 0, 1))[None]
    mask = grid.restore_mask(probabilities, 0.5)
    true_distance = np.linalg.norm(compute_world_coordinates(scan.affine, scan.shape) - (3, -4, 5), axis=-1)
    assert mask[true_distance < 11.7].all() and not mask[true_distance > 12.3].any()
    is_far_from_surface = np.abs(true_distance - 12) > 0.3
    assert np.array_equal(
        (grid.restore_probabilities(probabilities)[0] > 127)[is_far_from_surface], mask[is_far_from_surface]
    )


def test_chunked_interpolation_equals_a_single_call(monkeypatch):
    monkeypatch.setattr("pipeline.geometry.grid._CHUNK_VOXELS", 500)
    scan = Scan(array=np.zeros((20, 22, 31), np.int16), affine=np.diag([-1, -1, 1, 1.0]), modality="ct")
    grid = Grid(scan, "SPL", [2.5, 2, 2])
    probabilities = torch.rand(2, *grid.shape, generator=torch.Generator().manual_seed(0)) / 2
    interpolated = torch.nn.functional.interpolate(probabilities[None], grid.source_shape, mode="trilinear")[0]
    assert np.mean(threshold_probabilities(interpolated, 0.5).numpy() != grid.restore_mask(probabilities, 0.5).T) < 1e-3


def test_a_photo_is_not_transposed():
    array = np.random.default_rng(0).integers(0, 255, (40, 70, 3), dtype=np.uint8)
    grid = Grid(Scan(array=array, affine=np.eye(4), modality="photo"), "SPL", [1, 1, 1])
    green = grid.resample(array[..., 1], dtype=torch.float32)
    assert np.array_equal(grid.restore_mask(green[None] / 255, 0.5), array[..., 1] > 127)


def test_padding_is_air_before_it_is_blended():
    scan = Scan(array=np.full((8, 8, 2), -3024, np.int16), affine=np.eye(4), modality="ct")
    assert (Grid(scan, "SPL", [1, 2, 2]).resample(scan.array, floor=-1024, dtype=torch.float16) == -1024).all()


def test_a_spacing_in_the_wrong_unit_is_rejected_before_allocation():
    scan = Scan(array=np.zeros((64, 64, 64), np.int16), affine=np.diag([800, 800, 800, 1.0]), modality="ct")
    with pytest.raises(InputError, match="millimetres"):
        Grid(scan, "SPL", [1, 1, 1])


def test_memory_is_linear_in_the_slice_count():
    """Dense weights between 60,000 and 30,000 slices would take 14 GB for each temporary."""
    ramp = np.broadcast_to(np.arange(60_000, dtype=np.float32), (1, 1, 60_000))
    grid = Grid(Scan(array=ramp, affine=np.diag([1, 1, 0.005, 1]), modality="mr"), "SPL", [0.01, 1, 1])
    image = grid.resample(ramp, dtype=torch.float32)
    np.testing.assert_allclose(image[1:-1, 0, 0], np.arange(2.5, 59_998, 2), rtol=1e-6)


def test_a_volume_without_spacing_is_not_resampled():
    scan = Scan(array=np.zeros((20, 22, 31), np.int16), affine=np.eye(4), modality="ct", has_spacing=False)
    assert Grid(scan, "SPL", [3, 2, 2]).shape == (31, 22, 20)
