import pytest

from data_prep.utils.storage import read_json, write_json
from pipeline.cli import main
from pipeline.compare.runs import load_with_default_postprocessing
from pipeline.model import Model
from pipeline.training.handlers.learning_rate import Budget

COMMAND = "compare photo_dataset --architectures=claw_unet,unet --max-epochs=1 --width=4 --patch-size=64 --batch-size=2"


def test_a_released_comparison_resumes_with_its_stored_plan(release, monkeypatch):
    monkeypatch.setattr(Budget, "steps_per_epoch", 2)
    (finished,) = (release / "comparison/work/results").iterdir()
    stored_result, stored_plan = finished.read_bytes(), Model.load("comparison/models/claw_unet/seed_0").plan
    assert main([*COMMAND.split(), "--out=comparison"]) == 0
    assert finished.read_bytes() == stored_result
    plan = Model.load("comparison/models/unet/seed_0").plan
    assert (plan.channel.flatten_shading, plan.stage.learning_rate) == (
        release.name != "7e17092",
        stored_plan.stage.learning_rate,
    )


@pytest.mark.parametrize("release", ["814bbe4"], indirect=True)
@pytest.mark.parametrize(("all_planes", "expected"), [(True, 0.35), (False, 0.5)])
def test_a_fold_is_scored_at_the_threshold_of_its_plan(release, all_planes, expected):
    description = read_json(release / "volume_model/model.json") | {"threshold": 0.7, "min_size": 9}
    description["plan"]["all_planes"] = all_planes
    write_json(release / "volume_model/model.json", description)
    model = load_with_default_postprocessing(release / "volume_model")
    assert (model.threshold, model.min_size) == (expected, 0)
