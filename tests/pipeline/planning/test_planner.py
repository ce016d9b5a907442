from dataclasses import replace

import numpy as np
import pytest

from data_prep.errors import InputError
from pipeline.planning.fingerprint import _measure_thickness
from pipeline.runtime.options import parse_overrides
from pipeline.training.handlers import learning_rate
from tests.pipeline.plans import FINGERPRINT, make_plan


def test_thickness_is_the_radius_of_a_disc():
    rows, columns = np.ogrid[-60:60, -120:120]
    assert _measure_thickness((np.hypot(rows, columns / 2) < 40)[None], [3, 1, 0.5]) == pytest.approx(40, rel=0.02)


def test_only_large_labels_get_a_coarser_spacing():
    assert make_plan().stage.spacing[1] > 2 and make_plan(replace(FINGERPRINT, thickness=[4.0])).stage.spacing == [
        3,
        1,
        1,
    ]


def test_a_larger_budget_gives_finer_spacing_and_more_width():
    small, large = make_plan(), make_plan(flop=1e16)
    assert (
        large.stage.spacing[1] < small.stage.spacing[1]
        and large.stage.width > small.stage.width
        and large.stage.patch_size > small.stage.patch_size
    )


def test_the_tighter_limit_sizes_the_plan():
    def plan_with_budget(max_minutes, max_epochs):
        budget = learning_rate.Budget(max_minutes=max_minutes, max_epochs=max_epochs, samples_only=False, device="cpu")
        return make_plan(flop=budget.flop, width=8)

    assert plan_with_budget(None, 1).stage.learning_rate > plan_with_budget(None, 5000).stage.learning_rate
    assert plan_with_budget(None, 1).stage.spacing[1] > plan_with_budget(None, 5000).stage.spacing[1]
    assert plan_with_budget(30, 5000) == plan_with_budget(30, None) and plan_with_budget(600, 1) == plan_with_budget(
        None, 1
    )


def test_overrides_win_and_later_rules_follow_them():
    plan = make_plan(**parse_overrides({"spacing": 5, "hu_range": (-160, 240), "width": 12}))
    assert (plan.stage.spacing, plan.channel.window, plan.stage.width) == ([5, 5, 5], [-160, 240], 12)
    assert max(plan.stage.patch_size) <= 48


@pytest.mark.parametrize(
    ("changes", "overrides", "expected"),
    [
        ({}, {}, True),
        ({"spacing": [7, 1, 1]}, {}, True),
        ({"spacing": [12, 1, 1]}, {}, False),
        ({"shape": [12, 200, 200]}, {}, False),
        ({"shape": [120, 512, 512]}, {}, False),
        ({"thickness": [36.0, 36.0]}, {"labels": ["left", "right"]}, False),
        ({}, {"modality": "slices"}, False),
        ({}, {"spacing": "native"}, False),
        ({}, {"all_planes": False}, False),
        ({"spacing": [12, 1, 1]}, {"all_planes": True}, True),
    ],
)
def test_all_planes_need_thin_slices_and_get_cubic_voxels(changes, overrides, expected):
    plan = make_plan(replace(FINGERPRINT, **changes), width=8, **overrides)
    assert plan.stage.all_planes is expected
    assert len(set(plan.stage.spacing)) == 1 or not expected


def test_photos_have_no_other_planes():
    with pytest.raises(InputError, match="--all_planes"):
        make_plan(modality="photo", all_planes=True)


@pytest.mark.parametrize(
    "overrides", [{"width": 2.5}, {"hu_range": (9, 1)}, {"spacing": "fine"}, {"patch_size": (1, 2, 3, 4)}]
)
def test_invalid_overrides_are_named(overrides):
    with pytest.raises(InputError, match=f"--{next(iter(overrides))}"):
        parse_overrides(overrides)


WHOLE_SCAN = replace(FINGERPRINT, shape=[150, 512, 512], spacing=[3, 1, 1], thickness=[7.0], foreground=[-900, 120])


@pytest.mark.parametrize("thickness", [4.0, 7.0, 60.0])
def test_a_whole_scan_gets_a_cascade_that_resolves_a_millilitre(thickness):
    plan = make_plan(replace(WHOLE_SCAN, thickness=[thickness]), width=8)
    assert plan.coarse_stage.spatial_dims == plan.stage.spatial_dims == 3
    assert plan.stage.spacing[1] <= 3 and 2 * plan.stage.spacing[1] <= plan.coarse_stage.spacing[1] <= 6
    assert plan.channel.window == [-140, 210] and plan.in_channels == 2 and not plan.mirror_axes
    assert plan.from_settings(plan.to_settings()) == plan


def test_only_a_long_run_shifts_the_probabilities_of_the_first_stage():
    short, long = (make_plan(WHOLE_SCAN, flop=flop, width=8) for flop in (5e13, 2e14))
    assert short.stage.prior_shift == 0 and long.stage.prior_shift == long.coarse_stage.spacing[1]
    assert short.warp_probability < long.warp_probability and not make_plan(flop=2e14, width=8).stage.prior_shift


def test_litres_of_labels_limit_the_voxels_of_the_last_stage():
    small, large = (make_plan(replace(WHOLE_SCAN, statistics={"foreground_ml": ml}), width=8) for ml in (50, 4000))
    assert small.stage.spacing[1] == 7 / 4 and 4e6 / np.prod(large.stage.spacing) == pytest.approx(3e5, rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "spatial_dims", "stage_count"),
    [
        ({"cascade": False}, 3, 1),
        ({"spatial_dims": 2}, 2, 2),
        ({"context": 1}, 2, 2),
        ({"patch_size": [64, 64]}, 2, 2),
        ({"all_planes": True}, 2, 1),
        ({"architecture": "ynet"}, 2, 2),
        ({"modality": "slices"}, 2, 1),
        ({"coarse_stage": None, "spatial_dims": 2}, 2, 1),
    ],
)
def test_options_and_capabilities_override_the_cascade(overrides, spatial_dims, stage_count):
    plan = make_plan(WHOLE_SCAN, width=8, **overrides)
    assert (plan.stage.spatial_dims, len(plan.stage.patch_size), len(plan.stages)) == (*[spatial_dims] * 2, stage_count)


@pytest.mark.parametrize(("slice_spacing", "planar_levels"), [(1.2, 0), (2, 1), (5, 2)])
def test_thick_slices_get_planar_levels(slice_spacing, planar_levels):
    assert make_plan(spatial_dims=3, spacing=[slice_spacing, 1, 1], width=8).stage.planar_levels == planar_levels


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"spatial_dims": 3, "architecture": "ynet"}, "2D network"),
        ({"spatial_dims": 3, "context": 2}, "--context"),
        ({"spatial_dims": 3, "patch_size": [32, 32]}, "--patch_size"),
        ({"cascade": True, "all_planes": True}, "--all_planes"),
        ({"cascade": True, "modality": "photo"}, "--cascade"),
        ({"cascade": True, "coarse_stage": None}, "--cascade must be false"),
    ],
)
def test_contradictory_options_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        make_plan(**overrides)
