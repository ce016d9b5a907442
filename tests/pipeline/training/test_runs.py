"""Whole training runs: their outputs, and their recovery from failures."""

import errno
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from monai.losses import DiceCELoss
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from data_prep.errors import InputError
from pipeline import Segmenter, bundle, workflows
from pipeline.model import Model

# The 50 steps of ``reference_model`` as two epochs of the trainer, so that a run crosses an epoch boundary.
TWO_SHORT_EPOCHS = {"max_epochs": 1, "train::trainer::max_epochs": 2, "train::trainer::epoch_length": 25}

# Added to the trainer by a config, in a subprocess.
HANDLERS = """
import os, signal, torch
from ignite.engine import Events

def kill_at_step(trainer, step):
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=step), lambda: os.kill(os.getpid(), signal.SIGKILL))

def save_rank_state(trainer, network):
    def save_state():
        state = {"parameters": [value.detach() for value in network.parameters()], "batch": trainer.state.batch}
        torch.save(state, f"rank_{os.environ['RANK']}.pt")

    trainer.add_event_handler(Events.TERMINATE, save_state)
"""


def load_weights(model):
    return torch.load(model / "model.pt", weights_only=True)


def assert_same_weights(model, expected_model):
    torch.testing.assert_close(load_weights(model), load_weights(expected_model), rtol=0, atol=0)


def read_history(model):
    return json.loads((model.with_suffix(".run") / "history.json").read_text())


def run_bundle(directory, dataset, settings, *, setup="None", launcher=()):
    """Train ``directory/model`` with MONAI's runner, after the expression ``setup``, which can use ``HANDLERS``."""
    (directory / "handlers.py").write_text(HANDLERS)
    overlay = {"training": ["$import handlers", f"${setup}", "$@train::trainer.run()"]}
    (directory / "overlay.json").write_text(json.dumps(overlay))
    configs = [str(bundle.get_bundle_root("csa_dpunet") / "configs/train.json"), "overlay.json"]
    options = {"config_file": configs, "dataset_dir": dataset, "model_dir": directory / "model", **settings}
    command = [sys.executable, *launcher, "-m", "monai.bundle", "run", "training"]
    command += [f"--{name}={value}" for name, value in options.items()]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=600)


@contextmanager
def patch_loss_with_nan(nan_steps):
    completed_steps = []

    def replace_loss(module, _inputs, loss):
        return loss * torch.nan if isinstance(module, DiceCELoss) and len(completed_steps) in nan_steps else None

    with (
        register_optimizer_step_post_hook(lambda *_: completed_steps.append(None)),
        register_module_forward_hook(replace_loss),
    ):
        yield


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_resumes_to_the_weights_of_an_uninterrupted_run(scans, reference_model, tiny, tmp_path):
    model, settings = tmp_path / "model", tiny | TWO_SHORT_EPOCHS
    setup = "handlers.kill_at_step(@train::trainer, 20)"
    killed = run_bundle(tmp_path, scans, settings | {"checkpoint_seconds": 0.001}, setup=setup)
    assert killed.returncode == -9, killed.stderr
    with pytest.raises(InputError, match="unfinished"):
        Model.load(model)
    record = tmp_path / "model.run/run.json"  # A run on the samples would restart with other options.
    record.write_text(json.dumps(json.loads(record.read_text()) | {"samples_only": False}))
    with pytest.raises(InputError, match="--max_epochs was 1"):
        workflows.train(scans, model, max_epochs=5, **tiny)
    step = torch.load(tmp_path / "model.run/checkpoint.pt")["schedule"]["step"]
    assert 10 < step <= 20
    resumed = run_bundle(tmp_path, scans, settings)
    assert resumed.returncode == 0, resumed.stderr
    assert f"Resuming from step {step}" in resumed.stdout and "leaked" not in resumed.stderr
    assert_same_weights(model, reference_model)


@pytest.mark.slow
def test_a_run_resumes_after_a_full_disk(scans, tiny, tmp_path, monkeypatch):
    replace_file = os.replace

    def replace_unless_model_json(source, destination):
        if Path(destination).name == "model.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        replace_file(source, destination)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", replace_unless_model_json)
        workflows.train(scans, tmp_path / "model", max_epochs=1, checkpoint_seconds=0.05, **tiny)
    assert torch.load(tmp_path / "model.run/checkpoint.pt")["schedule"]["step"] > 0
    assert Model.load(workflows.train(scans, tmp_path / "model", max_epochs=1, **tiny)).training["steps"] == 50


@pytest.mark.slow
def test_a_nan_loss_is_rolled_back(scans, tiny, tmp_path, capsys):
    with patch_loss_with_nan({20}):
        model = workflows.train(scans, tmp_path / "model", max_epochs=1, **tiny)
    assert "NaN" in capsys.readouterr().out
    assert all(value.isfinite().all() for value in load_weights(model).values())


def test_a_persistent_nan_loss_keeps_the_previous_model(scans, reference_model, tiny, tmp_path):
    shutil.copytree(reference_model, tmp_path / "model")
    with patch_loss_with_nan(range(3, 100)), pytest.raises(InputError, match="NaN"):
        workflows.train(scans, tmp_path / "model", max_epochs=1, **tiny)
    assert_same_weights(tmp_path / "model", reference_model)


def test_a_withdrawn_patient_is_removed_from_the_cache(photos, tmp_path):
    table = shutil.copytree(photos.parent, tmp_path / "raw") / "cases.csv"
    (tmp_path / "model.run/cache").mkdir(parents=True)
    (tmp_path / "model.run/cache/0123abcd.image.npy").touch()  # The file name format of earlier releases.

    def list_cached_images():
        settings = {"dataset_dir": table, "model_dir": tmp_path / "model", "width": 4, "spacing": 1}
        workflow = workflows.open_workflow("claw_unet", ["train.json"], **settings)
        for split in ("train", "validate"):
            workflow.parser.get_parsed_content(f"{split}::dataset")
        workflow.finalize()
        return set((tmp_path / "model.run/cache").rglob("*.image.npy"))

    before = list_cached_images()
    table.write_text("".join(line for line in table.read_text().splitlines(True) if "eye_002" not in line))
    after = list_cached_images()
    assert (len(before), len(after)) == (8, 7) and after < before


def test_a_concurrent_run_on_the_directory_is_rejected(scans, tmp_path):
    (tmp_path / "model.run").mkdir()
    with FileLock(tmp_path / "model.run/run.lock"), pytest.raises(InputError, match="Another process"):
        workflows.train(scans, tmp_path / "model")


def test_a_model_of_real_data_is_never_overwritten(scans, real_ct_model, tmp_path):
    for fold in (None, 0):
        with pytest.raises(InputError, match="trained model"):
            workflows.train(scans, real_ct_model, fold=fold)
    (tmp_path / "model.pt").write_text("written by another program")
    with pytest.raises(InputError, match="trained model"):
        workflows.train(scans, tmp_path)


def test_the_model_directory_contains_no_patient_or_path(ct_model):
    assert sorted(file.name for file in ct_model.iterdir()) == ["model.json", "model.pt"]
    for file in ct_model.iterdir():
        assert b"phantom_" not in file.read_bytes() and bytes(ct_model.parent) not in file.read_bytes()
    assert "checksums" not in Model.load(ct_model).trained_on
    run_directory = ct_model.with_suffix(".run")
    assert any((run_directory / "tensorboard").iterdir()) and (run_directory / "report.html").exists()


def test_the_learning_rate_decays_to_zero_and_the_loss_decreases(ct_model):
    steps = read_history(ct_model)["steps"]
    rates, losses = ([step[name] for step in steps] for name in ("learning_rate", "loss"))
    assert rates[0] < max(rates) / 3 and rates[-1] < max(rates) / 100
    assert sum(losses[-20:]) < 0.7 * sum(losses[:20])


@pytest.mark.slow
def test_folds_score_each_patient_once_and_segment_as_an_ensemble(scans, tiny, tmp_path):
    for fold, overrides in enumerate(({"context": 1, "hu_range": (-99, 99)}, {})):
        workflows.train(scans, tmp_path / "model", max_epochs=1, fold=fold, folds=2, **tiny, **overrides)
    scored = [line.split(",")[0] for line in (tmp_path / "model.run/out_of_fold.csv").read_text().splitlines()[1:]]
    assert sorted(scored) == [f"phantom_{number:03}" for number in (1, 2, 3, 4, 6, 7, 8, 9)]
    assert len(Model.load(tmp_path / "model").members) == 2
    assert Segmenter(tmp_path / "model")(scans.parent / "images/phantom_005").shape == (96, 96, 10)


@pytest.mark.slow
def test_fine_tuning_starts_from_the_parent(scans, reference_model, tiny, tmp_path):
    settings = {name: value for name, value in tiny.items() if name not in ("architecture", "width")}
    model = workflows.train(
        scans, tmp_path / "model", max_epochs=1, init_from=reference_model, learning_rate=1e-9, **settings
    )
    kernels, parent_kernels = (
        [value for value in load_weights(directory).values() if value.ndim == 4]
        for directory in (model, reference_model)
    )
    assert kernels
    torch.testing.assert_close(kernels, parent_kernels, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_a_model_of_all_planes_segments_as_it_was_validated(scans, tiny, tmp_path):
    settings = tiny | {"width": 8, "batch_size": 4, "max_epochs": 2, "all_planes": True, "spacing": 6}
    model = workflows.train(scans, tmp_path / "model", **settings)
    parser = workflows.open_workflow("csa_dpunet", ["inference.json"], model_dir=model).parser
    image = parser.get_parsed_content("preprocessing")({"image": scans.parent / "images/phantom_005"})["image"]
    assert parser.get_parsed_content("inferer::all_planes")
    assert image.shape[1:] == (20, 59, 59)  # 120 x 352 x 352 mm in voxels of 6 mm.
    description = model / "model.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"threshold": 0.35, "min_size": 0}))
    workflows.evaluate(*(tmp_path / "model.run/data").iterdir(), model, tmp_path / "out", split="val")
    dice, training = json.loads((tmp_path / "out/summary.json").read_text())["dice"], Model.load(model).training
    assert dice == pytest.approx(training["validation_dice"], abs=1e-3) and dice > 0
    assert min(training["label_dice"].values()) > 0  # Empty masks would agree trivially.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a script needs a main guard")
def test_a_plain_script_gets_the_same_weights_with_loader_processes(scans, reference_model, tiny, tmp_path):
    settings = tiny | TWO_SHORT_EPOCHS | {"train::dataloader::num_workers": 2}
    call = f"workflows.train({str(scans)!r}, 'model', **{settings})"
    (tmp_path / "script.py").write_text(f"from pipeline import workflows\n{call}")
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True, timeout=600)
    assert_same_weights(tmp_path / "model", reference_model)


@pytest.mark.slow
@pytest.mark.parametrize("cascade", [False, True])
def test_two_processes_train_one_model(scans, tmp_path, cascade):
    """With the default architecture and periodic validation, which must both work under DistributedDataParallel."""
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    settings = {"width": 4, "patch_size": 32, "batch_size": 2, "spacing": 12, "max_epochs": 1, "max_minutes": 60}
    setup = "handlers.save_rank_state(@train::trainer, @network)"
    process = run_bundle(tmp_path, scans, settings | {"cascade": cascade}, setup=setup, launcher=torchrun)
    assert process.returncode == 0, process.stderr
    assert Model.load(tmp_path / "model").training["steps"] == 50
    assert not (tmp_path / "model.run/checkpoint.pt").exists()
    assert len(read_history(tmp_path / "model")["validation"]) > 1
    first, second = (torch.load(tmp_path / f"rank_{rank}.pt") for rank in (0, 1))
    assert not torch.equal(first["batch"]["image"], second["batch"]["image"])
    torch.testing.assert_close(first["parameters"], second["parameters"], rtol=0, atol=0)


@pytest.mark.gpu
def test_mixed_precision_training_decreases_the_loss(scans, tmp_path):
    model = workflows.train(
        scans, tmp_path / "model", width=8, patch_size=32, batch_size=4, max_epochs=4, device="cuda"
    )
    steps = read_history(model)["steps"]
    assert steps[-1]["loss"] < steps[0]["loss"]
