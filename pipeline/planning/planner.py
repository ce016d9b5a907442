"""The rules from the data and the budget to a plan. ``docs/training.md`` gives them in words."""

import math
from typing import Any, NamedTuple

import numpy as np

import networks
from data_prep.errors import InputError
from networks.cost import flops_per_pixel
from networks.registry import get_network_class
from pipeline.model.plan import Plan, Task, get_task
from pipeline.planning.fingerprint import CaseFingerprint
from pipeline.planning.geometry import Geometry, choose_geometry

# The operations of four minutes on two cores. Each setting grows with a power of the budget's ratio to this.
_REFERENCE_FLOP = 15e12
_MAX_PATCH_SIDE = 512
_MIN_WINDOW_MARGIN_HU, _MIN_CASCADE_MARGIN_HU = 100, 150
_WIDTHS = (8, 16, 24, 32, 48, 64)


class _Defaults(NamedTuple):
    """The settings of a task at the reference budget."""

    patch_side: int
    pixels_per_step: int
    flops_per_pixel: float
    learning_rate: float
    tile_size: int
    context: int = 0
    flatten_shading: bool = False
    depth_fraction: float = 1.0  # A 3D patch's length across the slices over that within them, in millimetres.


# By task and spatial dimensions.
_DEFAULTS: dict[tuple[Task, int], _Defaults] = {
    ("lesions", 2): _Defaults(64, 20_000, 320e3, learning_rate=1e-2, tile_size=256, context=2),
    ("lesions", 3): _Defaults(32, 12_000, 120e3, learning_rate=1.8e-2, tile_size=80, depth_fraction=0.4),
    ("vessels", 2): _Defaults(112, 140_000, 50e3, learning_rate=2e-2, tile_size=512, flatten_shading=True),
}
_COARSE = _Defaults(28, 45_000, 0, learning_rate=2e-2, tile_size=128)
_COARSE_WIDTHS, _WIDE_COARSE_RATIO, _COARSE_FOREGROUND_SHARE = (8, 16), 10, 0.7
# From this budget on, the first stage fits its training cases far better than others, and the last would just copy it.
_OVERFITTING_RATIO = 5


def choose_settings(cases: list[CaseFingerprint], *, flop: float, **overrides: Any) -> Plan:
    """Choose every setting that is not in ``overrides``. Later rules build on earlier settings, whoever chose them."""
    compute_ratio, task = max(1, flop / _REFERENCE_FLOP), get_task(overrides["modality"])
    geometry = choose_geometry(cases, compute_ratio, overrides)
    settings = overrides | geometry.settings
    defaults = _DEFAULTS[task, settings["spatial_dims"]]
    patch_size = _choose_patch_size(settings, geometry.extent, defaults, compute_ratio)
    pixels_per_step = defaults.pixels_per_step * compute_ratio**0.25
    planned = {
        "window": _choose_window(cases, geometry) if settings["modality"] == "ct" else None,
        "flatten_shading": defaults.flatten_shading,
        "context": defaults.context,
        "tile_size": max(defaults.tile_size, *patch_size),
        "batch_size": int(np.clip(round(pixels_per_step / np.prod(patch_size)), 2, 64)),
        "learning_rate": defaults.learning_rate / compute_ratio**0.15,
        "foreground_share": 0.5,
        "dice_weight": 1.0,
        "deep_supervision": True,
        "width": _WIDTHS[0],
    }
    settings = planned | settings | {"patch_size": patch_size}
    if settings.pop("cascade") and "coarse_stage" not in settings:
        settings["coarse_stage"] = _choose_coarse_stage(settings, geometry, compute_ratio)
    if settings.get("coarse_stage") and compute_ratio > _OVERFITTING_RATIO:
        settings.setdefault("prior_shift", min(settings["coarse_stage"]["spacing"]))
    plan = Plan.from_settings(settings)
    if (plan.task == "vessels" and plan.stage.context) or (plan.channel.window and plan.modality != "ct"):
        raise InputError("--context needs a volume, and --hu_range needs CT.")
    return plan if "width" in overrides else _widen_network(plan, defaults.flops_per_pixel * compute_ratio**0.3)


def _choose_patch_size(
    settings: dict[str, Any], extent: np.ndarray, defaults: _Defaults, compute_ratio: float
) -> list[int]:
    """It grows with the budget, but is no larger than the median image."""
    dims, spacing = settings["spatial_dims"], np.array(settings["spacing"])
    multiples = get_network_class(settings["architecture"]).get_size_multiples(dims, settings["planar_levels"])
    side = min(_MAX_PATCH_SIDE, defaults.patch_side * compute_ratio**0.12)
    sides = np.minimum([side * defaults.depth_fraction * spacing[1] / spacing[0], side, side], extent / spacing)
    size = settings.get("patch_size", np.round(sides[-dims:] / multiples) * multiples)
    multiple_counts = np.maximum([1, 2, 2][-dims:], np.ceil(np.divide(size, multiples)))
    return [int(length) for length in multiple_counts * multiples]


def _choose_coarse_stage(settings: dict[str, Any], geometry: Geometry, compute_ratio: float) -> dict[str, Any]:
    stage = {"architecture": "light_unet", "spatial_dims": 3, "planar_levels": 0, "spacing": geometry.coarse_spacing}
    patch_size = _choose_patch_size(stage, geometry.extent, _COARSE, compute_ratio)
    return stage | {
        "axes": settings["axes"],
        "context": _COARSE.context,
        "width": _COARSE_WIDTHS[compute_ratio > _WIDE_COARSE_RATIO],
        "patch_size": patch_size,
        "tile_size": _COARSE.tile_size,
        "batch_size": max(2, round(_COARSE.pixels_per_step * compute_ratio**0.25 / math.prod(patch_size))),
        "learning_rate": _COARSE.learning_rate / compute_ratio**0.15,
        "foreground_share": _COARSE_FOREGROUND_SHARE,
        "dice_weight": 1.0,
        "deep_supervision": True,
    }


def _choose_window(cases: list[CaseFingerprint], geometry: Geometry) -> list[float]:
    """The labelled tissue's HU, widened by half its range on either side so that its surroundings stay visible.

    In a cascade that is the bulk of the thinnest label: a little gas in it would cost most of the contrast.
    """
    is_cascade = geometry.settings["cascade"]
    case_ranges = (case.label_ranges[geometry.thinnest_label] if is_cascade else case.foreground for case in cases)
    ranges = np.array([limits for limits in case_ranges if limits])
    low, high = np.percentile(ranges[:, 0], 25), np.percentile(ranges[:, 1], 75)
    margin = max(_MIN_CASCADE_MARGIN_HU if is_cascade else _MIN_WINDOW_MARGIN_HU, (high - low) / 2)
    return [round(low - margin), round(high + margin)]


def _widen_network(plan: Plan, max_flops_per_pixel: float) -> Plan:
    for width in _WIDTHS[1:]:
        candidate = plan.replace_settings(width=width)
        network = networks.get_network(**candidate.network_arguments)
        if flops_per_pixel(network, plan.in_channels, 64) > max_flops_per_pixel:
            break
        plan = candidate
    return plan
