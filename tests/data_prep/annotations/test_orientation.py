import numpy as np
import pytest
from PIL import Image, ImageDraw

from data_prep.annotations.mask_files import write_mask
from data_prep.convert import convert
from data_prep.errors import InputError
from data_prep.images import read_scan
from data_prep.io.photos import apply_exif_orientation
from data_prep.masks import read_mask
from tests.data_prep.factories import discover_cases, write_image


def write_photo(path, pixels, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return read_scan(write_image(path, pixels, exif=exif))


def draw_lesion(width=96):
    image = Image.new("L", (width, 96))
    ImageDraw.Draw(image).polygon([(12, 20), (40, 9), (52, 30), (20, 44)], fill=1)
    return np.array(image)


def render_photo(mask, contrast=40):
    noise = np.random.default_rng(0).normal(140, 8, (*mask.shape, 3))
    return (noise - contrast * mask[..., None]).astype(np.uint8)


@pytest.mark.parametrize("width", [96, 128])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_stored_and_displayed_masks_are_read_identically(tmp_path, orientation, width):
    stored = draw_lesion(width)
    expected = apply_exif_orientation(stored, orientation)
    scan = write_photo(tmp_path / "a.jpg", render_photo(stored), orientation)
    for mask in (stored, expected):
        np.testing.assert_array_equal(read_mask(write_image(tmp_path / "mask.png", mask), scan), expected)


def test_convert_orients_the_mask(tmp_path):
    write_photo(tmp_path / "source/a.jpg", render_photo(draw_lesion()), 3)
    write_image(tmp_path / "source/a_mask.png", draw_lesion())
    assert "stored pixels" in str(convert(tmp_path / "source", tmp_path / "out"))
    np.testing.assert_array_equal(Image.open(tmp_path / "out/labels/a.png"), draw_lesion()[::-1, ::-1])


def test_ambiguous_mask_is_accepted_only_with_the_orientation_marker(tmp_path):
    scan = write_photo(tmp_path / "a.jpg", render_photo(draw_lesion(), contrast=0), 3)
    with pytest.raises(InputError, match="ambiguous"):
        read_mask(write_image(tmp_path / "mask.png", draw_lesion()), scan)
    np.testing.assert_array_equal(read_mask(write_mask(tmp_path / "own", draw_lesion(), scan), scan), draw_lesion())


def test_real_vessels_are_oriented(real_data, tmp_path):
    stored = np.array(Image.open(real_data / "chase_db1/Image_01L_1stHO.png")).astype(np.uint8)
    scan = write_photo(tmp_path / "a.jpg", np.array(Image.open(real_data / "chase_db1/Image_01L.jpg")), 3)
    for mask in (stored, stored[::-1, ::-1]):
        np.testing.assert_array_equal(read_mask(write_image(tmp_path / "mask.png", mask), scan), stored[::-1, ::-1])


@pytest.mark.parametrize("orientation", [3, 6])
def test_mask_orientation_option_resolves_an_ambiguous_mask(tmp_path, orientation):
    write_photo(tmp_path / "a.jpg", render_photo(mask := draw_lesion(), contrast=0), orientation)
    write_image(tmp_path / "a_mask.png", mask)
    (default_case,) = discover_cases(tmp_path).cases
    with pytest.raises(InputError, match="--mask-orientation stored"):
        default_case.read_label(default_case.read())
    fingerprints = {default_case.fingerprint}
    for value, expected in (("displayed", mask), ("stored", apply_exif_orientation(mask, orientation))):
        (case,) = discover_cases(tmp_path, mask_orientation=value).cases
        np.testing.assert_array_equal(case.read_label(case.read()), expected)
        fingerprints.add(case.fingerprint)
    assert len(fingerprints) == 3
