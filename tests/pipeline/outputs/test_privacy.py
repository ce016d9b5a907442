import gzip
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from data_prep.dataset.pseudonyms import Pseudonyms
from data_prep.discovery.sources import find_cases
from data_prep.errors import InputError
from data_prep.utils.storage import read_json
from pipeline.cli import main
from pipeline.outputs import OutputDirectory

IDENTIFIERS = ("Quigley", "Zebedee", "Yolanda", "Oncology")


def read_all_text(directory):
    """The names and contents of all files, hidden ones included."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    contents = [gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in paths]
    return str([[path.relative_to(directory) for path in paths], contents])


def find_identifiers(text, tmp_path):
    return [word for word in (*IDENTIFIERS, f"{tmp_path}/in") if word in text]


@pytest.fixture
def inputs(tmp_path, photo):
    """Photos, masks and regions of two patients, and a third whose files are corrupt."""
    root = tmp_path / "in" / "Oncology Ward"
    for kind in ("photos", "masks", "regions"):
        (root / kind).mkdir(parents=True)
        (root / kind / "Yolanda X.png").write_bytes(b"corrupt")
    for name, row_count in (("Quigley", 40), ("Zebedee", 60)):
        region = np.zeros_like(photo[1])
        region[:row_count] = 255
        for kind, array in (("photos", photo[0].array), ("masks", photo[1] * 255), ("regions", region)):
            Image.fromarray(array).save(root / kind / f"{name}.png")
    return root


def write_pseudonymised_results(inputs, out, mask, **options):
    pseudonyms = Pseudonyms(out)
    discovery = pseudonyms.pseudonymise_discovery(find_cases(inputs / "photos", labelled=False))
    with OutputDirectory(out, label_names={1: "vessel"}, pseudonyms=pseudonyms, **options) as directory:
        for case in discovery.cases:
            if not directory.is_done(case):
                try:
                    directory.add_case(
                        case, case.read(), mask, quality_warnings=[f"It resembles {inputs}/photos/Quigley.png."]
                    )
                except InputError as error:
                    directory.reject_case(case.name, case.source, str(error))
        directory.close()
    return directory.counts


def test_pseudonymised_run_pairs_regions_resumes_and_leaks_nothing(tmp_path, inputs, photo, read_table):
    out = tmp_path / "out"
    assert write_pseudonymised_results(inputs, out, photo[1], model_id="older") == (2, 0, 1)
    assert write_pseudonymised_results(inputs, out, photo[1], region=inputs / "regions") == (2, 0, 1)
    assert write_pseudonymised_results(inputs, out, photo[1], region=inputs / "regions") == (0, 2, 1)
    assert (out / "earlier/1/masks").is_dir()
    assert find_identifiers(read_all_text(out), tmp_path) == []
    key = read_json(tmp_path / "out.key.json")["cases"]
    densities = {key[row["case"]]["name"]: row["area_density"] for row in read_table(out / "results.csv")}
    assert densities == {"Quigley": str(6 / 40), "Zebedee": str(6 / 60), "Yolanda_X": ""}


def test_real_names_and_pseudonyms_never_share_a_directory(tmp_path, inputs, make_case, photo):
    with OutputDirectory(tmp_path / "real", label_names={}) as directory:
        directory.add_case(make_case("Quigley"), *photo)
    with pytest.raises(InputError, match="real names"):
        write_pseudonymised_results(inputs, tmp_path / "real", photo[1])
    assert (tmp_path / "real/masks/Quigley.png").exists()
    write_pseudonymised_results(inputs, tmp_path / "pseudonymised", photo[1])
    with (
        pytest.raises(InputError, match="--pseudonymise again"),
        OutputDirectory(tmp_path / "pseudonymised", label_names={}),
    ):
        pass


def test_dicom_formats_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="patient's identity"):
        OutputDirectory(tmp_path / "out", label_names={}, formats="rtstruct", pseudonyms=Pseudonyms(tmp_path / "out"))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("with_scans", [False, True])
def test_measure_pseudonymises_its_files_and_the_terminal(tmp_path, inputs, read_table, capsys, with_scans):
    out = tmp_path / "out"
    arguments = [inputs / "masks", "--region", inputs / "regions", "--out", out, "--pseudonymise"]
    assert main(["measure", *map(str, arguments + ["--scans", inputs / "photos"] * with_scans)]) == 1
    terminal = "".join(capsys.readouterr())
    assert find_identifiers(terminal + read_all_text(out), tmp_path) == []
    key = read_json(tmp_path / "out.key.json")["cases"]
    rows = {key[row["case"]]["name"]: row for row in read_table(out / "results.csv")}
    assert [rows[name]["area_density"] for name in ("Quigley", "Zebedee")] == ["0.15", "0.1"]
    assert rows["Yolanda_X"]["reason"] in terminal


@pytest.mark.parametrize("root", ["/mnt/Oncology Ward", "Oncology Ward", "export.zip/Oncology Ward"])
def test_report_names_no_path_and_results_keep_the_source(tmp_path, make_case, photo, read_table, root):
    first, moved = make_case("eye"), make_case("eye")
    first.source, moved.source = f"{root}/Quigley Ann/eye.png", "elsewhere/eye.png"
    scan = replace(photo[0], notes=(f"{first.source} was rotated.",), quality_warnings=(f"{root} has a table.",))
    with OutputDirectory(tmp_path, label_names={}) as directory:
        directory.add_case(first, scan, photo[1])
    with OutputDirectory(tmp_path, label_names={}) as directory:
        assert directory.is_done(moved)
        directory.reject_case(
            "other", f"{root}/Zebedee/1.dcm", f"{root}/Zebedee/2 b.dcm is truncated. Copy Zebedee again."
        )
        report = directory.close().read_text(encoding="utf-8").replace("&lt;path&gt;", "PATH")
    assert not any(word in report for word in (*IDENTIFIERS, "Ward", "/mnt", "export.zip", "elsewhere"))
    assert all(text in report for text in ("PATH was rotated.", "PATH has a table.", "PATH is truncated."))
    assert read_table(tmp_path / "results.csv")[0]["source"] == moved.source


@pytest.mark.parametrize("release", ["814bbe4"], indirect=True)
def test_segment_pseudonymises_and_releases_its_lock_on_an_error(tmp_path, release, inputs, capsys, monkeypatch):
    command = ["segment", str(inputs / "photos"), "--model=photo_model", "--trial", "--out=out", "--pseudonymise"]
    with monkeypatch.context() as patch:
        patch.setattr(OutputDirectory, "close", Mock(side_effect=KeyboardInterrupt))
        assert main(command) == 130
    assert main(command) == 1
    terminal = "".join(capsys.readouterr())
    assert "0 segmented, 2 done before, 1 refused." in terminal
    assert find_identifiers(terminal + read_all_text(release / "out"), tmp_path) == []
