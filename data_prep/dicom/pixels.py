"""Decoding and rescaling of pixel data. Headers are not parsed again: ``PixelLayout`` has the offsets."""

import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby, islice

import numpy as np
from pydicom import dcmread, uid
from pydicom.encaps import generate_frames

from data_prep.dicom.headers import EXPORT_AGAIN, PixelLayout, Slice
from data_prep.errors import InputError

AIR = -1024
# Scanners fill the corners with -1500, -2000, -2048 or -3024, often without declaring it. All tissue is far above.
_UNDECLARED_PADDING = -1500
# A declared padding value in this range of HU is an export error: applying it would replace tissue with air.
_TISSUE_RANGE = (-1000, 2000)

DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
# The imagecodecs function for each transfer syntax. All of them release the GIL.
_CODECS: dict[str, str] = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
}


def can_decode(pixels: PixelLayout) -> bool:
    return not pixels.encapsulated or pixels.syntax in (*_CODECS, uid.RLELossless, DEFLATED_FRAMES)


def inflate_frame(data: bytes, byte_count: int) -> bytes:
    """Decode up to ``byte_count`` bytes of a frame in Deflated Image Frame Compression (PS3.5, A.4.13)."""
    return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, byte_count)


def decompress_frame(data: bytes, syntax: str) -> np.ndarray:
    """Decode a JPEG, JPEG-LS or JPEG 2000 frame."""
    import imagecodecs

    # JPEG decoders fill in a stream that stops early. Each of these formats ends with the same marker.
    if b"\xff\xd9" not in data[len(data) // 2 :]:
        raise ValueError("The frame has no end-of-image marker.")
    return getattr(imagecodecs, _CODECS[syntax])(data)


def read_volume(slices: Sequence[Slice], *, is_ct: bool) -> np.ndarray:
    """Rescale each slice by its own tags into ``[slice, row, column]``: int16 if that is lossless, else float32."""
    if all(float(term).is_integer() for image in slices for term in image.rescale or ()):
        with suppress(OverflowError):
            return _read_as_dtype(np.int16, slices, is_ct)
    return _read_as_dtype(np.float32, slices, is_ct)


def has_same_pixels(first: Slice, second: Slice) -> bool:
    """Whether two slices have equal pixels. Decodes them only if their transfer syntaxes differ."""
    if first.rescale != second.rescale:
        return False
    (first_data,), (second_data,) = _read_frame_bytes([first]), _read_frame_bytes([second])
    if first.pixels.syntax == second.pixels.syntax:
        return first_data == second_data
    return np.array_equal(_decode_frame(first_data, first), _decode_frame(second_data, second))


def _read_as_dtype(dtype: type, slices: Sequence[Slice], is_ct: bool) -> np.ndarray:
    volume: np.ndarray = np.empty((len(slices), slices[0].pixels.rows, slices[0].pixels.columns), dtype)
    slice_indices = {image: index for index, image in enumerate(slices)}

    def decode_batch(batch: list[Slice]) -> None:
        for image, data in zip(batch, _read_frame_bytes(batch), strict=True):
            _rescale_frame(_decode_frame(data, image), image, is_ct, out=volume[slice_indices[image]])

    worker_count = min(8, os.process_cpu_count() or 1)
    # A batch is a run of one file's frames, so that a multi-frame file is opened once per thread.
    in_file_order = sorted(slices, key=lambda image: (id(image.header), image.frame))
    files = [list(frames) for _, frames in groupby(in_file_order, key=lambda image: image.header)]
    batches = [frames[index::worker_count] for frames in files for index in range(min(worker_count, len(frames)))]
    with ThreadPoolExecutor(worker_count) as pool:
        list(pool.map(decode_batch, batches))  # The first error cancels what has not started.
    return volume


def _read_frame_bytes(frames: list[Slice]) -> Iterator[bytes]:
    """Yield the encoded bytes of ``frames`` of one file, which must be in ascending order."""
    path, pixels = frames[0].path, frames[0].pixels
    frame_bytes = pixels.rows * pixels.columns * pixels.bits_allocated // 8
    try:
        if pixels.syntax == uid.DeflatedExplicitVRLittleEndian:
            data = dcmread(path, force=True).PixelData
            yield from (data[image.frame * frame_bytes : (image.frame + 1) * frame_bytes] for image in frames)
            return
        with path.open("rb") as file:
            if pixels.encapsulated:
                file.seek(pixels.offset)
                encoded, next_frame = generate_frames(file, number_of_frames=pixels.frames), 0
                for image in frames:
                    yield next(islice(encoded, image.frame - next_frame, None))
                    next_frame = image.frame + 1
            else:
                for image in frames:
                    file.seek(pixels.offset + image.frame * frame_bytes)
                    yield file.read(frame_bytes)
    except Exception:
        raise InputError(f"{path} is corrupt or missing: its pixel data cannot be read. {EXPORT_AGAIN}.") from None


def _decode_frame(data: bytes, image: Slice) -> np.ndarray:
    pixels = image.pixels
    byte_order = ">" if pixels.syntax == uid.ExplicitVRBigEndian else "<"
    dtype = np.dtype(f"{byte_order}{'i' if pixels.signed else 'u'}{pixels.bits_allocated // 8}")
    try:
        stored = _decode_encapsulated(data, pixels, dtype) if pixels.encapsulated else np.frombuffer(data, dtype)
        return stored.reshape(pixels.rows, pixels.columns)
    except RuntimeError, ValueError, zlib.error:
        raise InputError(f"{image.path} is corrupt: its pixel data cannot be decoded. {EXPORT_AGAIN}.") from None


def _decode_encapsulated(data: bytes, pixels: PixelLayout, dtype: np.dtype) -> np.ndarray:
    import imagecodecs

    if pixels.syntax == uid.RLELossless:
        return np.frombuffer(imagecodecs.dicomrle_decode(data, dtype), dtype)
    if pixels.syntax == DEFLATED_FRAMES:
        return np.frombuffer(inflate_frame(data, pixels.rows * pixels.columns * dtype.itemsize), dtype)
    decoded = decompress_frame(data, pixels.syntax)
    if decoded.shape != (pixels.rows, pixels.columns):
        raise ValueError("The decoded size differs from Rows and Columns.")
    return decoded.view(dtype) if decoded.itemsize == dtype.itemsize else decoded.astype(dtype)


def _rescale_frame(stored: np.ndarray, image: Slice, is_ct: bool, *, out: np.ndarray) -> None:
    pixels = image.pixels
    slope, intercept = image.rescale or (1.0, 0.0)
    low, high = int(stored.min()), int(stored.max())
    padding = _find_declared_padding(stored, low, high, image, is_ct)

    # Unused high bits may hold an overlay, or lack the sign: JPEG has none (PS3.5, section 8.1.1).
    value_limit = 1 << (pixels.bits_stored - pixels.signed)
    if high >= value_limit or low < -value_limit:
        unused_bits = pixels.bits_allocated - pixels.bits_stored
        stored = (stored << unused_bits) >> unused_bits
        low, high = int(stored.min()), int(stored.max())
        padding = _merge_masks(padding, _find_declared_padding(stored, low, high, image, is_ct))

    low_value, high_value = sorted((low * slope + intercept, high * slope + intercept))
    if out.dtype == np.int16 and slope == 1 and low_value >= -32768 and high_value <= 32767:
        # The result fits, so intermediate overflow is harmless.
        np.add(stored, np.int64(intercept).astype(np.int16), out=out, dtype=np.int16, casting="unsafe")
        _fill_padding(out, padding, is_ct, low_value)
        return
    values = stored * slope + intercept
    _fill_padding(values, padding, is_ct, low_value)
    if out.dtype == np.int16 and (values.min() < -32768 or values.max() > 32767):
        raise OverflowError("A rescaled value does not fit into int16.")
    out[...] = values


def _find_declared_padding(stored: np.ndarray, low: int, high: int, image: Slice, is_ct: bool) -> np.ndarray | None:
    bounds = image.pixels.padding
    slope, intercept = image.rescale or (1.0, 0.0)
    if bounds is None or low > bounds[1] or high < bounds[0]:
        return None
    if is_ct and all(_TISSUE_RANGE[0] < bound * slope + intercept < _TISSUE_RANGE[1] for bound in bounds):
        return None
    return (stored >= bounds[0]) & (stored <= bounds[1])


def _merge_masks(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    return second if first is None else first if second is None else first | second


def _fill_padding(values: np.ndarray, padding: np.ndarray | None, is_ct: bool, minimum: float) -> None:
    if is_ct and minimum <= _UNDECLARED_PADDING:
        padding = _merge_masks(padding, values <= _UNDECLARED_PADDING)
    if padding is not None:
        np.copyto(values, AIR if is_ct else 0, where=padding)
