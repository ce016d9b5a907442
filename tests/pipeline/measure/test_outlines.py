from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from data_prep.errors import InputError
from data_prep.scan import Scan
from pipeline.measure.outlines import fill_outlines
from tests.pipeline.measure.helpers import COLUMNS, NO_VESSELS, RADIUS, ROWS, make_photo


def fill_region(region):
    return fill_outlines(region, make_photo(NO_VESSELS), Path("site.png"))


def make_ring(radius, width):
    return (radius >= RADIUS) & (radius - width < RADIUS)


@pytest.mark.parametrize(("radius", "width"), [(140, 1.2), (140, 5), (140, 9), (30, 4), (140, 19)])
def test_a_closed_outline_is_filled(radius, width):
    np.testing.assert_array_equal(fill_region(make_ring(radius, width)), radius >= RADIUS)


def test_a_polygon_with_overlapping_ends_is_filled():
    image = Image.new("L", (400, 300))
    ImageDraw.Draw(image).line([(20, 50), (350, 50), (350, 250), (50, 250), (50, 30)], 255)
    assert fill_region(np.array(image)).sum() == 301 * 201 + 30 + 20


def test_an_outline_within_another_is_a_hole():
    np.testing.assert_array_equal(fill_region(make_ring(140, 3) | make_ring(60, 3)), make_ring(140, 83))


@pytest.mark.parametrize(
    "region",
    [
        make_ring(140, 80),
        (RADIUS < 140) & (np.hypot(ROWS - 150, COLUMNS - 190) > 120),
        RADIUS < 3,
        (RADIUS < 140) & ((ROWS % 8 > 1) | (COLUMNS % 8 > 1)),
    ],
    ids=["sclera", "varying width", "dot", "porous"],
)
def test_a_filled_region_keeps_its_holes(region):
    np.testing.assert_array_equal(fill_region(region), region)


@pytest.mark.parametrize(
    "region",
    [
        make_ring(140, 4) & ((abs(ROWS - 150) > 2) | (COLUMNS < 200)),
        make_ring(170, 4),
        make_ring(140, 16) & ((abs(ROWS - 150) > 9) | (COLUMNS < 200)),
        make_ring(140, 4) & (COLUMNS % 20 < 14) & (ROWS % 20 < 14),
        (make_ring(140, 4) & (ROWS < 200)) | (RADIUS < 90),
    ],
    ids=["gap", "leaves the image", "thick", "dashed", "beside a filled region"],
)
def test_an_open_outline_is_rejected(region):
    with pytest.raises(InputError, match=r"site\.png has an open outline"):
        fill_region(region)


def test_an_ambiguous_ring_is_rejected_and_its_edges_give_the_band():
    with pytest.raises(InputError, match=r"site\.png has a ring .* an outline or a band"):
        fill_region(make_ring(80, 15))
    np.testing.assert_array_equal(fill_region(make_ring(80, 2) | make_ring(67, 2)), make_ring(80, 15))


def test_contours_in_a_volume_are_filled_on_each_axial_slice():
    contours = np.stack([NO_VESSELS, make_ring(40, 1.5), make_ring(60, 1.5)], axis=2)
    scan = Scan(array=contours, affine=np.eye(4), modality="ct")
    expected = np.stack([NO_VESSELS, RADIUS <= 40, RADIUS <= 60], axis=2)
    np.testing.assert_array_equal(fill_outlines(contours, scan, Path("site.nii")), expected)
    wall = np.stack([make_ring(40, 5)] * 3, axis=2)
    np.testing.assert_array_equal(fill_outlines(wall, scan, Path("site.nii")), wall)
