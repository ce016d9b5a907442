import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

import networks
from data_prep.images import read_scan
from data_prep.io.volumes import write_nifti
from data_prep.scan import Scan
from pipeline import workflows
from pipeline.inference.features import FeatureExtractor, compute_feature_distance, fit_feature_distribution
from pipeline.inference.quality_checks import get_range_warnings, get_validation_warnings
from pipeline.measure.statistics import compute_mask_statistics
from pipeline.model import Model


def segment_volumes(model, scans, directory):
    for name, scan in scans.items():
        write_nifti(directory / f"in/{name}.nii", scan.array.astype(np.int16), scan.affine, modality="ct")
    workflows.segment(directory / "in", model, directory / "out", trial=True)
    with (directory / "out/results.csv").open(encoding="utf-8-sig") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def test_only_inputs_unlike_the_training_cases_are_doubtful(ct_model, scans, tmp_path, capsys):
    scan, random = read_scan(scans.parent / "images/phantom_001"), np.random.default_rng(0)
    arrays = {
        "unchanged": scan.array,
        "shuffled": random.permutation(scan.array.ravel()).reshape(scan.shape),  # The same histogram and geometry.
        "water": random.normal(0, 5, scan.shape),
        "one_slice": scan.array[..., 5:6],
    }
    rows = segment_volumes(ct_model, {name: replace(scan, array=array) for name, array in arrays.items()}, tmp_path)
    assert {name for name, row in rows.items() if row["status"] == "ok"} == {"unchanged"}
    assert all("feature distance" in rows[name]["reason"] for name in ("shuffled", "water"))
    assert f"scan length is {scan.spacing[2]:g} mm; expected" in rows["one_slice"]["reason"]
    assert "feature distance" in capsys.readouterr().out


@pytest.mark.parametrize("release", ["7e17092"], indirect=True)
def test_an_older_model_gets_the_checks_that_need_no_new_data(release):
    description = json.loads(Path("volume_model/model.json").read_text())
    description["training"]["validation_dice"] = 0.11
    Path("volume_model/model.json").write_text(json.dumps(description))
    scan = read_scan(Path("scans/images/phantom_001"))
    rows = segment_volumes("volume_model", {"whole": scan, "slice": replace(scan, array=scan.array[..., 4:5])}, release)
    assert all(row["status"] == "doubtful" and "is 0.11; expected at least" in row["reason"] for row in rows.values())
    assert [name for name, row in rows.items() if "slice count is 1; expected at least 5" in row["reason"]] == ["slice"]


def test_a_model_that_fails_validation_logs_a_warning(scans, tiny, tmp_path, capsys):
    workflows.train(scans, tmp_path / "model", max_epochs=1, learning_rate=1e-9, **tiny | {"width": 4, "batch_size": 2})
    assert "The model failed validation" in capsys.readouterr().out
    assert "The model failed validation" in (tmp_path / "model.run/report.html").read_text()


def test_an_ensemble_is_judged_by_its_mean_dice_for_each_label(ct_model, tmp_path):
    for fold, label_dice in enumerate(({"a": 0.9, "b": 0.5}, {"a": 0.3, "b": 0.1}, {"a": 0.9})):
        directory = shutil.copytree(ct_model, tmp_path / f"fold_{fold}")
        model = Model.load(directory)
        replace(model, training=model.training | {"label_dice": label_dice}).write_description(directory)
    assert get_validation_warnings(Model.load(tmp_path)) == [
        "The model failed validation: its Dice for b is 0.30; expected at least 0.4."
    ]


def test_a_range_warning_names_the_quantity_its_value_and_the_expected_range():
    ranges = {"foreground_ml": [10, 200], "lesion_count": [1, 2]}
    assert list(get_range_warnings({"foreground_ml": 400, "lesion_count": 7}, ranges)) == []
    assert list(get_range_warnings({"foreground_ml": 801, "lesion_count": 108}, ranges)) == [
        "The predicted volume is 801 mL; expected 5 to 400 mL from the training cases.",
        "The predicted lesion count is 108; expected 0 to 7 from the training cases.",
    ]


def test_mask_statistics_match_scipy():
    mask = (np.random.default_rng(0).random((20, 18, 9)) < 0.05).astype(np.uint8)
    statistics = compute_mask_statistics(mask, Scan(array=mask, affine=np.diag([2.0, 2, 5, 1]), modality="ct"))
    expected = {"lesion_count": ndimage.label(mask, np.ones((3, 3, 3)))[1], "foreground_ml": mask.sum() * 0.02}
    assert statistics == pytest.approx(expected)


def test_the_feature_distance_of_gaussian_features_follows_the_chi_distribution():
    random = np.random.default_rng(0)
    mean, std = random.normal(size=50), random.uniform(1, 3, 50)
    distribution = fit_feature_distribution(list(random.normal(mean, std, (300, 50))))
    distances = [compute_feature_distance(vector, distribution) for vector in random.normal(mean, std, (500, 50))]
    assert np.median(distances) == pytest.approx(stats.chi(50).median() / 50**0.5, rel=0.03)
    assert np.mean(np.array(distances) > distribution["max_distance"]) < 0.05
    assert compute_feature_distance(mean + 2 * std, distribution) > distribution["max_distance"]


@pytest.mark.parametrize("architecture", networks.list_networks())
def test_every_network_has_features_that_tell_noise_from_a_uniform_image(architecture, ct_model):
    plan = Model.load(ct_model).plan.replace_settings(architecture=architecture, width=12)
    extract_features = FeatureExtractor(networks.get_network(**plan.network_arguments).eval(), plan)
    noise, uniform = (extract_features(scale * torch.randn(1, 3, 20, 40)) for scale in (1, 0))
    assert np.isfinite(uniform).all() and np.abs(noise - uniform).max() > 1
