import subprocess
import sys

import nibabel
import numpy as np
import pytest
from PIL import Image

from data_prep.convert import convert
from data_prep.samples import write_sample
from data_prep.utils.storage import read_json
from pipeline.cli import main


def write_stripe(path, width):
    """A mask of ``width`` columns. Against one of 4, a width of 1 has a Dice of 0.4."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.tile(np.uint8(255) * (np.arange(8) < width), (8, 1))).save(path)


@pytest.fixture
def run_score(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        status = main(["score", *map(str, arguments), "--out", "out"])
        file = tmp_path / "out/summary.json"
        return status, read_json(file) if file.exists() else None, capsys.readouterr().err

    return run_command


@pytest.mark.parametrize(
    ("prediction", "reference", "arguments"),
    [
        ("p/{}.png", "t/{}.png", "p t"),
        ("p/masks/{}.png", "t/{}.bmp", "p t"),
        ("p/{}_pred.png", "t/{}_gt.png", "p t"),
        ("p/{}.png", "t/{}_manual1.png", "p t"),
        ("p/{}/pred.png", "t/{}/mask.png", "p t"),
        ("t/{}_pred.png", "t/{}_gt.png", "t t --true-suffix _gt"),
        ("t/{}_pred.png", "t/{}_gt.png", "t t --true-suffix gt --predicted-suffix pred"),
    ],
)
def test_masks_pair_by_name(tmp_path, run_score, prediction, reference, arguments):
    for name, predicted_width, reference_width in (("case_1", 1, 4), ("case_1_2", 6, 6), ("case_10", 2, 2)):
        write_stripe(tmp_path / prediction.format(name), predicted_width)
        write_stripe(tmp_path / reference.format(name), reference_width)
    status, summary, _ = run_score(*arguments.split())
    assert (status, summary["cases"], summary["dice"]) == (0, 3, pytest.approx(0.8))


def test_two_files_pair_regardless_of_name_but_different_cases_do_not(tmp_path, run_score):
    write_stripe(tmp_path / "p/eye_11L.png", 1)
    write_stripe(tmp_path / "t/eye_12L.png", 4)
    assert "is named after a case" in run_score("p", "t")[2]
    assert run_score("p/eye_11L.png", "t/eye_12L.png")[1]["dice"] == pytest.approx(0.4)


def test_two_prediction_suffixes_require_the_suffix_option(tmp_path, run_score):
    for name, width in (("t/a", 4), ("p/a_unet", 1), ("p/a_claw", 4)):
        write_stripe(tmp_path / f"{name}.png", width)
    assert "'_claw', '_unet'" in run_score("p", "t")[2]
    assert run_score("p", "t", "--predicted-suffix", "_unet")[1]["dice"] == pytest.approx(0.4)


def test_a_missing_or_corrupt_mask_counts_as_zero_and_fails_the_command(tmp_path, run_score):
    for name in ("t/a", "t/b", "t/c", "p/a"):
        write_stripe(tmp_path / f"{name}.png", 4)
    (tmp_path / "p/b.png").write_bytes(b"not an image")
    status, summary, error = run_score("p", "t")
    assert (status, summary["dice"], list(summary["missed"])) == (1, pytest.approx(1 / 3), ["b", "c"])
    assert "b.png" in error


def test_volumes_are_aligned_by_geometry_and_never_by_shape_alone(tmp_path, run_score):
    mask = np.zeros((9, 9, 9), np.uint8)
    mask[1:3, 2:6, 5:8], mask[7, 7, 1] = 1, 4
    reference = nibabel.Nifti1Image(mask, np.diag([1, 2, 3, 1]))
    translated = nibabel.Nifti1Image(mask, reference.affine + 30 * np.eye(4, k=3))
    reoriented = reference.as_reoriented(np.array([[2, -1], [0, 1], [1, -1]]))
    for name, image in (("true", reference), ("reoriented", reoriented), ("translated", translated)):
        nibabel.save(image, tmp_path / f"{name}.nii.gz")
    _, summary, _ = run_score("reoriented.nii.gz", "true.nii.gz")
    assert (summary["dice"], summary["distance_unit"], list(summary["labels"])) == (1, "mm", ["label_1", "label_4"])
    status, summary, error = run_score("translated.nii.gz", "true.nii.gz")
    assert (status, summary["dice"]) == (1, 0)
    assert "lies elsewhere" in error


def test_a_table_or_a_prepared_set_gives_its_test_cases(tmp_path, run_score):
    table = write_sample("ct", tmp_path / "raw", cases=3, shape=(48, 48, 6))
    convert(table, tmp_path / "prepared")
    for reference, options, case_count in ((table, (), 1), ("prepared", (), 1), ("raw", ("--split", "all"), 3)):
        status, summary, _ = run_score("raw/labels", reference, *options)
        assert (status, summary["cases"], summary["dice"]) == (0, case_count, 1)


def test_other_files_are_not_overwritten(tmp_path, run_score):
    write_stripe(tmp_path / "t/a.png", 4)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/metrics.csv").write_text("user data")
    assert "already holds other data" in run_score("t", "t")[2]
    assert (tmp_path / "out/metrics.csv").read_text() == "user data"


def test_scoring_needs_no_torch(tmp_path):
    write_stripe(tmp_path / "a.png", 4)
    code = "import sys, pipeline.cli as c; sys.exit(c.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "score", "a.png", "a.png", "--out", "out"], cwd=tmp_path, check=True)


def test_chase_db1s_second_observer(real_data, run_score):
    status, summary, _ = run_score(real_data / "chase_db1", real_data / "chase_db1/cases.csv")
    assert (status, summary["cases"], summary["patients"], round(summary["dice"], 3)) == (0, 8, 4, 0.798)
