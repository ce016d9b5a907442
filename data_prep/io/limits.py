"""The limits on the size and spacing of an input. Each is checked from the header, before memory is allocated."""

import math
from collections.abc import Sequence
from pathlib import Path

from data_prep.errors import InputError

MAX_VOXELS = 4096 * 512 * 512
MAX_PIXELS = 120_000_000
MAX_AXIS_LENGTH = 16_384
# In millimetres. Sparse high-resolution CT has slice gaps of 40 mm, and no scanner covers 3 m.
_MAX_SPACING, _MAX_FINEST_SPACING, _MAX_EXTENT = 50, 12, 3000
# Micro-CT reaches the spacing of a clinical scan in metres, but its field of view is then wider than a patient's 0.7.
_MAX_SPACING_IN_METRES, _MIN_FIELD_OF_VIEW = 0.0041, 0.8
_MAX_ANISOTROPY = 120


def check_voxels(shape: tuple[int, ...], path: Path) -> None:
    prefix = f"{path} has {'x'.join(map(str, shape))} voxels, over the limit of"
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"{prefix} {MAX_VOXELS // 512**2} slices of 512x512. Crop it or resample it.")
    if max(shape) > MAX_AXIS_LENGTH:
        raise InputError(f"{prefix} {MAX_AXIS_LENGTH} along one axis. Check the dimensions in its header, or crop it.")


def check_spacing(shape: Sequence[int], spacing: Sequence[float], path: Path | str) -> None:
    """Reject a voxel ``spacing``, in millimetres along the three axes of ``shape``, that no CT or MR scanner has."""
    extents = [size * step for size, step in zip(shape, spacing, strict=True)]
    finest, coarsest, field_of_view = min(spacing), max(spacing), sorted(extents)[1]
    # The spacing along an axis of length 1 is often a default or a slab thickness.
    steps = [step for size, step in zip(shape, spacing, strict=True) if size > 1] or [finest]
    if not all(0 < step < math.inf for step in spacing):
        problem = "each value must be above 0"
    elif max(extents) > _MAX_EXTENT or max(steps) > _MAX_SPACING or finest > _MAX_FINEST_SPACING:
        problem = (
            f"its extent is {max(extents):.5g} mm. Expected are an extent of up to {_MAX_EXTENT} mm, pixels of up to "
            f"{_MAX_FINEST_SPACING} mm and slice gaps of up to {_MAX_SPACING} mm, so the values may be in micrometres"
        )
    elif finest < _MAX_SPACING_IN_METRES and field_of_view < _MIN_FIELD_OF_VIEW:
        problem = (
            f"its field of view is {field_of_view:.3g} mm. Expected is at least {_MIN_FIELD_OF_VIEW} mm, "
            "so the values may be in metres"
        )
    elif max(steps) > _MAX_ANISOTROPY * min(steps):
        problem = (
            f"the values differ by a factor of {coarsest / finest:.0f}. Expected is at most {_MAX_ANISOTROPY}, "
            "so they may be in different units"
        )
    else:
        return
    raise InputError(
        f"{path} has an implausible voxel spacing of {' x '.join(f'{step:.4g}' for step in spacing)} mm: {problem}. "
        "Correct the spacing or its unit in the header."
    )


def check_pixels(size: tuple[int, int], path: Path) -> None:
    if math.prod(size) > MAX_PIXELS:
        raise InputError(
            f"{path} has {size[0]}x{size[1]} pixels, over the limit of {MAX_PIXELS / 1e6:g} megapixels. Scale it down."
        )
