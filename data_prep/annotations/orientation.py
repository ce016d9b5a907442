"""Whether a mask was drawn on a photo's stored pixels, or on the photo as its EXIF orientation displays it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from data_prep.errors import InputError
from data_prep.io.photos import apply_exif_orientation
from data_prep.scan import Scan

_MAX_SIDE_PIXELS = 512
_MIN_Z_SCORE = 4.0
_MIN_SCORE_RATIO = 2.0


@dataclass(frozen=True, kw_only=True)
class _AnnotatedPhoto(Scan):
    """A photo whose ``mask_orientation``, ``displayed`` or ``stored``, is set explicitly."""

    mask_orientation: str


def read_with_orientation[T](read_label: Callable[[Scan], T], mask_orientation: str, photo: Scan) -> T:
    """Call ``read_label`` so that `reorient_mask` uses ``mask_orientation`` instead of estimating it."""
    return read_label(_AnnotatedPhoto(**vars(photo), mask_orientation=mask_orientation))


def reorient_mask(mask: np.ndarray, photo: Scan, path: Path) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return ``mask`` in the orientation of the displayed ``photo``, and a note if it had to be transformed.

    Raises:
        InputError: If both orientations fit the photo's size, and neither clearly fits its content.
    """
    transformed = apply_exif_orientation(mask, photo.exif_orientation)
    if transformed.shape != photo.shape or np.array_equal(mask, transformed):
        return mask, ()
    if isinstance(photo, _AnnotatedPhoto):
        if photo.mask_orientation == "displayed" and mask.shape == photo.shape:
            return mask, ()
    elif mask.shape == photo.shape:
        displayed_score, stored_score = (_compute_alignment(candidate, photo) for candidate in (mask, transformed))
        if displayed_score >= max(_MIN_Z_SCORE, _MIN_SCORE_RATIO * stored_score):
            return mask, ()
        if np.count_nonzero(mask != transformed) < 0.05 * np.count_nonzero(mask):  # Nearly symmetric.
            return mask, ()
        if stored_score < max(_MIN_Z_SCORE, _MIN_SCORE_RATIO * displayed_score):
            raise InputError(
                f"The orientation of {path} is ambiguous: its photo has the EXIF orientation {photo.exif_orientation}, "
                f"and the mask fits the displayed photo (z-score {displayed_score:.1f}) about as well as "
                f"the stored pixels ({stored_score:.1f}). Pass --mask-orientation displayed if the masks were "
                "drawn on the photos as a viewer shows them, or --mask-orientation stored if the tool ignored EXIF."
            )
    return transformed, ("The mask was drawn on the photo's stored pixels, so its EXIF orientation was applied to it.",)


def _compute_alignment(mask: np.ndarray, photo: Scan) -> float:
    """Return the z-score of the correlation between mask and photo edges, relative to that of shifted masks."""
    from scipy import fft, ndimage

    factor = -(-max(mask.shape) // _MAX_SIDE_PIXELS)

    def reduce_plane(plane: np.ndarray) -> np.ndarray:
        return np.array(Image.fromarray(plane.astype(np.float32)).reduce(factor))

    def compute_spectrum(plane: np.ndarray, sigma: float, clip_percentile: float) -> np.ndarray:
        bandpass = ndimage.gaussian_filter(plane, sigma) - ndimage.gaussian_filter(plane, 2 * sigma)
        limit = np.percentile(np.abs(bandpass), clip_percentile) or np.inf
        return fft.rfft2(np.clip(bandpass, -limit, limit))

    foreground = reduce_plane(mask != 0)
    channels = list(map(reduce_plane, photo.channels))
    best_score = 0.0
    for sigma in (0.7, 2.0):
        mask_spectrum = compute_spectrum(foreground, sigma, 100).conj()
        for channel in channels:
            # Clipping keeps one strong edge, such as that of the field of view, from dominating.
            correlation = fft.irfft2(compute_spectrum(channel, sigma, 90) * mask_spectrum, foreground.shape)
            best_score = max(best_score, float(abs(correlation[0, 0]) / max(correlation.std(), 1e-6)))
    return best_score
