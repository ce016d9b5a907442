import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.draw import polygon2mask

from data_prep.dicom.polygons import fill_nested, fill_polygon, trace_contours


def make_square(low, high):
    return np.array([[low, low], [high, low], [high, high], [low, high]]) - 0.5


@hypothesis.given(st.integers(0, 10**6), st.integers(3, 30))
def test_fill_agrees_with_scikit_image(seed, vertex_count):
    polygon = np.random.default_rng(seed).uniform(-5, 25, (vertex_count, 2))
    np.testing.assert_array_equal(fill_polygon(polygon, (17, 21)), polygon2mask((17, 21), polygon[:, ::-1]))


@hypothesis.given(
    arrays(bool, (9, 11), fill=st.nothing())
    | st.integers(0, 999).map(lambda seed: np.random.default_rng(seed).random((30, 30)) < 0.8)
)
def test_traced_polygons_have_exactly_the_pixels_and_the_area(plane):
    polygons = list(trace_contours(plane))
    rasterized = sum((polygon2mask(plane.shape, polygon[:, ::-1]) for polygon in polygons), np.zeros(plane.shape))
    np.testing.assert_array_equal(rasterized, plane)
    np.testing.assert_array_equal(fill_nested(polygons, plane.shape), plane)
    assert sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in map(np.transpose, polygons)) == plane.sum()


def test_an_inner_contour_is_a_hole_and_one_inside_that_an_island():
    assert fill_nested([make_square(4, 6), make_square(0, 10), make_square(2, 8)], (12, 12)).sum() == 100 - 36 + 4


def test_overlapping_or_repeated_contours_are_merged_unless_marked_xor():
    assert fill_nested([make_square(0, 4), make_square(2, 6), make_square(2, 6)], (12, 12)).sum() == 28
    assert fill_nested([make_square(0, 4), make_square(2, 6)], (12, 12), xor=True).sum() == 24
