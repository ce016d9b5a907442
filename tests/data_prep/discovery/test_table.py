import shutil

import numpy as np
import pytest

from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from tests.data_prep.dicom.test_labels import make_box_contour, save_structures
from tests.data_prep.factories import (
    discover_cases,
    make_volume_mask,
    write_files,
    write_image,
    write_nifti,
    write_series,
)

CLEAN = "image,label,patient,split\nimages/a.png,labels/a.png,007,train\nimages/b b.png,labels/b b.png,Zoë,test\n"
DIALECTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "excel": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", ";;\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "letter case": CLEAN.replace("image,label,patient", "IMAGE,Label,Patient ID").replace("train", "Training"),
    "spaces": CLEAN.replace(",", " ,\u00a0"),
    "quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Our study; image list,,,\nImage\n\n" + CLEAN,
    "decomposed accents": CLEAN.replace("ë", "e\u0308"),
    "pasted": "```csv\n" + CLEAN.replace("test", "Test.") + "```\n",
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "windows paths": CLEAN.replace("images/", ".\\Images\\").replace("labels/", "D:\\study\\labels\\"),
}


def write_table(directory, text):
    (directory / "cases.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return directory / "cases.csv"


@pytest.fixture
def root(tmp_path):
    return write_files(tmp_path, ["images/a.png", "images/b b.png"], ["labels/a.png", "labels/b b.png"])


@pytest.mark.parametrize("name", DIALECTS)
def test_each_dialect_is_parsed(root, name):
    cases = discover_cases(write_table(root, DIALECTS[name])).cases
    assert [(case.source, case.label_source, case.patient, case.split) for case in cases] == [
        (f"{root}/images/a.png", f"{root}/labels/a.png", "007", "train"),
        (f"{root}/images/b b.png", f"{root}/labels/b b.png", "Zoë", "test"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (CLEAN.replace("image,", "file,"), "no header with an image column"),
        (CLEAN.replace("patient", "pateint"), "If that means patient"),
        (CLEAN.replace("split", "label"), "two label columns"),
        (CLEAN.replace("test", "holdout"), "line 3: the split is 'holdout'"),
        (CLEAN.replace("007", "Doe, J"), "line 2 has more cells"),
        (CLEAN.replace("007", '"007'), "quote"),
        (CLEAN.replace("images/a.png", ""), "line 2 names no image"),
        (CLEAN.replace(",007", ""), "line 2 has 'train' as its patient"),
        ("image,label\n", "lists no cases"),
    ],
)
def test_an_invalid_table_raises_with_the_cause(root, text, cause):
    with pytest.raises(InputError, match=cause):
        discover_cases(write_table(root, text))


@pytest.mark.parametrize("source", ["cases.csv", "."])
def test_a_missing_label_rejects_only_its_case(root, source):
    write_table(root, CLEAN.replace("labels/a", "labels/x"))
    result = discover_cases(root / source)
    assert [case.name for case in result.cases] == ["b_b"]
    assert "line 2: labels/x.png does not exist" in result.refused[0].reason
    assert (result.refused[0].patient, result.refused[0].split) == ("007", "train")


def test_a_directory_takes_patients_and_splits_from_its_table(root):
    write_table(write_files(root, ["images/c.png"], ["labels/c.png"]), CLEAN)
    assert [(case.patient, case.split) for case in discover_cases(root).cases] == [
        ("007", "train"),
        ("Zoë", "test"),
        ("c", None),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("images/b b", "images/bb"), r"match no file: line 3 \(.*images/bb.png\)"),
        (CLEAN + "notes.md,,P3,test\n", "match no image .*: line 4"),
        (CLEAN + "images/a.png,labels/a.png,007,test\n", "describe one image: line 2 .* line 4"),
    ],
)
def test_a_directory_with_unusable_rows_is_rejected(root, text, cause):
    (root / "notes.md").touch()
    write_table(root, text)
    with pytest.raises(InputError, match=cause):
        discover_cases(root)
    assert len(find_cases(root, labelled=False).cases) == 2


@pytest.mark.parametrize("name", ["images/cases.csv", "cases (1).csv", "cases.tsv"])
def test_two_tables_are_rejected(root, name):
    write_table(root, CLEAN)
    (root / "cases_clinical.csv").write_text("patient,age\n007,50\n")
    assert len(discover_cases(root).cases) == 2
    (root / name).write_text(CLEAN)
    with pytest.raises(InputError, match="more than one table"):
        discover_cases(root)


def test_splits_apply_without_labels_and_to_zipped_series(tmp_path):
    write_series(tmp_path / "a")
    shutil.make_archive(tmp_path / "raw/a", "zip", tmp_path / "a")
    write_table(tmp_path / "raw", "image,patient,split\na.zip,Q,test\n")
    assert [(case.patient, case.split) for case in discover_cases(tmp_path / "raw", labels="none").cases] == [
        ("Q", "test")
    ]


def test_a_dicom_directory_with_each_kind_of_label(tmp_path):
    images = {name: write_series(tmp_path / name, PatientID=name) for name in "abc"}
    write_nifti(tmp_path / "a.nii.gz", make_volume_mask())
    write_series(tmp_path / "b", name="other{}.dcm", PatientID="b")
    save_structures(tmp_path / "rt", images["b"][0], {"GTV": [make_box_contour(images["b"][0], 2, 5)]})
    for k in range(6):
        write_image(tmp_path / f"drawn/IM{k:04}.png", make_volume_mask(255).T[k])
    result = discover_cases(write_table(tmp_path, "image,label\na,a.nii.gz\nb,rt/RS.dcm\nc,drawn\na,rt/RS.dcm\n"))
    a, b, c = (case.read_label(case.read()) for case in result.cases)
    np.testing.assert_array_equal([a, c], [make_volume_mask(), make_volume_mask()])
    assert b.sum() == 9
    assert "was not drawn on" in result.refused[0].reason
