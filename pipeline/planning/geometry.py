"""The planner's rules for the grid: its spacing, slices or 3D, and one stage or two."""

from typing import Any, NamedTuple

import numpy as np

from data_prep.errors import InputError
from networks.registry import get_network_class
from pipeline.planning.fingerprint import CaseFingerprint

_PIXELS_ACROSS_LABEL = 7
_ALL_PLANES_MIN_SLICES, _ALL_PLANES_MAX_VOXELS = 24, 500_000
# With more voxels than this at the planned spacing, one network cannot both learn the background and see detail.
_MAX_SINGLE_STAGE_VOXELS = 1_000_000
_MIN_3D_SLICES = 16
# A cascade's last stage needs fewer pixels across a label, but must resolve a lesion of 1 mL, which is 12 mm wide.
_CASCADE_PIXELS_ACROSS_LABEL, _MAX_FINE_MM = 4, 3.0
# That stage's time per scan grows with the voxels of the labels.
_MAX_LABEL_VOXELS = 300_000
_COARSE_VOXELS, _MAX_COARSE_MM = 600_000, 6.0
_MAX_PLANAR_LEVELS = 3


class Geometry(NamedTuple):
    """The ``settings`` of the grid, and what the later rules need of the data.

    Attributes:
        extent: The median scan's, along the grid's axes.
        coarse_spacing: The spacing for a cascade's first stage.
        thinnest_label: The index of the label that the spacing is chosen for.
    """

    settings: dict[str, Any]
    extent: np.ndarray
    coarse_spacing: list[float]
    thinnest_label: int


def choose_geometry(cases: list[CaseFingerprint], compute_ratio: float, overrides: dict[str, Any]) -> Geometry:
    """Choose ``spacing``, ``cascade``, ``spatial_dims``, ``planar_levels`` and ``all_planes``."""
    has_millimetres = overrides["modality"] in ("ct", "mr") and any(case.has_spacing for case in cases)
    extent = np.median([np.multiply(case.shape, case.spacing) for case in cases], axis=0)
    native = np.median([case.spacing for case in cases], axis=0)

    def get_spacing(label_pixel: float) -> list[float]:
        requested = overrides.get("spacing", max(native[1:].mean(), label_pixel))
        if isinstance(requested, int | float):
            return [max(native[0], requested), requested, requested]
        return list(native) if requested == "native" else requested

    # The thinnest label needs only so many pixels across. Coarser pixels give more context and more steps.
    detail = compute_ratio**0.1
    thicknesses = _compute_thicknesses(cases, overrides["labels"], 0.5)
    label_pixel = min(thicknesses) / (_PIXELS_ACROSS_LABEL * detail)
    spacing = get_spacing(label_pixel)
    # Large lesions in the training cases do not rule out small ones.
    shape = extent / get_spacing(min(label_pixel, _MAX_FINE_MM))
    is_whole_scan = has_millimetres and shape[0] >= _MIN_3D_SLICES and np.prod(shape) > _MAX_SINGLE_STAGE_VOXELS
    cascade = overrides.get("cascade", bool(is_whole_scan and not overrides.get("all_planes")))
    if "coarse_stage" in overrides:  # From a parent model or another fold.
        cascade = bool(overrides["coarse_stage"])
        if overrides.get("cascade", cascade) != cascade:
            raise InputError(
                f"--cascade must be {str(cascade).lower()}, as in the --init_from model or the other folds."
            )
    if cascade:
        thickness = min(_compute_thicknesses(cases, overrides["labels"], 0.25))
        voxel_mm3 = 1000 * np.median([case.statistics.get("foreground_ml", 0) for case in cases]) / _MAX_LABEL_VOXELS
        min_pixel_size = min(np.cbrt(voxel_mm3), np.sqrt(voxel_mm3 / native[0]))
        fine_pixel = max(thickness / _CASCADE_PIXELS_ACROSS_LABEL, min_pixel_size)
        spacing = get_spacing(min(_MAX_FINE_MM, fine_pixel) / detail)
    spatial_dims = _choose_spatial_dims(overrides, prefers_3d=bool(is_whole_scan))

    # Other planes need many thin slices. A sagittal slice hardly shows its side, which several labels may differ by.
    # In a scan far larger than its labels, they triple the background to learn, and cause false positives.
    is_scalar = isinstance(overrides.get("spacing", 0), int | float)
    is_isotropic = max(spacing) <= min(spacing) * (2 if is_scalar else 1.25)
    is_deep = extent[0] / spacing[1] >= _ALL_PLANES_MIN_SLICES
    is_small = np.prod(extent / spacing[1]) <= _ALL_PLANES_MAX_VOXELS * compute_ratio**0.3
    is_single_2d = spatial_dims == 2 and not cascade
    suits_all_planes = has_millimetres and is_isotropic and is_deep and is_small and len(overrides["labels"]) == 1
    if all_planes := overrides.get("all_planes", bool(suits_all_planes and is_single_2d)):
        spacing = [spacing[1]] * 3 if is_scalar else spacing
    for option, is_set in {"all_planes": all_planes, "cascade": cascade, "spatial_dims 3": spatial_dims == 3}.items():
        if is_set and not has_millimetres:
            raise InputError(f"--{option} needs CT or MR, whose slices are a known distance apart.")
    if all_planes and not is_single_2d:
        raise InputError("--all_planes needs --spatial_dims 2 and --cascade false.")

    planar_levels = 0
    if spatial_dims == 3 and get_network_class(overrides["architecture"]).supports_planar_levels:
        octaves = int(np.clip(round(np.log2(spacing[0] / spacing[1])), 0, _MAX_PLANAR_LEVELS))
        planar_levels = overrides.get("planar_levels", octaves)
    coarse_step = max(2 * spacing[1], min(_MAX_COARSE_MM, np.cbrt(np.prod(extent) / _COARSE_VOXELS)))
    settings = {
        "spacing": _round_spacing([spacing[0] if has_millimetres else 1, *spacing[1:]]),
        "cascade": cascade,
        "spatial_dims": spatial_dims,
        "planar_levels": planar_levels,
        "all_planes": all_planes,
    }
    return Geometry(
        settings, extent, _round_spacing(np.maximum(spacing, coarse_step).tolist()), int(np.argmin(thicknesses))
    )


def _choose_spatial_dims(overrides: dict[str, Any], *, prefers_3d: bool) -> int:
    """``--context``, ``--all_planes`` and a patch of two values imply slices, and one of three values a volume."""
    architecture, patch_size = overrides["architecture"], overrides.get("patch_size")
    patch_dims = len(patch_size) if isinstance(patch_size, list) else None
    supports_3d = get_network_class(architecture).supports_3d
    is_3d = prefers_3d and supports_3d and not overrides.keys() & {"context", "all_planes"}
    spatial_dims = overrides.get("spatial_dims", patch_dims or (3 if is_3d else 2))
    if spatial_dims == 3 and not supports_3d:
        raise InputError(f"{architecture} is a 2D network. Omit --spatial_dims 3, or name another --architecture.")
    if spatial_dims == 3 and overrides.get("context"):
        raise InputError("--context needs --spatial_dims 2: a 3D network sees the neighbouring slices already.")
    if patch_dims not in (None, spatial_dims):
        raise InputError(f"--patch_size has {patch_dims} values, but --spatial_dims is {spatial_dims}.")
    return spatial_dims


def _round_spacing(spacing: list[float]) -> list[float]:
    return [round(float(step), 4) for step in spacing]


def _compute_thicknesses(cases: list[CaseFingerprint], labels: list[str], quantile: float) -> list[float]:
    """Each label's ``quantile`` of the thickness over the cases."""
    quantiles = []
    for index, label in enumerate(labels):
        if not (thicknesses := [thickness for case in cases if (thickness := case.thickness[index])]):
            raise InputError(f"No training or validation case holds any voxel of the label {label!r}.")
        quantiles.append(float(np.quantile(thicknesses, quantile)))
    return quantiles
