"""Training, segmentation and evaluation through the command line, on data and protocols other than the defaults."""

import json
import time
from functools import partial

import nibabel
import numpy as np
import pytest
from monai.losses import DiceCELoss
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from data_prep import samples
from pipeline import Segmenter, workflows
from pipeline.cli import main
from pipeline.model import Model

pytestmark = pytest.mark.slow

AFFINE = np.diag([2.0, 2.0, 5.0, 1.0])


def run_dualclaw(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def write_volumes(directory, modality, intensities):
    """Write six cases with a box for each label value, at its intensity. The last is the test case."""
    generator, rows = np.random.default_rng(0), ["image,label,modality,split"]
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index in range(6):
        image, mask = generator.normal(100, 10, (32, 32, 4)), np.zeros((32, 32, 4), np.uint8)
        for (value, intensity), start in zip(intensities.items(), generator.permutation([2, 18]), strict=False):
            row = generator.integers(2, 20)
            mask[start : start + 10, row : row + 10, 1:] = value
            image[mask == value] += intensity
        if modality == "mr":  # MR intensities have no unit.
            image *= generator.uniform(1, 10)
        for name, array in (("images", image.astype(np.int16)), ("labels", mask)):
            nibabel.save(nibabel.Nifti1Image(array, AFFINE), directory / f"{name}/case_{index}.nii")
        rows.append(f"images/case_{index}.nii,labels/case_{index}.nii,{modality},{'test' if index == 5 else 'train'}")
    (directory / "cases.csv").write_text("\n".join(rows))
    return directory / "cases.csv"


def read_array(path):
    return np.asarray(nibabel.load(path).dataobj)


def compute_dice(prediction, reference):
    return 2 * (prediction & reference).sum() / (prediction.sum() + reference.sum())


@pytest.fixture
def train_model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(workflows.train, model="model", **tiny | {"width": 8, "max_epochs": 1, "spacing": "native"})


def test_label_values_are_preserved_from_training_to_evaluation(train_model, tmp_path):
    table = write_volumes(tmp_path / "raw", "ct", {2: 200, 5: -200})
    train_model(table, max_epochs=2)
    run_dualclaw("segment", "raw/images/case_5.nii", "--model=model", "--out=segmented", "--modality=ct")
    run_dualclaw("evaluate", table, "--model=model", "--out=evaluated")

    prediction, reference = read_array("segmented/masks/case_5.nii.gz"), read_array("raw/labels/case_5.nii")
    assert np.unique(prediction).tolist() == [0, 2, 5]
    assert np.array_equal(read_array("evaluated/masks/case_5.nii.gz"), prediction)
    assert np.array_equal(Segmenter("model")(read_array("raw/images/case_5.nii"), affine=AFFINE), prediction)
    expected = [compute_dice(prediction == value, reference == value) for value in (2, 5)]
    scores = json.loads((tmp_path / "evaluated/summary.json").read_text())["labels"]
    assert [scores[f"label_{value}"]["mean_per_case"]["dice"] for value in (2, 5)] == pytest.approx(expected, abs=1e-4)
    assert min(expected) > 0.7


def test_an_mr_model_is_invariant_to_the_intensity_scale(train_model, tmp_path):
    table = write_volumes(tmp_path / "raw", "mr", {1: 200})
    train_model(table)
    run_dualclaw("evaluate", table, "--model=model", "--out=evaluated")

    prediction = read_array("evaluated/masks/case_5.nii.gz")
    assert compute_dice(prediction > 0, read_array("raw/labels/case_5.nii") > 0) > 0.7
    assert json.loads((tmp_path / "evaluated/summary.json").read_text())["dice"] > 0.7
    scaled_image = read_array("raw/images/case_5.nii").astype(np.float32) * 64
    assert np.array_equal(Segmenter("model")(scaled_image, affine=AFFINE), prediction)


def test_a_run_ends_at_its_time_limit(train_model, tmp_path, monkeypatch):
    """On a fake clock, which advances by one second in each step."""
    table, steps = write_volumes(tmp_path / "raw", "ct", {1: 200}), []
    start = time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: start + len(steps))
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        model = train_model(table, max_epochs=None, max_minutes=0.5)

    training = Model.load(model).training
    assert training["steps"] == training["seconds"] == len(steps)
    assert 24 <= len(steps) < 30  # Up to a fifth of the 30 s is reserved for the final validation.
    rates = [step["learning_rate"] for step in json.loads((tmp_path / "model.run/history.json").read_text())["steps"]]
    assert rates[-1] < max(rates) / 10


@pytest.mark.parametrize(
    ("kind", "shape", "channel_count", "dice_weight"), [("ct", (32, 32, 4), 1, 1), ("vessels", (64, 64), 3, 0)]
)
def test_the_paper_protocol_reaches_the_network_and_the_loss(kind, shape, channel_count, dice_weight, tmp_path):
    table = samples.write_sample(kind, tmp_path / "raw", cases=4, shape=shape)
    channel_counts, dice_weights, steps = [], [], []

    def record_call(module, inputs, _output):
        if isinstance(module, DiceCELoss):
            dice_weights.append(module.lambda_dice)
        elif isinstance(module, nn.Conv2d):
            channel_counts.append(inputs[0].shape[1])

    overrides = ("--width=4", "--patch-size=64", "--max-minutes=0.001")
    with register_module_forward_hook(record_call), register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        run_dualclaw("train", table, "--model", tmp_path / "model", "--protocol=paper", *overrides)

    assert Model.load(tmp_path / "model").training["steps"] == len(steps) > 0
    assert channel_counts[0] == channel_count  # No neighbouring slices.
    assert dice_weights == [dice_weight] * len(steps)  # Deep supervision would evaluate several losses in a step.


def test_the_demo_writes_a_report_for_each_sample(tiny, tmp_path, monkeypatch, capsys):
    write_sample, shapes = samples.write_sample, {"ct": (48, 48, 4), "vessels": (64, 64)}
    monkeypatch.setattr(samples, "write_sample", lambda kind, out: write_sample(kind, out, cases=5, shape=shapes[kind]))
    monkeypatch.setattr(workflows, "train", partial(workflows.train, **tiny))
    run_dualclaw("demo", "--out", tmp_path, "--max-minutes=0.001")

    output = capsys.readouterr().out
    for kind in shapes:
        report = tmp_path / kind / "results/report.html"
        assert report.exists() and str(report) in output
        summary = json.loads(report.with_name("summary.json").read_text())
        assert (summary["split"], summary["cases"]) == ("test", 1)
