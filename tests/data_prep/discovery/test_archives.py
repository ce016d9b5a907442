import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest

from data_prep.cli import main
from data_prep.discovery.overview import format_overview
from data_prep.discovery.sources import find_cases
from tests.data_prep.factories import discover_cases, make_ct, write_files, write_series

EXTRACT_AND_WAIT = """
import time
from data_prep.discovery.archives import clean_up_extractions, create_extraction_directory
with clean_up_extractions():
    path = create_extraction_directory() / "slice.dcm"
    path.touch()
    print(path, flush=True)
    for _ in range(1200):  # Python would defer a signal that arrives just before one long blocking call.
        time.sleep(0.05)
"""


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(directory))
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_extracted_files_are_removed_after_a_signal_but_not_while_in_use(temporary_directory, signal_name):
    def run_another_command():
        main(["check", str(temporary_directory / "missing")])

    command = [sys.executable, "-c", EXTRACT_AND_WAIT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        path = Path(process.stdout.readline().strip())
        run_another_command()
        assert path.exists()
        process.send_signal(signal.Signals[signal_name])
        assert process.wait() == -signal.Signals[signal_name]
    assert path.exists() == (signal_name == "SIGKILL")
    run_another_command()
    assert list(temporary_directory.iterdir()) == []
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("compressed", [False, True])
def test_inspect_extracts_no_pixel_values_and_finds_the_same_cases(tmp_path, temporary_directory, compressed):
    source = write_files(tmp_path / "raw", ["images/1.nii.gz", "images/2.nii.gz"], ["drawn/1.nii.gz", "drawn/2.nii.gz"])
    uid = write_series(source / "a", PatientID="a")[0].SeriesInstanceUID
    write_series(source / "b", PatientID="b")
    write_series(source / "a", seed=1, name="second{}.dcm", PatientID="a", SeriesInstanceUID=uid, AcquisitionNumber=2)
    for path in source.glob("*/*.dcm") if compressed else ():
        dataset = pydicom.dcmread(path)
        dataset.compress(pydicom.uid.RLELossless)
        dataset.save_as(path)
    truncated = source / "b/IM0002.dcm"
    truncated.write_bytes(truncated.read_bytes()[:-30])
    archive = shutil.make_archive(tmp_path / "scans", "zip", source)

    result = find_cases(archive, labelled=True, headers_only=True)
    pixel_data = pydicom.dcmread(source / "a/IM0001.dcm").PixelData
    (extracted,) = temporary_directory.rglob("a/IM0001.dcm")
    assert pixel_data[-100:] not in extracted.read_bytes()
    assert not any(next(temporary_directory.rglob("images/2.nii.gz")).read_bytes())
    assert format_overview(result, 0.2) == format_overview(discover_cases(archive), 0.2)
    assert [("truncated" in rejected.reason) for rejected in result.refused] == [False, False, True]
    np.testing.assert_array_equal(find_cases(archive, labelled=False).cases[0].read().array, make_ct())
