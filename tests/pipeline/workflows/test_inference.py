"""Segmenting and evaluating, as users call them."""

import csv
import json
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigWorkflow, verify_net_in_out
from monai.transforms import LoadImage
from PIL import Image

from data_prep.errors import InputError
from data_prep.images import read_scan
from pipeline import Segmenter, bundle
from pipeline.cli import main
from pipeline.model import Model
from pipeline.reader import ScanReader


def run_dualclaw(*arguments):
    return main([str(word) for word in arguments])


def read_results(out):
    with (out / "results.csv").open(encoding="utf-8-sig") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def run_monai_bundle(config, *arguments, cwd=None):
    file = bundle.get_bundle_root("csa_dpunet") / "configs" / config
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", file, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


@pytest.fixture
def series(scans):
    return scans.parent / "images/phantom_005"


@pytest.fixture
def user_nifti(series, tmp_path):
    """The series as another program would save it: other axes, and no mark of being a sample."""
    scan = read_scan(series)
    image = nibabel.Nifti1Image(scan.array, scan.affine).as_reoriented([[2, -1], [0, 1], [1, -1]])
    nibabel.save(image, tmp_path / "user.nii.gz")
    return tmp_path / "user.nii.gz"


@pytest.mark.parametrize("name", ["csa_dpunet", "claw_unet"])
@pytest.mark.parametrize(("config", "kind"), [("train", "train"), ("inference", "infer"), ("evaluate", "infer")])
@pytest.mark.slow
def test_the_bundles_have_monais_properties(name, config, kind, request, tmp_path):
    model = request.getfixturevalue("photo_model" if name == "claw_unet" else "ct_model")
    file = str(bundle.get_bundle_root(name) / f"configs/{config}.json")
    workflow = ConfigWorkflow(file, workflow_type=kind, model_dir=tmp_path / "model" if kind == "train" else model)
    workflow.initialize()
    assert workflow.check_properties() == []
    workflow.finalize()


def test_the_reader_serves_monais_own_loader(series):
    image, scan = LoadImage(ScanReader(), ensure_channel_first=True)(series), read_scan(series)
    assert np.array_equal(image[0], scan.array) and np.allclose(image.affine, scan.affine)


def test_dicom_nifti_and_arrays_give_one_mask(real_ct_model, series, user_nifti, tmp_path):
    assert run_dualclaw("segment", series, "--model", real_ct_model, "--out", tmp_path / "a", "--formats", "seg") == 0
    assert run_dualclaw("segment", user_nifti, "--model", real_ct_model, "--out", tmp_path / "b") == 0
    from_dicom, from_nifti = (nibabel.load(*(tmp_path / out / "masks").iterdir()) for out in "ab")
    assert np.allclose(from_nifti.affine, nibabel.load(user_nifti).affine) and any((tmp_path / "a/dicom").iterdir())
    assert from_dicom.get_fdata().any()
    assert np.array_equal(*(nibabel.as_closest_canonical(mask).get_fdata() for mask in (from_dicom, from_nifti)))
    segment, scan = Segmenter(real_ct_model), read_scan(series)
    assert np.array_equal(segment(series), from_dicom.get_fdata())
    assert np.array_equal(segment(scan.array, spacing=scan.spacing), from_dicom.get_fdata())
    with pytest.raises(InputError, match="needs its geometry"):
        segment(scan.array)


def test_a_photo_array_in_any_type_gives_the_files_mask(photo_model, photos):
    segment, file = Segmenter(photo_model, trial=True), photos.parent / "images/eye_005.png"
    pixels, mask = np.asarray(Image.open(file)), segment(file)
    assert mask.shape == (96, 128) and mask.any()
    assert np.array_equal(segment(pixels), mask) and np.mean(segment(pixels / 255) != mask) < 1e-3


def test_scale_undoes_another_magnification(photo_model, photos):
    photo = Image.open(photos.parent / "images/eye_005.png")
    large = np.asarray(photo.resize((384, 288), Image.Resampling.LANCZOS))
    mask = Segmenter(photo_model, trial=True)(np.asarray(photo))
    assert np.mean(Segmenter(photo_model, trial=True, scale=1 / 3)(large)[1::3, 1::3] != mask) < 0.02


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_half_precision_matches_the_unfused_network(photo_model, photos, device):
    file = photos.parent / "images/eye_005.png"
    unfused = Segmenter(photo_model, device="cpu")
    unfused.predictor.network = Model.load(photo_model).load_network()
    assert np.mean(Segmenter(photo_model, device=device, precision="bf16")(file) != unfused(file)) < 0.005


def test_a_sample_model_rejects_other_scans_unless_it_is_a_trial(ct_model, user_nifti, tmp_path, capsys):
    arguments = ("segment", user_nifti, "--model", ct_model, "--out", tmp_path / "out")
    assert run_dualclaw(*arguments) == 1 and not (tmp_path / "out/masks").exists()
    message = capsys.readouterr().err
    assert "dualclaw train" in message and "--trial true" in message
    assert run_dualclaw(*arguments, "--trial", "true") == 0 and read_results(tmp_path / "out")["user"]["trial"] == "yes"


def test_rejected_cases_stop_no_others_and_finished_cases_are_skipped(ct_model, scans, photos, tmp_path, capsys):
    for name in ("phantom_001", "phantom_002"):
        shutil.copytree(scans.parent / "images" / name, tmp_path / "in" / name)
    corrupt_file = tmp_path / "in/phantom_001/0003.dcm"
    corrupt_file.write_bytes(corrupt_file.read_bytes()[:-500])
    shutil.copy(photos.parent / "images/eye_001.png", tmp_path / "in")
    for summary in ("1 segmented, 0 done before, 2 refused", "0 segmented, 1 done before, 2 refused"):
        assert run_dualclaw("segment", tmp_path / "in", "--model", ct_model, "--out", tmp_path / "out") == 1
        assert summary in capsys.readouterr().out
    reasons = " ".join(row["reason"] for row in read_results(tmp_path / "out").values())
    assert "0003.dcm" in reasons and "a photo" in reasons and len(list((tmp_path / "out/masks").iterdir())) == 1


def test_an_out_of_distribution_spacing_is_doubtful(real_ct_model, series, tmp_path):
    scan = read_scan(series)
    nibabel.save(nibabel.Nifti1Image(scan.array, scan.affine @ np.diag([1, 1, 3, 1])), tmp_path / "thick.nii")
    run_dualclaw("segment", tmp_path / "thick.nii", "--model", real_ct_model, "--out", tmp_path / "out")
    row = read_results(tmp_path / "out")["thick"]
    assert row["status"] == "doubtful" and "slice spacing" in row["reason"]


def test_evaluation_scores_the_test_cases_by_the_definition(photo_model, photos, tmp_path):
    assert run_dualclaw("evaluate", photos, "--model", photo_model, "--out", tmp_path) == 0
    summary, scores = json.loads((tmp_path / "summary.json").read_text()), []
    for name in ("eye_005.png", "eye_010.png"):
        prediction, reference = (
            np.asarray(Image.open(directory / name)) > 0 for directory in (tmp_path / "masks", photos.parent / "labels")
        )
        scores.append(2 * (prediction & reference).sum() / (prediction.sum() + reference.sum()))
    assert (summary["split"], summary["cases"]) == ("test", 2)
    assert summary["dice"] == pytest.approx(np.mean(scores), abs=1e-4) and summary["dice"] > 0.3


def test_training_cases_are_never_scored_as_test_cases(photo_model, photos, tmp_path):
    for kind in ("images", "labels"):  # Without the table, nothing says which were the test cases.
        shutil.copytree(photos.parent / kind, tmp_path / "in" / kind)
    assert run_dualclaw("evaluate", tmp_path / "in", "--model", photo_model, "--out", tmp_path / "out") == 0
    assert sorted(read_results(tmp_path / "out")) == ["eye_005", "eye_010"]


def test_missing_corrupt_or_executable_weights_are_rejected(ct_model, series, tmp_path):
    class MaliciousPickle:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(InputError, match="no trained model"):
        Segmenter(tmp_path)
    model = shutil.copytree(ct_model, tmp_path / "model")
    for content in ({"head.weight": torch.zeros(1)}, MaliciousPickle()):
        torch.save(content, model / "model.pt")
        with pytest.raises(InputError, match="corrupt"):
            Segmenter(model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_the_bundle_command_takes_paths_as_typed(ct_model, series, tmp_path):
    shutil.copytree(series, tmp_path / "1_001")
    arguments = ["--run_id", "inference", "--dataset_dir", "1_001", "--output_dir=out#2", "--model_dir", ct_model]
    assert (
        run_monai_bundle("inference.json", *arguments, "--formats", "nifti,probabilities", cwd=tmp_path).returncode == 0
    )
    assert any((tmp_path / "out#2/probabilities").iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--max_minute", "1"], "Did you mean --max_minutes?"), (["--dataset_dir", "nowhere"], "nowhere")],
)
@pytest.mark.slow
def test_the_bundle_command_gives_one_message(arguments, message):
    process = run_monai_bundle("train.json", *arguments)
    assert process.returncode == 1 and message in process.stderr.splitlines()[-1] and "Traceback" not in process.stderr


def test_help_and_usage_errors_do_not_import_torch():
    script = """
import sys
from pipeline.cli import main
for words in ("--help", "train x --model m --max-minute 1", "segment x --model m --out o"):
    try:
        main(words.split())
    except SystemExit:
        pass
sys.exit("torch" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (
        process.returncode == 0
        and "Did you mean --max-minutes?" in process.stderr
        and "no trained model" in process.stderr
    )


@pytest.mark.parametrize("name", ["csa_dpunet", "claw_unet"])
def test_monai_verifies_the_network_against_the_metadata(name, request):
    model = request.getfixturevalue("photo_model" if name == "claw_unet" else "ct_model")
    configs = bundle.get_bundle_root(name) / "configs"
    files = {"meta_file": str(configs / "metadata.json"), "config_file": str(configs / "inference.json")}
    verify_net_in_out("network_def", **files, device="cpu", n=2, model_dir=model)
    with pytest.raises(ValueError, match="channel"):
        verify_net_in_out(
            "network_def",
            **files,
            device="cpu",
            n=2,
            model_dir=model,
            **{"_meta_#network_data_format#outputs#pred#num_channels": 7},
        )
