import math

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist
from skimage import measure
from skimage.morphology import skeletonize

from data_prep.errors import InputError
from pipeline.metrics import score_case
from pipeline.metrics.vessels import compute_betti_numbers


def score_label(prediction, reference, spacing=None, **options):
    return score_case(prediction, reference, spacing=spacing, label_names={1: "x"}, **options)[0]


@st.composite
def generate_mask_pairs(draw, dimensions=(2, 3)):
    """Two masks of boxes and single voxels, often disjoint or at the border, in any memory order, and a spacing."""
    shape = draw(st.tuples(*[st.integers(1, 14)] * draw(st.sampled_from(dimensions))))
    generator = np.random.default_rng(draw(st.integers(0, 10**6)))
    masks = [np.zeros(shape, np.uint8, draw(st.sampled_from("CF"))) for _ in range(2)]
    for mask in masks:
        for _ in range(draw(st.integers(1, 5))):
            corner = generator.integers(0, shape)
            box = mask[tuple(slice(start, start + generator.integers(1, 8)) for start in corner)]
            box[...] = generator.random(box.shape) < 0.8
            mask[tuple(corner)] = 1
    return *masks, tuple(generator.uniform(0.4, 3, len(shape)))


def extract_surface_points(mask, spacing):
    padded, steps = np.pad(mask, 1), np.r_[np.eye(mask.ndim, dtype=int), -np.eye(mask.ndim, dtype=int)]
    return np.array([p for p in np.argwhere(padded) if not all(padded[tuple(p + step)] for step in steps)]) * spacing


@given(generate_mask_pairs())
def test_distances_equal_those_between_all_pairs_of_surface_points(pair):
    prediction, reference, spacing = pair
    distances = cdist(extract_surface_points(prediction, spacing), extract_surface_points(reference, spacing))
    forward, backward = distances.min(1), distances.min(0)
    row = score_label(prediction, reference, spacing, tolerance=1.5)
    assert row["hausdorff"] == pytest.approx(max(forward.max(), backward.max()))
    assert row["hausdorff95"] == pytest.approx(max(np.percentile(forward, 95), np.percentile(backward, 95)))
    assert row["mean_surface_distance"] == pytest.approx(np.r_[forward, backward].mean())
    assert row["surface_dice"] == pytest.approx((np.r_[forward, backward] <= 1.5).mean())


@given(generate_mask_pairs())
def test_overlaps_equal_simpleitks_and_the_definitions(pair):
    prediction, reference, _ = pair
    itk_filter = sitk.LabelOverlapMeasuresImageFilter()
    itk_filter.Execute(sitk.GetImageFromArray(prediction), sitk.GetImageFromArray(reference))
    row = score_label(prediction, reference)
    assert row["dice"] == row["f1"] == pytest.approx(itk_filter.GetDiceCoefficient(1))
    assert row["iou"] == pytest.approx(itk_filter.GetJaccardCoefficient(1))
    assert row["precision"] == pytest.approx(reference[prediction == 1].mean())
    assert row["recall"] == pytest.approx(prediction[reference == 1].mean())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_surface_scores_equal_monais():
    import torch
    from monai import metrics

    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 30, 26, 14)), (0.7, 2, 2, 2))
    prediction, reference = noise > 0.05
    spacing = (0.8, 0.9, 2.5)
    tensors = [torch.from_numpy(mask)[None, None] for mask in (prediction, reference)]
    options = {"include_background": True, "spacing": spacing}
    expected = {
        "hausdorff": metrics.compute_hausdorff_distance(*tensors, **options),
        "hausdorff95": metrics.compute_hausdorff_distance(*tensors, percentile=95, **options),
        "mean_surface_distance": metrics.compute_average_surface_distance(*tensors, symmetric=True, **options),
        "surface_dice": metrics.compute_surface_dice(*tensors, [2.0], **options),
    }
    row = score_label(prediction, reference, spacing)
    assert 0 < row["surface_dice"] < 1
    assert {name: row[name] for name in expected} == pytest.approx({n: v.item() for n, v in expected.items()}, 1e-5)


@given(generate_mask_pairs(dimensions=(2,)))
def test_vessel_scores_equal_those_of_the_uncropped_masks(pair):
    prediction, reference = (mask > 0 for mask in pair[:2])
    components = [measure.label(mask, connectivity=2).max() for mask in (prediction, reference)]
    loops = [n - measure.euler_number(mask, 2) for n, mask in zip(components, (prediction, reference), strict=True)]
    precision, sensitivity = reference[skeletonize(prediction)].mean(), prediction[skeletonize(reference)].mean()
    row = score_label(prediction, reference)
    assert row["component_error"] == abs(components[0] - components[1])
    assert row["loop_error"] == abs(loops[0] - loops[1])
    assert row["cl_dice"] * (precision + sensitivity) == pytest.approx(2 * precision * sensitivity)


def test_cl_dice_ignores_width_but_penalises_a_gap():
    line = np.zeros((11, 50), np.uint8)
    line[5, 5:45] = 1
    wide, broken = np.zeros_like(line), line.copy()
    wide[3:8, 5:45], broken[5, 20:30] = 1, 0
    assert score_label(wide, line)["dice"] == pytest.approx(1 / 3)
    assert score_label(wide, line)["cl_dice"] > 0.95
    assert score_label(broken, line)["cl_dice"] == pytest.approx(2 * 0.75 / 1.75)
    assert score_label(broken, line)["component_error"] == 1


def test_a_diamond_that_touches_the_border_is_one_loop():
    assert compute_betti_numbers(np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]], bool)) == (1, 1)


@given(generate_mask_pairs(dimensions=(3,)))
def test_lesions_equal_a_loop_over_components(pair):
    prediction, reference, _ = pair
    is_detected = [prediction[tuple(lesion.coords.T)].any() for lesion in measure.regionprops(measure.label(reference))]
    is_false_positive = [
        not reference[tuple(lesion.coords.T)].any() for lesion in measure.regionprops(measure.label(prediction))
    ]
    row = score_label(prediction, reference)
    assert (row["lesions_found"], row["lesions_missed"]) == (sum(is_detected), len(is_detected) - sum(is_detected))
    assert row["lesions_false"] == sum(is_false_positive)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slice_scores_cover_the_slices_with_a_tumour(axis):
    prediction, reference = np.zeros((2, 9, 6, 6), np.uint8)
    reference[1:3, :2, :2] = 1
    prediction[1, :2, :4] = prediction[7, 0, 0] = 1
    row = score_label(np.moveaxis(prediction, 0, axis), np.moveaxis(reference, 0, axis), slice_axis=axis)
    assert (row["tumour_slices"], row["false_slices"]) == (2, 1)
    scores = [row[f"slice_{name}"] for name in ("dice", "precision", "recall", "f1")]
    assert scores == pytest.approx([1 / 3, 1 / 4, 1 / 2, 1 / 3])


@pytest.mark.parametrize(("shape", "spacing", "diagonal"), [((3, 4), None, 5), ((2, 3, 2), (1, 1, 3), 7)])
def test_empty_masks_follow_the_documented_convention(shape, spacing, diagonal):
    empty, full = np.zeros(shape, np.uint8), np.ones(shape, np.uint8)
    agreements = ["dice", "precision", "recall", "f1", "iou", "surface_dice", *["cl_dice"] * (len(shape) == 2)]
    for prediction, reference, agreement, distance in (
        (empty, empty, 1, 0),
        (empty, full, 0, diagonal),
        (full, empty, 0, diagonal),
    ):
        row = score_label(prediction, reference, spacing)
        assert {row[name] for name in agreements} == {agreement}
        assert {row[name] for name in ("hausdorff", "hausdorff95", "mean_surface_distance")} == {distance}


def test_each_label_keeps_its_own_coordinates():
    prediction, reference = np.zeros((2, 40, 40, 9), np.uint8)
    reference[3, 3, 1], prediction[6, 7, 1] = 1, 1
    reference[30, 20, 2], prediction[30, 20, 8] = 2, 2
    rows = score_case(prediction, reference, spacing=(1, 1, 2.5), label_names={1: "a", 2: "b"})
    assert [(row["label"], row["hausdorff"], row["distance_unit"]) for row in rows] == [("a", 5, "mm"), ("b", 15, "mm")]


@pytest.mark.parametrize(
    ("shape", "spacing"), [((4, 1), None), ((4, 4), (1,)), ((4, 4), (1, 0)), ((4, 4), (1, math.nan))]
)
def test_mismatched_arguments_are_rejected(shape, spacing):
    with pytest.raises(InputError):
        score_label(np.ones(shape), np.ones((4, 4)), spacing)
