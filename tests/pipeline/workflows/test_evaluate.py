import csv
import shutil

import numpy as np
import pytest
from PIL import Image

from data_prep.convert import convert
from data_prep.dataset import load_dataset
from data_prep.images import read_scan
from data_prep.utils.storage import read_json
from pipeline.cli import main
from pipeline.inference.cases import find_cases_to_evaluate
from pipeline.metrics.image_hash import compute_image_hash
from pipeline.metrics.training_record import write_training_record
from pipeline.model import Model


@pytest.fixture
def source(photos, tmp_path):
    """A copy of the training source, whose test cases are eye_005 and eye_010."""
    return shutil.copytree(photos.parent, tmp_path / "source")


def run_evaluate(source, model, output_directory, *arguments):
    status = main(["evaluate", str(source), "--model", str(model), "--out", str(output_directory), *arguments])
    return status, read_json(output_directory / "summary.json")


def compute_dice(source, output_directory, name):
    paths = output_directory / f"masks/{name}.png", source / f"labels/{name}.png"
    prediction, reference = (np.asarray(Image.open(path)) > 0 for path in paths)
    return 2 * (prediction & reference).sum() / (prediction.sum() + reference.sum())


def test_rejected_test_cases_count_and_rejected_training_cases_do_not(source, photo_model, tmp_path):
    for name in ("eye_001", "eye_002"):
        (source / f"labels/{name}.png").unlink()
    (source / "images/eye_010.png").write_bytes(b"corrupt")
    convert(source / "cases.csv", tmp_path / "prepared")
    for dataset in (source, tmp_path / "prepared"):
        output_directory = tmp_path / f"{dataset.name}_scores"
        status, summary = run_evaluate(dataset, photo_model, output_directory)
        assert (status, summary["cases"], list(summary["missed"])) == (1, 2, ["eye_010"])
        assert summary["dice"] == pytest.approx(compute_dice(source, output_directory, "eye_005") / 2)
    main(["score", str(output_directory), str(dataset), "--out", str(tmp_path / "rescored")])
    assert read_json(tmp_path / "rescored/summary.json")["dice"] == pytest.approx(summary["dice"])


def test_the_raw_training_source_keeps_the_splits_that_conversion_assigned(source, photo_model, tmp_path):
    (source / "cases.csv").unlink()
    convert(source, tmp_path / "prepared")
    cases = load_dataset(tmp_path / "prepared").cases
    hashes = [
        (case.name, case.patient, compute_image_hash(read_scan(case.image))) for case in cases if case.split != "test"
    ]
    model = shutil.copytree(photo_model, tmp_path / "model")
    write_training_record(tmp_path / "model.run", tmp_path / "prepared", hashes)
    (source / f"labels/{hashes[1][0]}.png").unlink()
    for split in (None, "val"):
        selection = find_cases_to_evaluate(Model.load(model), source, model, {}, split)
        names = [entry.name for entry in (*selection.cases, *selection.refused)]
        assert selection.split == (split or "test")
        assert sorted(names) == [case.name for case in cases if case.split == selection.split]


def test_overlap_is_excluded_and_stated_without_real_names(source, photo_model, tmp_path, capsys):
    for kind, suffix in (("images", "jpg"), ("labels", "png")):
        Image.open(source / kind / "eye_002.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(
            source / f"Miller_{kind}.{suffix}"
        )
        shutil.copy(source / kind / "eye_005.png", source / f"Meyer_{kind}.png")
    (source / "external.csv").write_text(
        "image,label,patient\n"
        "Miller_images.jpg,Miller_labels.png,Miller\n"
        "Meyer_images.png,Meyer_labels.png,eye_001\n"
        "images/eye_010.png,labels/eye_010.png,Schmidt\n"
    )
    _, summary = run_evaluate(source / "external.csv", photo_model, tmp_path / "out", "--pseudonymise", "--trial")
    key, overlap = read_json(tmp_path / "out.key.json"), summary["training_overlap"]
    causes = {key["cases"][name]["name"].split("_")[0]: cause for name, cause in overlap["cases"].items()}
    assert (summary["split"], summary["cases"], overlap["check"]) == ("held_out", 1, "complete")
    assert causes == {"Miller": "image", "Meyer": "patient"}
    with (tmp_path / "out/metrics.csv").open(encoding="utf-8-sig") as file:
        assert key["patients"][next(csv.DictReader(file))["patient"]] == "Schmidt"
    terminal, report = capsys.readouterr().out, (tmp_path / "out/report.html").read_text()
    assert all(notice in terminal and notice in report for notice in summary["notices"])
    contents = b"".join(
        bytes(path.relative_to(tmp_path)) + path.read_bytes()
        for path in (tmp_path / "out").rglob("*")
        if path.is_file()
    )
    assert not [text for text in (b"Miller", b"Meyer", b"Schmidt", b"eye_0", bytes(source)) if text in contents]


def test_without_the_run_directory_overlap_is_unchecked_and_cases_are_not_called_test(source, photo_model, tmp_path):
    model = shutil.copytree(photo_model, tmp_path / "model")
    (source / "single.csv").write_text("image,label\nimages/eye_005.png,labels/eye_005.png\n")
    _, summary = run_evaluate(source / "single.csv", model, tmp_path / "out")
    assert (summary["split"], summary["training_overlap"]["check"]) == ("unmarked", "unavailable")
    assert "could not be checked" in (tmp_path / "out/report.html").read_text()
