import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from data_prep.annotations.mask_files import write_mask
from data_prep.errors import InputError
from data_prep.images import read_scan
from data_prep.io.photos import write_png
from tests.data_prep.factories import make_photo, write_image

RGB_16_BIT = np.random.default_rng(0).integers(0, 4096, (24, 32, 3), dtype=np.uint16)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "BMP", "PPM", "GIF", "JPEG"])
def test_formats_are_detected_by_content(tmp_path, kind):
    path = write_image(tmp_path / "eye.PnG", make_photo(), format=kind)
    np.testing.assert_array_equal(read_scan(path).array, Image.open(path).convert("RGB"))


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "F"])
def test_modes_give_the_same_image(tmp_path, mode):
    grey = Image.fromarray(make_photo()[..., 0])
    array = read_scan(write_image(tmp_path / "a.tif", grey.convert(mode))).array
    np.testing.assert_allclose(array / np.iinfo(array.dtype).max, np.array(grey.convert("RGB")) / 255)


def test_sixteen_bits_are_kept(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(RGB_16_BIT))
    (tmp_path / "a.ppm").write_bytes(b"P6 32 24 65535\n" + RGB_16_BIT.astype(">u2").tobytes())
    tifffile.imwrite(tmp_path / "a.tif", RGB_16_BIT, photometric="rgb", compression="lzw")
    tifffile.imwrite(tmp_path / "b.tif", np.moveaxis(RGB_16_BIT, 2, 0), photometric="rgb", planarconfig="separate")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_scan(path).array, RGB_16_BIT, err_msg=path.name)
    np.testing.assert_array_equal(
        read_scan(write_image(tmp_path / "grey.png", RGB_16_BIT[..., 0])).array[..., 2], RGB_16_BIT[..., 0]
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    expected = np.array(ImageOps.exif_transpose(Image.open(write_image(tmp_path / "a.png", make_photo(), exif=exif))))
    write_image(tmp_path / "a.tif", make_photo(), exif=exif)
    tifffile.imwrite(tmp_path / "deep.tif", make_photo().astype(np.uint16), extratags=[(274, "H", 1, orientation)])
    for name in ("a.png", "a.tif", "deep.tif"):
        np.testing.assert_array_equal(read_scan(tmp_path / name).array, expected, err_msg=name)
        assert read_scan(tmp_path / name).exif_orientation == orientation
    scan = read_scan(write_image(tmp_path / "a.jpg", make_photo(), exif=exif))
    mask = Image.open(write_mask(tmp_path / "mask", np.ones(scan.shape, np.uint8), scan))
    assert mask.size == expected.shape[1::-1]
    assert mask.getextrema() == (255, 255)


@pytest.mark.parametrize("array", [make_photo(), make_photo()[::-1, :, 0], RGB_16_BIT, RGB_16_BIT[..., 0].T])
def test_libpng_reads_what_is_written(tmp_path, array):
    write_png(tmp_path / "a.png", array, synthetic=True)
    np.testing.assert_array_equal(imagecodecs.png_decode((tmp_path / "a.png").read_bytes()), array)
    assert read_scan(tmp_path / "a.png").synthetic


def test_errors_name_the_file_and_the_cause(tmp_path):
    png_bytes = write_image(tmp_path / "whole.png", make_photo()).read_bytes()
    size = b"IHDR" + struct.pack(">II", 13_000, 10_000) + png_bytes[24:29]
    write_image(tmp_path / "pages.tif", make_photo(), save_all=True, append_images=[Image.fromarray(make_photo(1))])
    contents = {
        "phone.jpg": (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        "short.png": (png_bytes[:300], "truncated"),
        "empty.png": (b"", "empty"),
        "huge.png": (png_bytes[:12] + size + struct.pack(">I", zlib.crc32(size)) + png_bytes[33:], "over the limit"),
        "pages.tif": ((tmp_path / "pages.tif").read_bytes(), "several images"),
    }
    for name, (content, cause) in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"{name} .*{cause}"):
            read_scan(tmp_path / name)


def test_fifty_megapixels(tmp_path):
    scan = read_scan(write_image(tmp_path / "large.bmp", Image.new("L", (8700, 5800), 7)))
    assert scan.shape == (5800, 8700)


def write_pages(path, pages, subfile_types):
    with tifffile.TiffWriter(path) as writer:
        for page, subfile_type in zip(pages, subfile_types, strict=True):
            writer.write(page, photometric="rgb", subfiletype=subfile_type, metadata=None)
    return path


def make_gradient(width, height, seed=0):
    return np.array(Image.fromarray(make_photo(seed, (6, 8, 3))).resize((width, height)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    ("widths", "subfile_types"),
    [((40, 160), (1, 0)), ((40, 160), (0, 0)), ((160, 80, 40), (0, 1, 1)), ((80, 160, 120), (0, 0, 0))],
)
def test_the_full_resolution_page_of_a_tiff_is_read(tmp_path, dtype, widths, subfile_types):
    pages = [make_gradient(width, width * 3 // 4) for width in widths]
    expected = pages[widths.index(160)] = pages[widths.index(160)].astype(dtype) * (np.iinfo(dtype).max // 255)
    np.testing.assert_array_equal(read_scan(write_pages(tmp_path / "a.tif", pages, subfile_types)).array, expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("widths", [(160, 160), (160, 40, 160), (40, 160, 160), (160, 120), (80, 160)])
def test_a_tiff_with_different_images_is_rejected(tmp_path, dtype, widths):
    pages = [make_gradient(width, width * 3 // 4, seed).astype(dtype) for seed, width in enumerate(widths)]
    with pytest.raises(InputError, match=rf"a\.tif holds several images \({len(widths)} pages"):
        read_scan(write_pages(tmp_path / "a.tif", pages, [0] * len(pages)))


def test_the_thumbnail_of_a_photo_in_a_subifd_is_not_read(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(make_gradient(40, 30), subfiletype=1, subifds=1)
        writer.write(make_gradient(160, 120))
    with pytest.raises(InputError, match="only a thumbnail"):
        read_scan(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "avif"])
def test_an_animation_is_rejected(tmp_path, suffix):
    path = write_image(
        tmp_path / f"a.{suffix}", make_photo(), save_all=True, append_images=[Image.fromarray(make_photo(1))]
    )
    with pytest.raises(InputError, match="2 pages or frames"):
        read_scan(path)


def test_an_mpo_is_its_primary_image(tmp_path):
    primary, gain_map = make_gradient(64, 48), Image.fromarray(make_gradient(64, 48, 1))
    path = write_image(tmp_path / "a.jpg", primary, format="MPO", save_all=True, append_images=[gain_map], quality=95)
    assert np.abs(read_scan(path).array - primary.astype(int)).mean() < 5
