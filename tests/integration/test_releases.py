"""What released commits stored opens whole, and gives the same masks."""

import hashlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
from monai.bundle import ConfigWorkflow
from PIL import Image

from data_prep.dataset.check import check_dataset
from data_prep.errors import InputError
from data_prep.utils.storage import read_json
from pipeline import workflows
from pipeline.bundle import get_bundle_root
from pipeline.model import Model
from pipeline.runtime.process import unwrap_user_errors
from pipeline.workflows.export import export_model

SOURCES = {"volume": "scans/cases.csv", "photo": "photos/cases.csv", "folds": "photos/cases.csv"}


def read_masks(output_directory):
    return {
        path.name: np.asarray(Image.open(path) if path.suffix == ".png" else nibabel.load(path).dataobj)
        for path in Path(output_directory, "masks").iterdir()
    }


def assert_same_masks(actual, expected):
    assert actual.keys() == expected.keys() and any(mask.any() for mask in expected.values())
    # Another processor may round one probability across the threshold.
    assert sum(np.count_nonzero(actual[name] != expected[name]) for name in expected) <= 1


def run_inference_config(config_file, **settings):
    settings |= {"dataset_dir": SOURCES["photo"], "output_dir": "new", "precision": "fp32"}
    with unwrap_user_errors():
        workflow = ConfigWorkflow(config_file, logging_file=False, workflow_type="infer", **settings)
        workflow.initialize()
        workflow.run()


@pytest.mark.parametrize("name", SOURCES)
def test_a_model_gives_its_released_masks_in_its_released_output_directory(release, name):
    expected = read_masks(f"{name}_output")
    for path in Path(f"{name}_output/masks").iterdir():
        path.unlink()
    workflows.segment(SOURCES[name], f"{name}_model", f"{name}_output", precision="fp32")
    assert_same_masks(read_masks(f"{name}_output"), expected)


def test_the_migration_keeps_each_range_under_its_stable_key(release):
    stored, migrated = read_json(Path("volume_model/model.json")), Model.load("volume_model")
    assert migrated.trained_on["ranges"] == {
        "slice_spacing_mm": [15, 15],
        "pixel_spacing_mm": [5.5, 5.5],
        "body_median_hu": stored["trained_on"]["ranges"]["median HU of the body"],
    }
    assert migrated.training["validation_dice"] == stored["training"]["validation_dice"]


@pytest.mark.parametrize("name", ["volume_dataset", "photo_dataset"])
def test_a_data_set_passes_the_checks(release, name):
    assert check_dataset(Path(name), thorough=True) == []


@pytest.mark.parametrize("directory", ["exported_bundle/configs", "copied_configs"])
def test_a_released_config_names_the_upgrade_step(release, directory):
    with pytest.raises(InputError, match="dualclaw export --model BUNDLE/models"):
        run_inference_config(f"{directory}/inference.json", model_dir="photo_model")


def test_a_released_bundle_gives_its_masks_after_the_upgrade_step(release):
    export_model(Path("exported_bundle/models"), "bundle", Path("upgraded"))
    run_inference_config("upgraded/configs/inference.json")
    assert_same_masks(read_masks("new"), read_masks("photo_output"))


@pytest.mark.parametrize("release", ["814bbe4"], indirect=True)
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preprocessing::transforms::2::_disabled_": True}, "NormalizeChanneld"),
        ({"preprocessing::transforms::2::flatten_shading": False}, "flatten_shading=True"),
        ({"inferer::all_planes": True}, "all_planes"),
        ({"pseudonyms": None, "pseudonymise": True}, "does not read --pseudonymise"),
    ],
)
def test_a_config_that_lacks_a_step_is_rejected(release, settings, message):
    config_file = str(get_bundle_root("claw_unet") / "configs/inference.json")
    with pytest.raises(InputError, match=message):
        run_inference_config(config_file, model_dir="photo_model", **settings)
    assert not Path("new").exists()


def test_a_checkpoint_resumes(release, capsys):
    (converted,) = Path("interrupted_model.run/data").iterdir()  # Its name is a hash of the source's absolute path.
    converted.rename(converted.with_name(hashlib.sha256(bytes(release / SOURCES["photo"])).hexdigest()[:8]))
    model = workflows.train(SOURCES["photo"], "interrupted_model", max_epochs=2, width=4, patch_size=64, batch_size=2)
    assert "from step 6" in capsys.readouterr().out and Model.load(model).training["steps"] == 100
