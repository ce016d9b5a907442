"""Reading and writing of raster images, in their display orientation."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from isal import isal_zlib
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from data_prep.errors import InputError
from data_prep.io.limits import MAX_PIXELS, check_pixels
from data_prep.io.pages import seek_main_page
from data_prep.io.volumes import SYNTHETIC_MARK
from data_prep.scan import Scan
from data_prep.utils.storage import write_atomically

# Pillow picks among these by content, regardless of the extension.
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "PPM", "GIF", "WEBP", "AVIF")
_HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
# EXIF orientation -> the step along rows and along columns. Orientations 5 to 8 swap the axes first.
_EXIF_STEPS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image at its main page, without decoding it. A decoding error in the block becomes an InputError."""
    try:
        with path.open("rb") as file:
            if file.read(11)[4:] in _HEIC_BRANDS:
                raise InputError(
                    f"{path} is a HEIC photo. Export it as JPEG or PNG first, for instance with `heif-convert`, "
                    "or on an iPhone set Camera > Formats to Most Compatible."
                )
        with Image.open(path, formats=_FORMATS) as image:
            seek_main_page(image, path)
            check_pixels(image.size, path)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is over the limit of {MAX_PIXELS / 1e6:g} megapixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is empty, corrupt or not an image. Save it again as PNG, JPEG or TIFF.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Copy or export it again.") from error


def read_pixels(path: Path) -> tuple[np.ndarray, bool]:
    """Return ``[row, column]`` or ``[row, column, rgb]`` in uint8 or uint16, and whether it is a built-in sample."""
    return _decode_image(path)[:2]


def read_photo(path: Path) -> Scan:
    array, synthetic, orientation = _decode_image(path)
    if array.ndim == 2:
        array = np.repeat(array[..., None], 3, axis=2)
    return Scan(array=array, affine=np.eye(4), modality="photo", synthetic=synthetic, exif_orientation=orientation)


def _decode_image(path: Path) -> tuple[np.ndarray, bool, int]:
    """Return the results of `read_pixels`, and the EXIF orientation that was applied."""
    with open_image(path) as image:
        synthetic = image.info.get("Software") == SYNTHETIC_MARK
        pixels_16_bit = _decode_16_bit_colour(image, path)
        orientation = get_exif_orientation(image)
        if pixels_16_bit is not None:
            return apply_exif_orientation(pixels_16_bit, orientation), synthetic, orientation
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return _convert_to_uint16(np.array(image), path), synthetic, orientation
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        image.info.pop("transparency", None)
        return np.array(image if image.mode == mode else image.convert(mode)), synthetic, orientation


def get_exif_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8. Call it before decoding: Pillow removes a TIFF's tag as it applies it."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in _EXIF_STEPS else 1


def apply_exif_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and mirror stored pixels, ``[row, column, ...]``, into their display orientation."""
    row_step, column_step = _EXIF_STEPS.get(orientation, (1, 1))
    return np.ascontiguousarray((array.swapaxes(0, 1) if 5 <= orientation <= 8 else array)[::row_step, ::column_step])


def _decode_16_bit_colour(image: ImageFile.ImageFile, path: Path) -> np.ndarray | None:
    """Decode 16-bit colour, of which Pillow would keep only the upper 8 bits."""
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return None
    tile = image.tile[0]
    if tile.codec_name == "ppm" and isinstance(tile.args, tuple) and (white := tile.args[-1]) > 255:
        samples = np.fromfile(path, ">u2", image.width * image.height * 3, offset=tile.offset)
        array = (samples.astype(np.uint32) * 65535 // white).astype(np.uint16).reshape(image.height, image.width, 3)
    elif image.format == "PNG" and ";16" in str(tile.args):
        import imagecodecs

        array = imagecodecs.png_decode(path.read_bytes())
    elif image.format == "TIFF" and np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)) == 16:
        import imagecodecs

        array = imagecodecs.tiff_decode(path.read_bytes(), index=image.tell())
        if image.getexif().get(ExifTags.Base.PlanarConfiguration) == 2:
            array = np.moveaxis(array, 0, 2)
    else:
        return None
    return array[..., :3] if array.shape[2] > 2 else array[..., 0]


def _convert_to_uint16(array: np.ndarray, path: Path) -> np.ndarray:
    if array.dtype.kind == "f" and array.max() <= 1:
        array = array * 65535
    elif array.dtype.kind == "f" and array.max() <= 255:
        array = array * 257
    if not (array.min() >= 0 and array.max() <= 65535):
        raise InputError(f"{path} holds values outside 0 to 65535. Save it as an 8-bit or 16-bit image.")
    return (np.rint(array) if array.dtype.kind == "f" else array).astype(np.uint16, copy=False)


def write_png(
    path: Path,
    array: np.ndarray,
    *,
    synthetic: bool = False,
    palette: bytes | None = None,
    text: tuple[str, str] | None = None,
) -> None:
    """Write grey ``[row, column]`` or ``[row, column, rgb]``, in uint8 or uint16, atomically.

    Pillow is slower (benchmarks/png_encoder.py) and writes no 16-bit colour. imagecodecs writes no palette or text.
    """
    if array.dtype not in (np.uint8, np.uint16) or array.shape[2:] not in ((), (3,)):
        raise ValueError(f"Expected a grey or RGB array of uint8 or uint16, got {array.dtype} {array.shape}.")
    height, width = array.shape[:2]
    rows = np.ascontiguousarray(array, array.dtype.newbyteorder(">")).reshape(height, -1).view(np.uint8)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = 2  # PNG's "Up" filter: each row is stored as its difference from the one above.
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    colour_type = 2 if array.ndim == 3 else 3 if palette else 0
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8 * array.itemsize, colour_type, 0, 0, 0),
        b"PLTE": palette,
        b"tEXt": f"Software\0{SYNTHETIC_MARK}".encode() if synthetic else None,
        b"iTXt": "\0\0\0\0\0".join(text).encode() if text else None,
        b"IDAT": isal_zlib.compress(filtered.data, 1),
        b"IEND": b"",
    }
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk_type, content in chunks.items():
            if content is not None:
                checksum = isal_zlib.crc32(content, isal_zlib.crc32(chunk_type))
                file.writelines([struct.pack(">I", len(content)), chunk_type, content, struct.pack(">I", checksum)])
