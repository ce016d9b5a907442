import csv

import numpy as np
import pytest

from data_prep.scan import Scan
from data_prep.utils.storage import read_json
from pipeline.metrics import Scoreboard

SCAN = Scan(array=np.zeros((8, 6, 12)), affine=np.diag([1.0, 1, 2, 1]), modality="ct")
DIAGONAL = 26


def make_bar_mask(length, value=1, row=0):
    mask = np.zeros(SCAN.shape, np.uint8)
    mask[row, 0, :length] = value
    return mask


def test_pooled_scores_and_means_per_case_are_computed_separately(tmp_path):
    scoreboard = Scoreboard({1: "tumour"}, split="test")
    scoreboard.add("=big", "p", make_bar_mask(10), make_bar_mask(10), SCAN)
    scoreboard.add("small", "p", make_bar_mask(1) + make_bar_mask(1, row=5), make_bar_mask(2), SCAN)
    scoreboard.add("healthy", "q", make_bar_mask(0), make_bar_mask(0), SCAN)
    summary = scoreboard.write(tmp_path)
    assert summary == read_json(tmp_path / "summary.json")
    assert (summary["cases"], summary["patients"], summary["split"]) == (3, 2, "test")
    assert summary["dice"] == pytest.approx((1 + 0.5 + 1) / 3)
    assert summary["dice_where_present"] == pytest.approx(0.75)
    assert summary["pooled"]["dice"] == pytest.approx(22 / 24)
    assert summary["slice_recall"] == pytest.approx(11 / 12)
    assert summary["false_lesions_per_scan"] == pytest.approx(1 / 3)
    with (tmp_path / "metrics.csv").open(encoding="utf-8-sig") as file:
        assert [(row["case"], row["dice"]) for row in csv.DictReader(file)][:2] == [("'=big", "1.0"), ("small", "0.5")]


def test_missed_cases_stay_in_every_mean(tmp_path):
    scoreboard = Scoreboard({1: "tumour"}, split=None)
    scoreboard.add_missed("unreadable", "s", "corrupt")
    scoreboard.add("good", "p", make_bar_mask(4), make_bar_mask(4), SCAN)
    scoreboard.add_missed("missing", "q", "no mask", make_bar_mask(4), SCAN)
    scoreboard.add_missed("missing and healthy", "r", "no mask", make_bar_mask(0), SCAN)
    summary = scoreboard.write(tmp_path)
    assert summary["missed"] == {"unreadable": "corrupt", "missing": "no mask", "missing and healthy": "no mask"}
    assert summary["dice"] == summary["mean_per_case"]["surface_dice"] == 0.25
    assert summary["mean_per_case"]["hausdorff95"] == pytest.approx(0.75 * DIAGONAL)
    assert (summary["pooled"]["recall"], summary["lesions_missed"]) == (0.5, 1)


def test_a_set_with_nothing_readable_scores_zero(tmp_path):
    scoreboard = Scoreboard(None)
    scoreboard.add_missed("a", "", "corrupt")
    summary = scoreboard.write(tmp_path)
    assert (summary["dice"], summary["pooled"]) == (0, None)


def test_discovered_labels_score_as_declared_labels():
    scoreboards = Scoreboard(None), Scoreboard({1: "label_1", 3: "label_3"})
    for scoreboard in scoreboards:
        scoreboard.add("a", "a", make_bar_mask(2), make_bar_mask(4), SCAN)
        scoreboard.add_missed("b", "b", "no mask", make_bar_mask(4), SCAN)
        scoreboard.add("c", "c", make_bar_mask(4, value=3), make_bar_mask(4), SCAN)
    assert scoreboards[0].rows() == scoreboards[1].rows()
    assert scoreboards[0].summary()["labels"]["label_3"]["mean_per_case"]["dice"] == pytest.approx(1 / 3)


def test_slices_are_axial_in_any_axis_order():
    transposed = Scan(array=SCAN.array.T, affine=SCAN.affine[:, [2, 1, 0, 3]], modality="ct")
    [row] = Scoreboard({1: "tumour"}).add("a", "a", make_bar_mask(2).T, make_bar_mask(5).T, transposed)
    assert (row["tumour_slices"], row["hausdorff"]) == (5, 6)


def test_millimetres_and_pixels_are_never_averaged():
    scoreboard = Scoreboard({1: "tumour"})
    scoreboard.add("a", "a", make_bar_mask(2), make_bar_mask(4), SCAN)
    scoreboard.add(
        "b", "b", make_bar_mask(2), make_bar_mask(4), Scan(array=SCAN.array, affine=np.eye(4), modality="slices")
    )
    assert "hausdorff" not in scoreboard.summary()["mean_per_case"]
