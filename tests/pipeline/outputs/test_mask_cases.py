import nibabel
import numpy as np
import pytest
from PIL import Image

from data_prep.convert import convert
from data_prep.dicom.rtstruct import write_rtstruct
from data_prep.dicom.seg import write_seg
from data_prep.discovery.sources import find_cases
from data_prep.samples import write_sample
from pipeline.cli import main
from pipeline.outputs import OutputDirectory
from tests.data_prep.dicom.test_annotations import save_series
from tests.data_prep.dicom.test_labels import make_box_contour, save_structures


def run_measure(*arguments):
    return main(["measure", *map(str, arguments)])


def save_volume(path, array, scan):
    path.parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, scan.affine), path)


@pytest.fixture
def segmented(tmp_path, make_case, ct):
    scan, mask = ct
    scan.array[:2] = -1000
    save_volume(tmp_path / "scans/a.nii.gz", scan.array, scan)
    with OutputDirectory(tmp_path / "segmented", label_names={1: "sarcoma"}, trial=True) as directory:
        directory.add_case(make_case("a"), scan, mask)
        return directory.close().parent


def test_measurements_match_those_of_segment(tmp_path, segmented, read_table):
    assert run_measure(segmented, "--scans", tmp_path / "scans", "--out", tmp_path / "with") == 0
    assert run_measure(segmented / "masks", "--out", tmp_path / "without") == 0
    expected = read_table(segmented / "lesions.csv")
    assert read_table(tmp_path / "with/lesions.csv") == expected
    without_hu = [{column: value for column, value in row.items() if "_hu" not in column} for row in expected]
    assert read_table(tmp_path / "without/lesions.csv") == without_hu
    assert run_measure(segmented, "--scans", tmp_path / "scans", "--modality", "mr", "--out", tmp_path / "mr") == 0
    assert read_table(tmp_path / "mr/lesions.csv") == without_hu


def test_a_corrected_mask_is_measured_again(tmp_path, segmented, ct, read_table, capsys):
    scan, mask = ct
    run_measure(segmented, "--out", tmp_path / "out")
    assert "1 measured, 0 refused" in capsys.readouterr().out
    mask[40:] = 0
    save_volume(segmented / "masks/a.nii.gz", mask, scan)
    run_measure(segmented, "--out", tmp_path / "out")
    assert read_table(tmp_path / "out/results.csv")[0]["volume_ml"] == "7.2"


def test_the_masks_own_directory_is_refused_as_the_output(segmented, capsys):
    assert run_measure(segmented / "masks", "--out", segmented) == 1
    assert "Name another --out" in capsys.readouterr().err
    assert (segmented / "masks/a.nii.gz").exists()
    assert (segmented / "report.html").exists()


def test_invalid_mask_does_not_stop_the_others(tmp_path, segmented, ct, read_table, capsys):
    scan, mask = ct
    save_volume(tmp_path / "masks/a_corrected.nii.gz", mask, scan)
    save_volume(tmp_path / "masks/a_cropped.nii.gz", mask[1:], scan)
    save_volume(tmp_path / "masks/unmatched.nii.gz", mask, scan)
    assert run_measure(tmp_path / "masks", "--scans", tmp_path / "scans", "--out", tmp_path / "out") == 1
    assert [row["status"] for row in read_table(tmp_path / "out/results.csv")] == ["ok", "refused", "refused"]
    assert f"No single scan belongs to {tmp_path}/masks/unmatched.nii.gz" in capsys.readouterr().err


def test_vessel_mask_accepts_pixel_size_and_wide(tmp_path, photo, read_table):
    Image.fromarray(photo[1] * 255).convert("RGB").save(tmp_path / "eye.png")
    assert run_measure(tmp_path / "eye.png", "--pixel-size", 0.01, "--wide", 0.05, "--out", tmp_path / "out") == 0
    (row,) = read_table(tmp_path / "out/results.csv")
    assert (row["width_median_mm"], row["wide_share"]) == ("0.06", "1.0")


def test_prepared_data_set_provides_its_scans(tmp_path, read_table):
    convert(write_sample("ct", tmp_path / "raw", cases=2, shape=(64, 64, 10)), tmp_path / "data")
    assert run_measure(tmp_path / "data", "--out", tmp_path / "out") == 0
    first = read_table(tmp_path / "out/lesions.csv")[0]
    image, label = (nibabel.load(tmp_path / f"data/{kind}/{first['case']}.nii.gz") for kind in ("images", "labels"))
    values = image.get_fdata()[np.asarray(label.dataobj) > 0]
    assert values.min() <= float(first["min_hu"]) < float(first["mean_hu"]) < float(first["max_hu"]) <= values.max()


@pytest.fixture
def annotated(tmp_path):
    """Two series, a SEG and an RTSTRUCT of the second with two boxes, and the boxes' volumes in millilitres."""
    cases = find_cases(write_sample("ct", tmp_path / "raw", cases=2, shape=(48, 48, 6)), labelled=False).cases
    series = cases[1].series
    mask = np.zeros(series.shape, np.uint8)
    mask[10:20, 10:20, 2:4], mask[30:35, 30:34, 1:4] = 1, 2
    write_seg(tmp_path / "drawn/seg/1-1.dcm", series, mask, {1: "GTV", 2: "node"})
    write_rtstruct(tmp_path / "drawn/rtstruct/1-1", series, mask, {1: "GTV", 2: "node"})
    voxel_volume = np.prod(series.spacing) / 1000
    return cases[1].read().array[mask == 1].mean(), [200 * voxel_volume, 60 * voxel_volume]


def test_seg_and_rtstruct_find_their_series_by_reference(tmp_path, annotated, read_table):
    mean_hu, volumes = annotated
    assert run_measure(tmp_path / "drawn", "--scans", tmp_path / "raw", "--out", tmp_path / "out") == 0
    lesions = read_table(tmp_path / "out/lesions.csv")
    assert [float(row["volume_ml"]) for row in lesions] == pytest.approx(volumes * 2, rel=1e-4)
    assert [row["label"] for row in lesions] == ["GTV", "node"] * 2
    assert [float(row["mean_hu"]) for row in lesions[::2]] == pytest.approx([mean_hu] * 2, rel=1e-4)


def test_measure_and_score_join_annotation_files_as_convert_does(tmp_path, read_table):
    images = save_series(source := tmp_path / "export")
    for index in (2, 6):
        (source / str(index)).mkdir()
        save_structures(source / str(index), images[0], {"GTV": [make_box_contour(images[index], 2, 7)]})
    assert run_measure(source, "--out", tmp_path / "out") == 0
    (row,) = read_table(tmp_path / "out/results.csv")
    assert float(row["volume_ml"]) == pytest.approx(0.05)
    convert(source, tmp_path / "data")
    assert main(["score", str(tmp_path / "data/labels"), str(source), "--out", str(tmp_path / "scores")]) == 0
    assert [float(row["dice"]) for row in read_table(tmp_path / "scores/metrics.csv")] == [1]


def test_seg_needs_no_series_and_structure_selects_a_segment(tmp_path, annotated, read_table):
    assert run_measure(tmp_path / "drawn", "--structure", "node", "--out", tmp_path / "out") == 1
    rtstruct, seg = read_table(tmp_path / "out/results.csv")
    assert "Give the series" in rtstruct["reason"]
    assert float(seg["volume_ml"]) == pytest.approx(annotated[1][1], rel=1e-4)


@pytest.mark.parametrize("with_scans", [False, True])
def test_mask_without_spacing_is_measured_in_voxels(tmp_path, ct, read_table, with_scans):
    header = b"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 60 50 20\nencoding: raw\n\n"
    (tmp_path / "a_mask.nrrd").write_bytes(header + ct[1].tobytes("F"))
    (tmp_path / "a.nrrd").write_bytes(header + np.random.default_rng(0).bytes(ct[1].size))
    scans = ["--scans", tmp_path / "a.nrrd", "--modality", "mr"] * with_scans
    assert run_measure(tmp_path / "a_mask.nrrd", *scans, "--out", tmp_path / "out") == 0
    (row,) = read_table(tmp_path / "out/results.csv")
    assert (row["status"], row["volume_voxels"]) == ("doubtful", str(ct[1].sum()))
    assert not any(column.endswith(("_ml", "_mm")) for column in row)


def test_classes_are_identified_by_name_across_masks(tmp_path, ct, read_table):
    scan, mask = ct
    mask[40:] *= 2
    for name, classes in {"a": "1 tumour\n2 node", "b": "1 Node\n2 tumour", "c": "1 tumour"}.items():
        save_volume(tmp_path / f"{name}/{name}.nii.gz", mask if name != "c" else (mask == 1).astype(np.uint8), scan)
        (tmp_path / name / "classes.txt").write_text(classes)
    assert run_measure(tmp_path, "--out", tmp_path / "out") == 0
    rows = [
        {column.lower(): value for column, value in row.items()} for row in read_table(tmp_path / "out/results.csv")
    ]
    volumes = [(row["volume_ml:tumour"], row["volume_ml:node"]) for row in rows]
    assert volumes == [("7.2", "0.3"), ("0.3", "7.2"), ("7.2", "")]
