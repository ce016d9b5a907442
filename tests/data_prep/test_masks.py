import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFilter

from data_prep.annotations.mask_files import read_mask_scan, write_mask
from data_prep.errors import InputError
from data_prep.masks import find_masks, read_mask
from data_prep.scan import Scan
from tests.data_prep.factories import (
    AFFINE,
    make_ct,
    make_photo,
    make_volume_mask,
    write_files,
    write_image,
    write_nifti,
)

VOLUME = Scan(array=make_ct(), affine=AFFINE, modality="ct")
PHOTO = Scan(array=make_photo(shape=(60, 80, 3)), affine=np.eye(4), modality="photo")


def draw_vessels():
    image = Image.new("L", (80, 60))
    ImageDraw.Draw(image).line([(0, 5), (40, 50), (79, 20)], fill=1, width=3)
    return np.array(image)


def build_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    return image


def render_vessels(background, foreground):
    return np.array([background, foreground], np.uint8)[draw_vessels()]


ENCODED_MASKS = {
    "ones.png": draw_vessels(),
    "white.bmp": draw_vessels() * 255,
    "bits.tif": draw_vessels() > 0,
    "deep.png": draw_vessels().astype(np.uint16) * 65535,
    "rgb.png": render_vessels((0, 0, 0), (255, 255, 255)),
    "rgb_ones.png": render_vessels((0, 0, 0), (1, 1, 1)),
    "red.png": render_vessels((0, 0, 0), (255, 0, 0)),
    "web_palette.png": Image.fromarray(render_vessels((0, 0, 0), (255, 0, 0))).convert("P"),
    "opaque.png": render_vessels((0, 0, 0, 255), (255, 255, 255, 255)),
    "alpha.png": render_vessels((255, 255, 255, 0), (255, 255, 255, 255)),
    "strokes.png": render_vessels((0, 0, 0, 0), (0, 0, 0, 200)),
    "white_first.png": build_palette_image(1 - draw_vessels(), [255, 255, 255, 0, 0, 0]),
    "white_first.gif": build_palette_image(1 - draw_vessels(), [255, 255, 255, 0, 0, 0]),
    "ringing.jpg": draw_vessels() * 255,
    "ringing_rgb.jpg": render_vessels((0, 0, 0), (255, 255, 255)),
    "soft.png": Image.fromarray(draw_vessels() * 255).filter(ImageFilter.GaussianBlur(0.45)),
}


@pytest.mark.parametrize("name", ENCODED_MASKS)
def test_all_encodings_decode_to_the_same_mask(tmp_path, name):
    np.testing.assert_array_equal(read_mask(write_image(tmp_path / name, ENCODED_MASKS[name]), PHOTO), draw_vessels())


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("values", [(0, 1), (0, 2), (0, 1, 2), (0, 128, 255), (2,), (0,)])
def test_label_values_round_trip_through_png(tmp_path, values, numbered):
    mask = np.resize(np.array(values, np.uint8), PHOTO.shape)
    path = write_mask(tmp_path / "a.b", mask, PHOTO, numbered=numbered)
    assert path.name == "a.b.png"
    np.testing.assert_array_equal(read_mask_scan(path).array, mask)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.png", draw_vessels().T, "60x80 pixels, but its image is 80x60"),
        ("a.jpg", draw_vessels(), "JPEG does not preserve"),
        ("a.png", PHOTO.array, "looks like a photo"),
        ("a.png", render_vessels((255, 255, 255), (255, 0, 0)), "no black background"),
    ],
)
def test_invalid_2d_masks_are_rejected(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_mask(write_image(tmp_path / name, content), PHOTO)


@given(st.permutations([0, 1, 2]), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_a_label_in_any_axis_order_is_aligned(tmp_path_factory, order, flips):
    mask = (make_ct() % 3).astype(np.uint8)
    path = tmp_path_factory.mktemp("label") / "a.nii"
    nib.save(nib.Nifti1Image(mask, AFFINE).as_reoriented(np.array([order, flips]).T), path)
    np.testing.assert_array_equal(read_mask(path, VOLUME), mask)


@pytest.mark.parametrize(
    "array",
    [
        make_volume_mask(255),
        make_volume_mask().astype(float),
        make_volume_mask().astype(np.int64),
        make_volume_mask() * np.int16(1000),
    ],
)
def test_volume_masks_of_any_dtype_are_read(tmp_path, array):
    np.testing.assert_array_equal(read_mask(write_nifti(tmp_path / "a.nii", array), VOLUME), make_volume_mask())


@pytest.mark.parametrize(
    ("array", "affine", "cause"),
    [
        (make_volume_mask(), AFFINE + np.eye(4, k=3) * 0.25, "lies elsewhere"),
        (make_volume_mask(), AFFINE + np.eye(4, k=3) * 5, "lies elsewhere"),
        (make_volume_mask(), np.eye(4), "lies elsewhere"),
        (make_volume_mask()[:-1], AFFINE, "size 9x12x6"),
        (make_volume_mask() * 0.5, AFFINE, "fractions"),
        (make_ct(), AFFINE, "swapped"),
    ],
)
def test_invalid_volume_masks_are_rejected(tmp_path, array, affine, cause):
    with pytest.raises(InputError, match=cause):
        read_mask(write_nifti(tmp_path / "a.nii", array, affine), VOLUME)


def test_cropped_slicer_segmentation_is_padded_to_the_image(tmp_path):
    box = sitk.ReadImage(write_nifti(tmp_path / "a.nii", make_volume_mask()))[2:7, 4:9, 1:5]
    box.SetMetaData("Segment0_ID", "Segment_1")
    sitk.WriteImage(box, tmp_path / "a.seg.nrrd")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.seg.nrrd", VOLUME), make_volume_mask())


def test_find_masks(tmp_path):
    write_files(tmp_path, ["images/a.png"], ["masks/a.nii.gz", "masks/b.png", "masks/.partial-1.png"])
    assert list(find_masks(tmp_path)) == ["a", "b"]
    assert list(find_masks(tmp_path / "masks/b.png")) == ["b"]
    with pytest.raises(InputError, match="does not exist"):
        find_masks(tmp_path / "other")


def test_bright_disc_is_accepted_as_a_mask_only_if_uniform(tmp_path):
    rows, columns = np.ogrid[-30:30, -40:40]
    disc = np.hypot(rows, columns) < 28
    assert np.mean(read_mask(write_image(tmp_path / "a.jpg", disc * np.uint8(255)), PHOTO) == disc) > 0.999
    with pytest.raises(InputError, match="looks like a photo"):
        read_mask(write_image(tmp_path / "b.jpg", np.uint8(disc * (180 + columns))), PHOTO)


def test_real_photos_are_rejected_as_masks(real_data):
    photos = [*real_data.glob("chase_db1/**/*.jpg"), *real_data.glob("hrf/images/*")]
    assert len(photos) > 28
    for path in photos:
        with pytest.raises(InputError, match="looks like a photo"):
            read_mask_scan(path)
