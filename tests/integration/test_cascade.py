"""A cascade of two 3D networks, from training to its exports."""

import json
import shutil

import nibabel
import numpy as np
import onnxruntime
import pytest
import torch
from monai import bundle
from monai.data import load_net_with_metadata
from torch.optim.optimizer import register_optimizer_step_post_hook

from data_prep.errors import InputError
from pipeline import Segmenter, workflows
from pipeline.model import Model
from pipeline.workflows.export import export_model
from tests.conftest import TINY, train_once

pytestmark = pytest.mark.slow

CASCADE = {"cascade": True, "architecture": "light_unet", "patch_size": [8, 16, 16], "max_epochs": 4}


@pytest.fixture(scope="module")
def cascade_model(scans):
    return train_once(scans, "cascade", **CASCADE)


@pytest.fixture
def series(scans):
    return scans.parent / "images/phantom_005"


def test_it_finds_the_tumours_and_leaves_no_proposals(cascade_model, scans, tmp_path):
    workflows.evaluate(scans, cascade_model, tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["dice"] > 0.4
    assert not (cascade_model.with_suffix(".run") / "proposals").exists()


def test_interruptions_in_both_stages_give_the_weights_of_an_uninterrupted_run(cascade_model, scans, tmp_path):
    steps, settings = [], TINY | CASCADE

    def interrupt_run(*_):
        steps.append(None)
        if len(steps) in (20, 120):
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(interrupt_run):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                workflows.train(scans, tmp_path / "model", checkpoint_seconds=0.5, **settings)
    assert torch.load(tmp_path / "model.run/checkpoint.pt")["schedule"]["step"] >= 50
    model = workflows.train(scans, tmp_path / "model", **settings)
    torch.testing.assert_close(*(torch.load(path / "model.pt") for path in (model, cascade_model)), rtol=0, atol=0)


@pytest.mark.parametrize("to", ["onnx", "torchscript"])
def test_an_exported_network_has_both_stages(cascade_model, tmp_path, to):
    export_model(cascade_model, to, path := tmp_path / "exported")
    images = {"coarse_image": torch.randn(1, 1, 8, 24, 16), "image": torch.randn(3, 2, 16, 8, 32)}
    if to == "onnx":
        inputs = {name: image.numpy() for name, image in images.items()}
        outputs = onnxruntime.InferenceSession(path).run(["coarse_logits", "logits"], inputs)
    else:
        outputs = [logits.detach() for logits in load_net_with_metadata(str(path))[0](*images.values())]
    network = Model.load(cascade_model).load_network()
    for image, logits in zip(images.values(), outputs, strict=True):
        np.testing.assert_allclose(logits, network(image).detach(), atol=2e-3, rtol=1e-3)


def test_an_exported_ensemble_gives_the_same_mask(cascade_model, series, tmp_path):
    for fold in (0, 1):
        shutil.copytree(cascade_model, tmp_path / f"folds/fold_{fold}")
    weights = torch.load(cascade_model / "model.pt")
    weights["stages.1.heads.0.bias"] += 4
    torch.save(weights, tmp_path / "folds/fold_1/model.pt")
    expected = Segmenter(tmp_path / "folds")(series)
    assert expected.sum() > Segmenter(cascade_model)(series).sum() > 0
    export_model(tmp_path / "folds", "bundle", tmp_path / "zoo")
    config_file = str(tmp_path / "zoo/configs/inference.json")
    bundle.run("inference", config_file=config_file, dataset_dir=str(series), output_dir=str(tmp_path / "out"))
    assert np.array_equal(nibabel.load(*(tmp_path / "out/masks").iterdir()).get_fdata(), expected)


def test_a_config_without_the_first_stage_is_rejected(cascade_model, series, tmp_path):
    with pytest.raises(InputError, match="is a cascade"):
        workflows.segment(series, cascade_model, tmp_path, **{"inferer::proposal_settings": {}})
