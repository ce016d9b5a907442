"""A perceptual hash that is invariant to compression, intensity scaling, resampling, mirroring and rotation.

The hash is the band-pass filtered thumbnail, reduced to -1, 0 or 1 per element. The low frequencies, which all images
of one anatomy share, are removed. Two hashes are compared by their cosine similarity.
"""

import base64
import zlib
from collections.abc import Iterator, Sequence
from itertools import batched, permutations, product

import numpy as np
from PIL import Image, ImageOps

from data_prep.scan import Scan

# By the number of spatial dimensions. Sigmas are in thumbnail elements.
_HASH_SHAPES = {2: (64, 64), 3: (32, 32, 32)}
_BAND_SIGMAS = {2: (0.8, 1.6), 3: (0.6, 1.0)}
# Volumes have no dead band: the sign of their weak responses is what separates scans of near-identical anatomy.
_DEAD_BANDS = {2: 0.25, 3: 0.0}  # Responses below this fraction of the median response become 0.
_MIN_THRESHOLD, _BASELINE_WEIGHT, _MAX_THRESHOLD = 0.6, 0.5, 0.8
_PHOTO_SIZE, _VOLUME_SIZE = 256, 128  # Larger sources are reduced to about this size per axis first.
_BORDER_LEVEL = 0.12  # Photo borders darker than this fraction of the 90th percentile are cropped.
_MARGIN = 2  # Thumbnail elements at each edge of a photo that are dropped, since rotation blends the border into them.
_ANGLE_STEP = 2  # Degrees.


def compute_image_hash(scan: Scan) -> str:
    """The hash of ``scan`` as ASCII text."""
    return base64.b64encode(zlib.compress(_quantize_response(next(_generate_thumbnails(scan))).tobytes())).decode()


def compute_similarities(scan: Scan, hashes: Sequence[str]) -> np.ndarray:
    """The similarity of ``scan`` to each of ``hashes``, from 0 to 1, in the orientation that matches best.

    The hashes must be of images with as many spatial dimensions as ``scan``.
    """
    responses = map(_quantize_response, _generate_thumbnails(scan))
    orientations = [array for response in responses for array in _generate_orientations(response)]
    variants, similarities = _to_unit_vectors(orientations), []
    for batch in batched(hashes, 256, strict=False):
        decoded = [np.frombuffer(zlib.decompress(base64.b64decode(text)), np.int8) for text in batch]
        similarities.extend(np.abs(_to_unit_vectors(decoded) @ variants.T).max(axis=1))
    return np.array(similarities)


def select_matches(similarities: np.ndarray) -> np.ndarray:
    """Which of one image's ``similarities`` to a set of images indicate a copy.

    The threshold rises with their upper quartile, since distinct images of a uniform set share much of their hash.
    """
    baseline = np.quantile(similarities, 0.75, method="lower") if similarities.size else 0
    return similarities >= min(_MIN_THRESHOLD + _BASELINE_WEIGHT * baseline, _MAX_THRESHOLD)


def _generate_thumbnails(scan: Scan) -> Iterator[np.ndarray]:
    """The thumbnail of ``scan`` and then, for a photo, those of its rotations by less than 90 degrees."""
    if scan.spatial_dims == 3:
        strides = tuple(slice(step // 2, None, step) for step in (max(1, size // _VOLUME_SIZE) for size in scan.shape))
        volume = np.nan_to_num(scan.array[strides].astype(np.float32), posinf=0, neginf=0)
        yield _resize_by_area(volume.clip(min=-1024) if scan.modality == "ct" else volume)
        return
    stride = max(1, max(scan.shape) // (4 * _PHOTO_SIZE))
    photo = Image.fromarray(scan.array[stride // 2 :: stride, stride // 2 :: stride] @ np.float32([0.3, 0.59, 0.11]))
    photo = ImageOps.contain(photo, (_PHOTO_SIZE, _PHOTO_SIZE), Image.Resampling.BILINEAR)
    border_level = _BORDER_LEVEL * np.percentile(np.asarray(photo), 90)
    for angle in range(0, 90, _ANGLE_STEP):
        rotated = photo.rotate(angle, Image.Resampling.BILINEAR, expand=True)
        content_box = Image.fromarray(np.asarray(rotated) > border_level).getbbox()
        padded_shape = [size + 2 * _MARGIN for size in _HASH_SHAPES[2]]
        thumbnail = np.asarray(rotated.resize(padded_shape, Image.Resampling.BILINEAR, box=content_box))
        yield thumbnail[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]


def _resize_by_area(volume: np.ndarray) -> np.ndarray:
    for size in _HASH_SHAPES[3]:  # Each pass resizes the first axis and moves it to the end.
        edges = np.linspace(0, len(volume), size + 1)
        weights = np.diff((edges - np.arange(len(volume))[:, None]).clip(0, 1)).astype(np.float32)
        volume = np.tensordot(volume, weights, (0, 0))
    return volume


def _quantize_response(thumbnail: np.ndarray) -> np.ndarray:
    from scipy.ndimage import gaussian_filter

    fine, coarse = (gaussian_filter(thumbnail, sigma) for sigma in _BAND_SIGMAS[thumbnail.ndim])
    response = fine - coarse
    magnitude = np.abs(response)
    dead_band = max(_DEAD_BANDS[thumbnail.ndim] * float(np.median(magnitude)), 1e-5 * float(np.abs(thumbnail).max()))
    return (np.sign(response) * (magnitude > dead_band)).astype(np.int8)


def _generate_orientations(array: np.ndarray) -> Iterator[np.ndarray]:
    """``array`` with every order and direction of its axes."""
    for order, steps in product(permutations(range(array.ndim)), product((1, -1), repeat=array.ndim)):
        yield array.transpose(order)[tuple(slice(None, None, step) for step in steps)]


def _to_unit_vectors(arrays: Sequence[np.ndarray]) -> np.ndarray:
    vectors = np.array([array.ravel() for array in arrays], np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1)
