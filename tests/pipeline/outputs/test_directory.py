import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image

from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.samples import write_sample
from data_prep.utils.console import log_to_console
from data_prep.utils.storage import read_json
from pipeline.outputs import OutputDirectory
from pipeline.outputs.records import Record, read_settings

TUMOUR = {1: "tumour"}


def write_cases(out, cases, scan, mask, **options):
    with OutputDirectory(out, **{"label_names": TUMOUR} | options) as directory:
        for case in cases:
            if not directory.is_done(case):
                directory.add_case(case, scan, mask)
        directory.close()
    return directory.counts


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def test_a_ct_gives_its_mask_and_tables(tmp_path, make_case, ct, read_table):
    scan, mask = ct
    with OutputDirectory(tmp_path, label_names=TUMOUR) as directory:
        directory.add_case(make_case("a"), replace(scan, notes=("Tilted.",)), mask, quality_warnings=["Unsure."])
        directory.add_case(make_case("empty"), scan, np.zeros_like(mask))
        directory.reject_case("=bad", "scans/bad", "It is truncated.")
        assert directory.close() == tmp_path / "report.html"

    written = nibabel.load(tmp_path / "masks/a.nii.gz")
    assert np.array_equal(written.dataobj, mask)
    assert np.array_equal(written.affine, scan.affine)
    rows = {row["case"]: row for row in read_table(tmp_path / "results.csv")}
    columns = ("status", "reason", "notes", "lesions", "volume_ml")
    assert [rows["a"][column] for column in columns] == ["doubtful", "Unsure.", "Tilted.", "2", "7.5"]
    assert [rows["empty"][column] for column in columns] == ["ok", "", "", "0", "0.0"]
    assert [rows["'=bad"][column] for column in columns] == ["refused", "It is truncated.", "", "", ""]
    large, small = read_table(tmp_path / "lesions.csv")
    expected = {"volume_ml": 7.2, "craniocaudal_mm": 18, "first_slice": 5, "last_slice": 10, "mean_hu": 100}
    expected |= {"centre_r_mm": -14.5, "centre_a_mm": -21, "centre_s_mm": 19.5}
    assert {column: float(large[column]) for column in expected} == expected
    assert small["volume_ml"] == "0.3"
    assert directory.counts == (2, 0, 1)


@pytest.mark.parametrize(("modality", "present", "absent"), [("mr", "_mm", ["_hu"]), ("slices", "_px", ["_hu", "_m"])])
def test_no_unit_is_reported_that_the_scan_lacks(tmp_path, make_case, ct, read_table, modality, present, absent):
    write_cases(tmp_path, [make_case("a")], replace(ct[0], modality=modality), ct[1])
    columns = " ".join([*read_table(tmp_path / "results.csv")[0], *read_table(tmp_path / "lesions.csv")[0]])
    assert present in columns
    assert not any(unit in columns for unit in absent)


def test_photo_gives_a_binary_png_and_scaled_measurements(tmp_path, make_case, photo, read_table):
    write_cases(tmp_path, [make_case("eye")], *photo, pixel_size=0.01)
    assert np.array_equal(Image.open(tmp_path / "masks/eye.png"), photo[1] * 255)
    (row,) = read_table(tmp_path / "results.csv")
    assert [float(row[column]) for column in ("area_density", "width_median_mm", "length_mm")] == pytest.approx(
        [0.075, 0.06, 1.2], rel=0.02
    )


def test_files_hold_the_users_own_label_values(tmp_path, make_case, ct, read_table):
    scan, mask = ct
    mask[40:] *= 2
    probabilities = np.stack([(mask == 1) * 250, (mask == 2) * 130]).astype(np.uint8)
    options = {"label_names": {1: "tumour", 2: "node"}, "label_values": {1: 2, 2: 7}, "formats": "probabilities"}
    with OutputDirectory(tmp_path, **options) as directory:
        directory.add_case(make_case("a"), scan, mask, probabilities=probabilities)
        directory.close()
    assert np.array_equal(nibabel.load(tmp_path / "masks/a.nii.gz").dataobj, np.choose(mask, [0, 2, 7]))
    assert np.array_equal(nibabel.load(tmp_path / "probabilities/a.label7.nii.gz").dataobj, probabilities[1])
    (row,) = read_table(tmp_path / "results.csv")
    assert (row["volume_ml:tumour"], row["volume_ml:node"]) == ("7.2", "0.3")


def test_dicom_objects_need_a_series_and_a_trial_is_marked_everywhere(tmp_path, make_case, ct, read_table):
    (series,) = find_cases(write_sample("ct", tmp_path / "raw", cases=1, shape=(48, 48, 6)), labelled=True).cases
    scan, out = series.read(), tmp_path / "out"
    mask = np.zeros(scan.shape, np.uint8)
    mask[10:20, 10:20, 2:4] = 1
    with OutputDirectory(out, label_names=TUMOUR, formats=("seg", "rtstruct"), trial=True) as directory:
        directory.add_case(series, scan, mask)
        directory.add_case(make_case("nifti"), *ct)
        report = directory.close().read_text(encoding="utf-8")

    assert list_files(out / "dicom") == [f"{series.name}.rtstruct.dcm", f"{series.name}.seg.dcm"]
    assert all("trial" in pydicom.dcmread(path).SeriesDescription.lower() for path in (out / "dicom").iterdir())
    assert pydicom.dcmread(out / f"dicom/{series.name}.seg.dcm").pixel_array.sum() == mask.sum()
    rows = {row["case"]: row for row in read_table(out / "results.csv")}
    assert "No DICOM SEG was written: the source is not a DICOM series." in rows["nifti"]["notes"]
    assert {row["trial"] for row in [*rows.values(), *read_table(out / "lesions.csv")]} == {"yes"}
    assert "Trial output" in report
    assert "synthetic" in report


def test_interrupted_run_resumes_with_identical_results(tmp_path, make_case, ct):
    cases = [make_case("a"), make_case("b")]
    write_cases(tmp_path / "whole", cases, *ct)
    with OutputDirectory(tmp_path / "killed", label_names=TUMOUR) as directory:
        directory.add_case(cases[0], *ct)
    (tmp_path / "killed/masks/.partial-1-2.nii.gz").write_bytes(b"half")
    assert write_cases(tmp_path / "killed", cases, *ct) == (1, 1, 0)
    assert write_cases(tmp_path / "killed", cases, *ct) == (0, 2, 0)
    assert list_files(tmp_path / "killed") == list_files(tmp_path / "whole")
    for name in ("results.csv", "lesions.csv", "report.html"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


@pytest.mark.parametrize(
    "change",
    [{"model_id": "other"}, {"trial": True}, {"pixel_size": 0.1}, {"formats": "seg"}, {"label_values": {1: 3}}],
)
def test_changed_settings_archive_the_results_before_the_first_case(tmp_path, make_case, ct, change):
    write_cases(tmp_path, [make_case("a")], *ct)
    with OutputDirectory(tmp_path, label_names=TUMOUR, **change) as directory:
        assert not directory.is_done(make_case("a"))
        assert [path.name for path in tmp_path.glob("[!.]*")] == ["earlier"]
        assert list_files(tmp_path / "earlier/1") == ["lesions.csv", "masks/a.nii.gz", "report.html", "results.csv"]


def test_changed_deleted_and_edited_cases_are_recomputed_and_edits_are_archived(tmp_path, make_case, ct):
    write_cases(tmp_path, map(make_case, ["changed", "lost", "corrected", "same"]), *ct)
    (tmp_path / "masks/lost.nii.gz").unlink()
    (tmp_path / "masks/corrected.nii.gz").write_bytes(b"an hour's work")
    assert write_cases(
        tmp_path, [make_case("changed", "second"), *map(make_case, ["lost", "corrected", "same"])], *ct
    ) == (3, 1, 0)
    assert (tmp_path / "earlier/1/masks/corrected.nii.gz").read_bytes() == b"an hour's work"


def test_removed_and_newly_refused_cases_leave_no_files(tmp_path, make_case, ct, read_table):
    write_cases(tmp_path, map(make_case, "abc"), *ct)
    (tmp_path / "metrics.csv").write_text("old scores")
    with OutputDirectory(tmp_path, label_names=TUMOUR) as directory:
        assert directory.is_done(make_case("a"))
        directory.reject_case("b", "scans/b", "Broken.")
        directory.close()
    assert list_files(tmp_path / "masks") == ["a.nii.gz"]
    assert not (tmp_path / "metrics.csv").exists()
    assert [(row["case"], row["status"]) for row in read_table(tmp_path / "results.csv")] == [
        ("a", "ok"),
        ("b", "refused"),
    ]


def test_an_evaluations_case_is_not_reused(tmp_path, make_case, ct):
    with OutputDirectory(tmp_path, label_names=TUMOUR) as directory:
        directory.add_case(make_case("a"), *ct, reference=ct[1])
    with OutputDirectory(tmp_path, label_names=TUMOUR) as directory:
        assert not directory.is_done(make_case("a"))


def test_regions_pair_by_name_and_missing_or_changed_regions_are_detected(tmp_path, make_case, photo, read_table):
    regions, out = tmp_path / "regions", tmp_path / "out"
    regions.mkdir()
    site = np.zeros((80, 120), np.uint8)
    Image.fromarray(site).save(regions / "c.png")
    site[:40] = 255
    Image.fromarray(site).save(regions / "a_site.png")
    Image.fromarray(site).save(regions / "b_2.png")
    assert write_cases(out, map(make_case, "abc"), *photo, region=regions) == (1, 0, 2)
    a, b, c = read_table(out / "results.csv")
    assert a["area_density"] == "0.15"
    assert "no single region for b" in b["reason"]
    assert "is empty" in c["reason"]
    assert write_cases(out, [make_case("a")], *photo, region=regions) == (0, 1, 0)
    site[30:] = 0
    Image.fromarray(site).save(regions / "a_site.png")
    write_cases(out, [make_case("a")], *photo, region=regions)
    assert read_table(out / "results.csv")[0]["area_density"] == "0.2"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"formats": "nifti,rtstuct"}, "Did you mean rtstruct"), ({"pixel_size": 0}, "above 0"), ({"region": "no"}, "no")],
)
def test_invalid_options_are_rejected_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message), OutputDirectory(tmp_path / "out", label_names=TUMOUR, **options):
        pass
    assert not (tmp_path / "out").exists()


def test_directory_with_other_data_is_rejected_unchanged(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    for out in (tmp_path, tmp_path / "results.csv"):
        with pytest.raises(InputError, match="new or empty directory"), OutputDirectory(out, label_names=TUMOUR):
            pass
    assert list_files(tmp_path) == ["results.csv"]


def test_import_loads_no_heavy_library():
    code = "import sys, pipeline.outputs, pipeline.reports.training_report; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "monai", "matplotlib", "scipy", "skimage", "pydicom"} & set(modules)


def test_second_run_is_refused_before_it_moves_anything_and_an_error_releases_the_lock(tmp_path, make_case, ct):
    with pytest.raises(ZeroDivisionError), OutputDirectory(tmp_path, label_names=TUMOUR, model_id="first") as first:
        first.add_case(make_case("a"), *ct)
        expected = list_files(tmp_path)
        with (
            pytest.raises(InputError, match="Another process"),
            OutputDirectory(tmp_path, label_names=TUMOUR, model_id="second"),
        ):
            pass
        assert list_files(tmp_path) == expected
        raise ZeroDivisionError
    assert write_cases(tmp_path, [make_case("a")], *ct, model_id="first") == (0, 1, 0)


def test_constructor_neither_locks_nor_moves_files(tmp_path, make_case, ct):
    write_cases(tmp_path, [make_case("a")], *ct)
    expected = list_files(tmp_path)
    directories = [OutputDirectory(out, label_names=TUMOUR, model_id="other") for out in (tmp_path, tmp_path / "new")]
    assert list_files(tmp_path) == expected
    assert not directories[1].path.exists()
    assert write_cases(tmp_path, [make_case("a")], *ct) == (0, 1, 0)


def test_mask_without_a_record_is_not_overwritten(tmp_path, make_case, ct):
    write_cases(tmp_path, [make_case("a")], *ct)
    (tmp_path / "masks/b.nii.gz").write_bytes(b"drawn by the user")
    write_cases(tmp_path, map(make_case, "ab"), *ct)
    assert (tmp_path / "earlier/1/masks/b.nii.gz").read_bytes() == b"drawn by the user"


@log_to_console()
def test_summary_groups_the_doubtful_cases_and_includes_skipped_ones(tmp_path, make_case, ct, capsys):
    write_cases(tmp_path, [make_case("old")], replace(ct[0], quality_warnings=("Left is unknown.",)), ct[1])
    with OutputDirectory(tmp_path, label_names=TUMOUR) as directory:
        assert directory.is_done(make_case("old"))
        empty = np.zeros_like(ct[1])
        directory.add_case(make_case("fine"), ct[0], empty)
        directory.add_case(make_case("new"), ct[0], empty, quality_warnings=["Left is unknown."])
        for index, name in enumerate("abcdef"):
            directory.add_case(make_case(name), ct[0], empty, quality_warnings=[f"Its extent is {index}.5 mm."])
        directory.close()
    directory.log_summary("segmented")
    assert capsys.readouterr().out.splitlines()[:-1] == [
        "8 segmented, 1 done before, 0 refused.",
        "8 of 9 results are doubtful:",
        "  a, b, c, d, e, f: Its extent is 0.5 mm. (Values of a; results.csv has each case's.)",
        "  new, old: Left is unknown.",
    ]


@pytest.mark.parametrize(("option", "expected"), [(None, 0.12), (0.01, 0.06)])
def test_pixel_size_option_overrides_the_scan(tmp_path, make_case, photo, read_table, option, expected):
    write_cases(tmp_path, [make_case("eye")], replace(photo[0], pixel_size=0.02), photo[1], pixel_size=option)
    assert float(read_table(tmp_path / "results.csv")[0]["width_median_mm"]) == pytest.approx(expected)


def test_dicom_descriptions_hold_the_warnings_of_the_scan_and_the_model(tmp_path):
    (series,) = find_cases(write_sample("ct", tmp_path / "raw", cases=1, shape=(48, 48, 6)), labelled=False).cases
    scan = replace(series.read(), quality_warnings=("Left is unknown.",))
    with OutputDirectory(tmp_path / "out", label_names=TUMOUR, formats="seg,rtstruct") as directory:
        directory.add_case(series, scan, np.ones(scan.shape, np.uint8), quality_warnings=["It is large."])
    for kind in ("seg", "rtstruct"):
        dataset = pydicom.dcmread(tmp_path / f"out/dicom/{series.name}.{kind}.dcm")
        assert "doubtful" in dataset.SeriesDescription.lower()
        assert any("Left is unknown. It is large." in str(element.value) for element in dataset.iterall())


def test_results_of_a_release_are_recomputed_and_its_files_are_kept(release):
    out = release / "photo_output"
    expected = {name: (out / name).read_bytes() for name in list_files(out) if not name.startswith(".")}
    settings = read_settings(out)
    records = [read_json(path) for path in out.glob(".records/cases/*.json")]
    label_names = dict(enumerate((name for name, _ in settings["labels"]), 1))
    label_values = dict(enumerate((value for _, value in settings["labels"]), 1))
    with OutputDirectory(
        out, label_names=label_names, label_values=label_values, model_id=settings["model"]
    ) as directory:
        assert len(records) == 6
        for record in records:
            assert Record.from_json(record).to_json() == record
            fingerprint = record["key"].removeprefix("source ")
            assert not directory.is_done(SimpleNamespace(name=record["name"], source="", fingerprint=fingerprint))
        directory.close()
    assert {name: (out / "earlier/1" / name).read_bytes() for name in expected} == expected
    assert settings.items() < read_settings(out).items()  # Nothing but the release differs.


def test_report_shows_the_notices_of_an_evaluation(tmp_path):
    with OutputDirectory(tmp_path, label_names=TUMOUR) as directory:
        report = directory.close({"notices": ["Overlap with training: 2 cases."]})
    assert '<p class="notice">Overlap with training: 2 cases.</p>' in report.read_text(encoding="utf-8")
