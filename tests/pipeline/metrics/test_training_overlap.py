import io
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from data_prep.case import Case
from data_prep.dataset import load_dataset
from data_prep.dataset.pseudonyms import Pseudonyms
from data_prep.discovery.sources import find_cases
from data_prep.images import read_scan
from data_prep.scan import Scan
from pipeline.metrics.image_hash import compute_image_hash, compute_similarities, select_matches
from pipeline.metrics.training_overlap import OverlapDetector, summarise_overlap
from pipeline.metrics.training_record import (
    TrainingCase,
    TrainingRecord,
    compute_legacy_checksum,
    load_training_record,
    write_training_record,
)
from pipeline.model import Model


@pytest.fixture(scope="module")
def photo_scans(photos):
    return [case.read() for case in find_cases(photos, labelled=False).cases[:5]]


def compress_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=60)
    return Image.open(file)


def find_matches(scan, originals):
    return np.flatnonzero(select_matches(compute_similarities(scan, list(map(compute_image_hash, originals))))).tolist()


def make_case(name, patient, scan):
    return Case(name=name, source=f"data/{name}.png", patient=patient, fingerprinter=str, reader=lambda: scan)


def make_record(**patients_and_scans):
    entries = patients_and_scans.items()
    return TrainingRecord(
        [TrainingCase(name, patient, compute_image_hash(scan), "set") for name, (patient, scan) in entries]
    )


@pytest.mark.parametrize(
    "modify",
    [
        compress_jpeg,
        lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        lambda image: image.transpose(Image.Transpose.ROTATE_90),
        lambda image: image.rotate(25, Image.Resampling.BILINEAR, expand=True),
        lambda image: compress_jpeg(image.resize((80, 80))),
    ],
)
def test_a_modified_photo_matches_only_its_original(photo_scans, modify):
    copy = replace(photo_scans[1], array=np.asarray(modify(Image.fromarray(photo_scans[1].array))))
    assert find_matches(copy, photo_scans) == [1]


def test_equal_shape_and_sum_is_no_match(photo_scans):
    shuffled = replace(photo_scans[0], array=np.random.default_rng(0).permutation(photo_scans[0].array))
    assert compute_legacy_checksum(shuffled) == compute_legacy_checksum(photo_scans[0])
    assert find_matches(shuffled, photo_scans) == []


def test_volumes_of_one_template_are_distinct_but_a_resampled_copy_matches(scans):
    volumes = [case.read() for case in find_cases(scans, labelled=False).cases[:6]]
    assert find_matches(volumes[0], volumes[1:]) == []
    array = ndimage.zoom(volumes[2].array, (0.75, 0.75, 2), order=1, grid_mode=True, mode="nearest")
    assert find_matches(replace(volumes[2], array=array[::-1].transpose(2, 0, 1)), volumes) == [2]


def test_a_blank_image_matches_nothing():
    blank = Scan(array=np.zeros((4, 4, 1), np.int16), affine=np.eye(4), modality="ct")
    assert find_matches(blank, [blank]) == []


@pytest.mark.parametrize(
    ("name", "patient", "expected"),
    [
        ("1", "1", None),
        ("IMG_0042", "IMG_0042", None),
        ("case_07_left", "case_07", None),
        ("followup", "12", None),
        ("followup", "case_07", "patient"),
        ("STS_001_b", "STS_001", "patient"),
        ("48213377", "48213377", "patient"),
    ],
)
def test_generic_patient_ids_from_file_names_do_not_match(photo_scans, name, patient, expected):
    case = make_case(name, patient, photo_scans[1])
    assert (
        OverlapDetector(make_record(old=(patient, photo_scans[0])), [case]).find_overlap(case, photo_scans[1])
        == expected
    )


def test_a_generic_id_matches_if_the_patients_other_image_is_a_training_image(photo_scans):
    record = make_record(a=("1", photo_scans[0]), b=("2", photo_scans[1]))
    cases = [
        make_case(name, name[0], photo_scans[index]) for name, index in {"1L": 0, "1R": 2, "2L": 3, "2R": 4}.items()
    ]
    detector = OverlapDetector(record, cases)
    assert [detector.find_overlap(case, case.read()) for case in cases] == ["image", "patient", None, None]


def test_a_pseudonymised_training_patient_is_resolved_through_the_key(photo_scans, tmp_path):
    pseudonyms = Pseudonyms(tmp_path / "dataset")
    entry = TrainingCase(
        "a", pseudonyms.register_patient("Smith"), compute_image_hash(photo_scans[0]), str(tmp_path / "dataset")
    )
    pseudonyms.save()
    assert (
        OverlapDetector(TrainingRecord([entry]), []).find_overlap(make_case("b", "Smith", photo_scans[1])) == "patient"
    )


def test_the_record_covers_all_folds_and_ancestors(tmp_path):
    ancestor = TrainingRecord([TrainingCase("a", "A", "", "old")], is_complete=False)
    write_training_record(tmp_path / "model.run/fold_0", tmp_path, [("b", "B", "")], ancestor)
    write_training_record(tmp_path / "model.run/fold_1", tmp_path, [("c", "C", "")])
    record = load_training_record(SimpleNamespace(members=[tmp_path / f"model/fold_{fold}" for fold in (0, 1)]))
    assert sorted(case.patient for case in record.cases) == ["A", "B", "C"]
    assert summarise_overlap(record, {}, excluded=True)["training_overlap"]["check"] == "partial"


@pytest.mark.parametrize("name", ["photo_model", "folds_model"])
def test_a_released_models_record_is_rebuilt_from_its_data_set(release, name, monkeypatch):
    monkeypatch.chdir(release)
    cases = [case for case in load_dataset(release / "photo_dataset").cases if case.split != "test"]
    record = load_training_record(Model.load(name))
    assert record.is_complete
    assert sorted(entry.patient for entry in record.cases) == [case.patient for case in cases]

    (release / f"{name}.run").rename(release / "moved")
    record, scan = load_training_record(Model.load(name)), read_scan(cases[0].image)
    assert OverlapDetector(record, []).find_overlap(make_case("new", "new", scan), scan) == "checksum"
    assert "could not be checked" in summarise_overlap(record, {}, excluded=True)["notices"][0]
