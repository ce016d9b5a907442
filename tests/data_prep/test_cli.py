import subprocess
import sys

import pytest

from data_prep.cli import main
from data_prep.dataset import load_dataset
from data_prep.images import read_scan
from tests.data_prep.factories import write_pairs, write_series


def run(*arguments):
    return main(list(map(str, arguments)))


@pytest.mark.parametrize(("kind", "modality"), [("ct", "ct"), ("vessels", "photo")])
def test_sample_convert_check(tmp_path, kind, modality):
    assert run("sample", kind, "--out", tmp_path / "raw", "--cases", 2) == 0
    assert run("convert", tmp_path / "raw", "--out", tmp_path / "set") == 0
    assert run("check", tmp_path / "set") == 0
    dataset = load_dataset(tmp_path / "set")
    scan = read_scan(dataset.cases[0].image)
    assert (dataset.modality, scan.modality, dataset.synthetic, scan.synthetic) == (modality, modality, True, True)


def test_inspect_decodes_no_pixels_and_prints_no_control_characters(tmp_path, capsys, monkeypatch):
    write_series(tmp_path / "a\x1b[2J", SeriesDescription="Portal")
    write_series(tmp_path / "b", Modality="MR")
    monkeypatch.setattr("data_prep.dicom.series.Series.read", lambda self: pytest.fail("pixels were decoded"))
    assert run("inspect", tmp_path, "--modality", "CT") == 0
    printed = capsys.readouterr().out
    assert "ct 10x12x6 at 0.5x0.8x2.5 mm, series 2 Portal" in printed
    assert "MR does not match --modality" in printed
    assert "\x1b" not in printed


def test_inspect_pseudonymise_shows_no_identifiers_and_writes_no_key(tmp_path, capsys):
    source = tmp_path / "Secret ward"
    write_series(source / "Secret1", PatientID="SecretID", SeriesDescription="Secret portal")
    write_series(source / "Secret2", PatientID="SecretID2", SeriesNumber=9, SeriesDescription="Secret native")
    (write_pairs(source / "Secret3", range(2)) / "labels/c1.nii.gz").rename(source / "Secret3/labels/Secret4.nii.gz")
    assert run("inspect", source, "--pseudonymise", "--series", 2) == 1
    (source / "cases.csv").write_text("image\nSecret5\n")
    assert run("inspect", source, "--pseudonymise") == 1
    printed = "".join(capsys.readouterr())
    assert all(text in printed for text in ("patient_", "Error: ", "Refused case_", "line 2"))
    assert "Secret" not in printed
    assert list(tmp_path.iterdir()) == [source]


def test_a_refusal_is_summed_up_and_fails_convert_and_check(tmp_path, capsys):
    (write_pairs(tmp_path / "raw", range(3)) / "labels/c1.nii.gz").unlink()
    assert run("convert", tmp_path / "raw", "--out", tmp_path / "set") == 1
    printed = capsys.readouterr()
    assert "2 converted, 0 skipped as unchanged, 1 refused" in printed.out
    assert "Converting" in printed.err
    assert run("check", tmp_path / "set") == 1
    assert "No label was found" in capsys.readouterr().out


@pytest.mark.parametrize("option", [["--test-share", "20"], ["--window", "wide"], ["--structure", "=a"], []])
def test_a_mistake_gets_one_line(tmp_path, capsys, option):
    assert run("convert", tmp_path / "typo", "--out", tmp_path / "set", *option) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert (option[0] if option else "typo") in line
    assert not (tmp_path / "set").exists()


def test_plain_dicom_converts_without_heavy_imports(tmp_path):
    write_series(tmp_path / "raw")
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "data_prep",
        "convert",
        tmp_path / "raw",
        "--out",
        tmp_path / "set",
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "pydicom" in imported
    assert imported.isdisjoint({"torch", "monai", "SimpleITK", "highdicom", "scipy.ndimage", "skimage"})
