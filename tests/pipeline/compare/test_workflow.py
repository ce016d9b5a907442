import csv

import pytest

from data_prep.convert import convert
from data_prep.errors import InputError
from data_prep.samples import write_sample
from data_prep.utils.storage import read_json
from pipeline import workflows
from pipeline.cli import main
from pipeline.compare import runs
from pipeline.model import Model
from pipeline.training.handlers.learning_rate import Budget

TINY_OPTIONS = ["--width", "4", "--batch-size", "2", "--max-epochs", "1"]


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def run_compare(tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "steps_per_epoch", 2)
    return lambda source, networks, *arguments: main(
        ["compare", str(source), "--architectures", networks, "--out", str(tmp_path / "out"), *TINY_OPTIONS, *arguments]
    )


def test_an_interrupted_comparison_resumes_only_under_its_stored_conditions(tmp_path, run_compare, monkeypatch, capsys):
    source, output_directory = write_sample("vessels", tmp_path / "data", cases=6, shape=(80, 80)), tmp_path / "out"
    train, started_networks = workflows.train, []

    def train_with_failures(*args, **settings):
        started_networks.append(settings["architecture"])
        if len(started_networks) == 2:
            raise KeyboardInterrupt
        if settings["architecture"] == "resunet":
            raise InputError("The loss is <b>not</b> a number.")
        return train(*args, **settings)

    monkeypatch.setattr(workflows, "train", train_with_failures)
    assert run_compare(source, "unet,claw_unet,resunet") == 130
    assert run_compare(source, "unet,claw_unet,resunet") == 1
    assert started_networks == ["unet", "claw_unet", "claw_unet", "resunet"]

    table, page = read_csv_rows(output_directory / "table.csv"), (output_directory / "report.html").read_text()
    assert [(row["network"], row["steps"]) for row in table] == [("unet", "2"), ("claw_unet", "2")]
    assert "resunet is skipped" in page
    assert "&lt;b&gt;not" in page
    assert page.count("data:image/png") == 3
    unet, claw = (Model.load(output_directory / "models" / name / "seed_0") for name in ("unet", "claw_unet"))
    assert unet.plan.replace_settings(architecture="claw_unet") == claw.plan
    assert int(table[0]["parameters"]) == sum(weights.numel() for weights in unet.load_network().parameters())
    assert (
        main(
            ["score", str(output_directory / "predictions/unet/seed_0"), str(source), "--out", str(tmp_path / "again")]
        )
        == 0
    )
    assert read_json(tmp_path / "again/summary.json")["dice"] == pytest.approx(float(table[0]["dice"]))

    assert run_compare(source, "claw_unet,unet", "--seeds", "2") == 0
    assert started_networks[4:] == ["claw_unet", "unet"]
    assert Model.load(output_directory / "models/unet/seed_1").compute_digest() != unet.compute_digest()
    assert "SD between seeds" in (output_directory / "table.md").read_text()

    assert run_compare(source, "unet,claw_unet", "--max-epochs", "2") == 1
    assert "max_epochs was 1" in capsys.readouterr().err


def test_folds_score_each_patient_once_with_a_model_not_trained_on_them(tmp_path, run_compare, monkeypatch):
    source, output_directory = write_sample("ct", tmp_path / "data", cases=5, shape=(48, 48, 6)), tmp_path / "out"
    loaded_directories, load_model = [], runs.load_with_default_postprocessing
    monkeypatch.setattr(
        runs,
        "load_with_default_postprocessing",
        lambda directory: loaded_directories.append(directory) or load_model(directory),
    )
    assert run_compare(source, "unet,dpunet", "--folds", "2", "--patch-size", "32") == 0
    scores = read_csv_rows(output_directory / "scores.csv")
    assert [row["case"] for row in scores] == [f"phantom_00{number}" for number in (1, 2, 3, 4)] * 2
    for row in scores:
        splits = read_json(output_directory / "models" / row["network"] / f"seed_0.run/fold_{row['fold']}/run.json")[
            "splits"
        ]
        assert row["case"] not in splits["train"]
    assert len(loaded_directories) == 4


def test_a_pseudonymised_comparison_counts_a_rejected_test_case_and_leaks_no_name(tmp_path, run_compare):
    source, output_directory = write_sample("vessels", tmp_path / "Smith", cases=6, shape=(48, 48)), tmp_path / "out"
    source.write_text(source.read_text() + "images/missing.png,labels/missing.png,Miller,test\n")
    convert(source, tmp_path / "prepared")
    assert run_compare(tmp_path / "prepared", "unet,dpunet", "--patch-size", "32", "--pseudonymise") == 0
    patients = read_json(tmp_path / "out.key.json")["patients"]
    scores = {patients[row["patient"]]: row["status"] for row in read_csv_rows(output_directory / "scores.csv")}
    assert scores == {"eye_006": "scored", "Miller": "missed"}
    contents = b"".join(bytes(path) + path.read_bytes() for path in output_directory.rglob("*") if path.is_file())
    assert not [text for text in (b"eye_00", b"Smith", b"Miller") if text in contents]


def test_a_directory_of_other_files_is_rejected(tmp_path, run_compare, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/table.csv").write_text("user data")
    assert run_compare(tmp_path, "unet,dpunet") == 1
    assert "already holds other data" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["table.csv"]
