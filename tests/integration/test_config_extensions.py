"""A user can add MONAI's own components to the bundles' configs."""

import json

import nibabel
import numpy as np
import pytest

from data_prep.images import read_scan
from pipeline import bundle, workflows
from pipeline.model import Model


def read_config(name):
    return json.loads((bundle.get_bundle_root("csa_dpunet") / f"configs/{name}.json").read_text())


def test_an_appended_save_imaged_writes_the_mask_with_the_source_geometry(real_ct_model, scans, tmp_path):
    scan = read_scan(scans.parent / "images/phantom_005")
    source = nibabel.Nifti1Image(scan.array, scan.affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(source, tmp_path / "pelvis_7.nii.gz")
    saver = {"_target_": "SaveImaged", "keys": "pred", "output_dir": str(tmp_path / "saved"), "resample": False}
    overrides = {"postprocessing::transforms": [*read_config("inference")["postprocessing"]["transforms"], saver]}
    workflows.segment(tmp_path / "pelvis_7.nii.gz", real_ct_model, tmp_path / "out", **overrides)

    saved = nibabel.load(tmp_path / "saved/pelvis_7/pelvis_7_trans.nii.gz")
    assert saved.shape == source.shape and np.allclose(saved.affine, source.affine)
    assert saved.get_fdata().any()
    assert np.array_equal(saved.get_fdata(), nibabel.load(tmp_path / "out/masks/pelvis_7.nii.gz").get_fdata())


@pytest.mark.slow
def test_a_handler_can_be_first_in_the_training_handlers(scans, tiny, tmp_path):
    handler = {
        "_target_": "CheckpointSaver",
        "save_dir": str(tmp_path / "saved"),
        "save_dict": {"network": "@network"},
        "save_interval": 25,
        "epoch_level": False,
    }
    overrides = {"train::handlers": [handler, *read_config("train")["train"]["handlers"]]}
    model = workflows.train(scans, tmp_path / "model", max_epochs=1, **tiny, **overrides)

    assert Model.load(model).training["steps"] == 50
    assert len(list((tmp_path / "saved").glob("*.pt"))) == 2


def test_results_are_recomputed_when_a_transform_changes(ct_model, scans, tmp_path, capsys):
    steps = read_config("inference")["preprocessing"]["transforms"]
    for offset, summary in ((0.1, "1 segmented"), (0.1, "0 segmented"), (0.2, "1 segmented")):
        overrides = {
            "preprocessing::transforms": [*steps, {"_target_": "ShiftIntensityd", "keys": "image", "offset": offset}]
        }
        workflows.segment(scans.parent / "images/phantom_005", ct_model, tmp_path, **overrides)
        assert summary in capsys.readouterr().out
