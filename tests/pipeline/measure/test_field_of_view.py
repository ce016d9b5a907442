from dataclasses import replace

import numpy as np
import pytest

from data_prep.images import read_scan
from data_prep.masks import read_mask
from data_prep.samples.eye import draw_eye
from pipeline.measure.field_of_view import find_field_of_view
from tests.pipeline.measure.helpers import COLUMNS, NO_VESSELS, RADIUS, ROWS, make_photo


@pytest.mark.parametrize(
    "expected",
    [RADIUS < 140, RADIUS < 185, abs(COLUMNS - 200) < 150, ROWS < 250],
    ids=["circle", "cropped circle", "two bars", "one bar"],
)
@pytest.mark.parametrize(("scale", "dtype"), [(1, np.uint8), (0.3, np.uint8), (16, np.uint16)])
def test_the_field_of_view_excludes_the_border_but_not_a_dark_fovea(expected, scale, dtype):
    brightness = np.where(expected, (200 - RADIUS / 2) * (RADIUS > 30), 0) + np.random.default_rng(0).random(400) * 4
    field_of_view, _ = find_field_of_view(make_photo(brightness * scale, dtype), NO_VESSELS)
    assert (field_of_view != expected).mean() < 0.005


def test_a_grey_border_and_a_caption_are_excluded():
    brightness = np.where(RADIUS < 140, 200, 35)
    brightness[:12, :50] = 255
    assert (find_field_of_view(make_photo(brightness), NO_VESSELS)[0] != (RADIUS < 140)).mean() < 0.005


def test_a_full_frame_photo_of_the_outer_eye_is_not_cropped():
    sclera = np.where(RADIUS < 60, 0, 230)
    lashes = np.where((ROWS < 60) & (COLUMNS % 9 < 7), 0, sclera)
    dark_skin = np.where(np.hypot((ROWS - 150) / 90, (COLUMNS - 200) / 190) < 1, sclera, 45)
    photos = [make_photo(brightness) for brightness in (sclera, lashes, dark_skin)]
    photos.append(replace(photos[0], array=draw_eye(RADIUS.shape, np.random.default_rng(0))[0]))
    assert [find_field_of_view(photo, NO_VESSELS) for photo in photos] == [(None, "")] * 4


def test_without_a_photo_only_vessels_that_fill_a_circle_imply_an_aperture():
    mesh, black = (ROWS % 20 == 0) | (COLUMNS % 20 == 0), make_photo(NO_VESSELS)
    aperture, note = find_field_of_view(black, mesh & (RADIUS < 170))
    assert (aperture != (RADIUS < 170)).mean() < 0.01
    assert "--scans" in note
    for vessels in (mesh, mesh & (abs(ROWS - 150) < 100) & (abs(COLUMNS - 200) < 100), ROWS == 150, NO_VESSELS):
        aperture, note = find_field_of_view(black, vessels)
        assert aperture is None
        assert "whole image" in note


def test_the_field_of_view_matches_that_published_with_hrf(real_data):
    photo = read_scan(real_data / "hrf/images/01_dr.JPG")
    expected = read_mask(real_data / "hrf/mask/01_dr_mask.tif", photo) != 0
    vessels = read_mask(real_data / "hrf/manual1/01_dr.tif", photo)
    assert (find_field_of_view(photo, vessels)[0] != expected).mean() < 0.003
    assert (find_field_of_view(replace(photo, array=0 * photo.array), vessels)[0] != expected).mean() < 0.015


@pytest.mark.parametrize("expected", [RADIUS < 140, RADIUS < 185, abs(COLUMNS - 200) < 150])
@pytest.mark.parametrize("color", [(255, 255, 255), (128, 128, 128), (0, 90, 200)])
def test_a_uniform_border_is_excluded(expected, color):
    photo = make_photo(200 - RADIUS / 2)
    photo.array[~expected] = color
    assert (find_field_of_view(photo, NO_VESSELS)[0] != expected).mean() < 0.005
