import json
import shutil
import socket
import subprocess
import sys
import time
from urllib.request import ProxyHandler, Request, build_opener

import highdicom as hd
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread
from skimage.draw import polygon2mask

from data_prep.dicom.rtstruct import write_rtstruct
from data_prep.dicom.seg import write_seg
from data_prep.errors import InputError
from tests.data_prep.dicom.exports import (
    build_enhanced,
    get_only_series,
    get_position,
    get_tilted_orientation,
    group_directory,
    make_datasets,
    make_volume,
    read_structures,
    save_datasets,
)

NAMES = {1: "tumour", 2: "淋巴结"}
WRITERS = {"seg": write_seg, "rtstruct": write_rtstruct}
KINDS = {
    "regular": {},
    "tilted and uneven": {"orientation": get_tilted_orientation(-18), "depths": [0, 2, 4, 7, 10, 13]},
    "feet first": {"orientation": (-1, 0, 0, 0, 1, 0)},
    "rounded cosines": {"orientation": np.round(get_tilted_orientation(18), 3)},
    "mr": {"Modality": "MR"},
    "emptied": dict.fromkeys(("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"), ""),
    "enhanced": {},
}


def make_lesions():
    """Return a ring with an island, a lesion in the corner, single pixels that touch diagonally, and a second label."""
    rows, columns = np.indices((41, 37))
    radius = np.hypot(rows - 20, columns - 17)
    planes = np.zeros((6, 41, 37), np.uint8)
    planes[1:3] = ((radius < 14) & (radius > 7)) | (radius < 3)
    planes[2, :3, :4] = planes[5, 10, 10] = planes[5, 11, 11] = 1
    planes[2:4, 35:, 30:] = 2
    return planes


def write_export(directory, kind="regular"):
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Prüfung^Test", **KINDS[kind]}
    images = make_datasets(make_volume(6, 41, 37), **tags)
    save_datasets([build_enhanced(images[::-1])] if kind == "enhanced" else images, directory / "ct")
    series = get_only_series(directory / "ct")
    for name, write in WRITERS.items():
        write(
            directory / f"{name}.dcm",
            series,
            series.to_grid(make_lesions()[np.argsort(get_slice_order(series))].T),
            NAMES,
        )
    return images, series


def get_slice_order(series):
    return np.argsort([image.position[2] for image in series.slices])


def require_program(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


@pytest.mark.parametrize("kind", ["regular", "tilted and uneven", "feet first"])
def test_highdicom_reads_the_seg_back_exactly_on_the_source_slices(tmp_path, kind):
    images, _ = write_export(tmp_path, kind)
    segmentation = hd.seg.segread(tmp_path / "seg.dcm")
    planes = segmentation.get_pixels_by_source_instance(
        [image.SOPInstanceUID for image in images], combine_segments=True
    )
    np.testing.assert_array_equal(planes, make_lesions())
    assert [(segment.SegmentLabel, segment.SegmentAlgorithmType) for segment in segmentation.SegmentSequence] == [
        (name, "AUTOMATIC") for name in NAMES.values()
    ]


def test_the_seg_as_a_volume_has_the_geometry_of_the_mask(tmp_path):
    _, series = write_export(tmp_path)
    result = hd.seg.segread(tmp_path / "seg.dcm").get_volume(combine_segments=True)
    indices = np.argwhere(result.array)
    ras = result.map_indices_to_reference(indices) * (-1, -1, 1)
    voxels = np.c_[ras, np.ones(len(ras))] @ np.linalg.inv(series.read().affine).T
    np.testing.assert_allclose(voxels, np.rint(voxels), atol=1e-4)
    mask = np.zeros(series.shape, np.uint8)
    mask[tuple(np.rint(voxels[:, :3]).astype(int).T)] = result.array[tuple(indices.T)]
    np.testing.assert_array_equal(mask.T, make_lesions())


def test_results_for_a_multi_frame_file_name_its_frames(tmp_path):
    images, _ = write_export(tmp_path, "enhanced")
    segmentation = hd.seg.segread(tmp_path / "seg.dcm")
    planes = segmentation.get_pixels_by_source_frame(
        images[-1].SOPInstanceUID, [6, 5, 4, 3, 2, 1], combine_segments=True, assert_missing_frames_are_empty=True
    )
    np.testing.assert_array_equal(planes, make_lesions())
    contours = dcmread(tmp_path / "rtstruct.dcm").ROIContourSequence[1].ContourSequence
    assert [contour.ContourImageSequence[0].ReferencedFrameNumber for contour in contours] == [4, 3]


@pytest.mark.parametrize("kind", ["regular", "tilted and uneven", "feet first"])
def test_scikit_image_rasterizes_the_contours_on_their_referenced_slices(tmp_path, kind):
    images, _ = write_export(tmp_path, kind)
    structures = dcmread(tmp_path / "rtstruct.dcm")
    planes = np.zeros_like(make_lesions())
    for roi in structures.ROIContourSequence:
        for contour in roi.ContourSequence:
            index = [image.SOPInstanceUID for image in images].index(
                contour.ContourImageSequence[0].ReferencedSOPInstanceUID
            )
            origin = get_position(images[index], 0, 0)
            steps = np.array([get_position(images[index], 0, 1), get_position(images[index], 1, 0)]) - origin
            points = np.reshape(contour.ContourData, (-1, 3)).astype(float) - origin
            polygon = points @ np.linalg.pinv(steps)
            np.testing.assert_allclose(polygon @ steps, points, atol=1e-3)
            planes[index][polygon2mask(planes.shape[1:], polygon)] = roi.ReferencedROINumber
    np.testing.assert_array_equal(planes, make_lesions())
    assert {roi.ROIGenerationAlgorithm for roi in structures.StructureSetROISequence} == {"AUTOMATIC"}


def test_plastimatch_rasterizes_the_contours(tmp_path):
    write_export(tmp_path)
    arguments = ["--input", "rtstruct.dcm", "--referenced-ct", "ct", "--output-prefix", "drawn"]
    subprocess.run(
        [require_program("plastimatch"), "convert", *arguments], cwd=tmp_path, check=True, capture_output=True
    )
    rasterized, expected = (
        sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "drawn/tumour.mha")) > 0,
        make_lesions() == 1,
    )
    assert 2 * (rasterized & expected).sum() / (rasterized.sum() + expected.sum()) >= 0.995


@pytest.mark.parametrize("kind", KINDS)
def test_both_are_read_back_and_carry_the_patient(tmp_path, kind):
    write_export(tmp_path, kind)
    grouping = group_directory(tmp_path)
    (series,) = grouping.series
    assert len(grouping.label_objects) == 2
    for labels in grouping.label_objects:
        assert labels.references_series(series)
        mask = read_structures(labels, series, {name: [] for name in NAMES.values()})
        np.testing.assert_array_equal(series.to_slices(mask).T[get_slice_order(series)], make_lesions())
        assert (dcmread(labels.path).PatientName, labels.patient_id) == ("Prüfung^Test", "P1")
    assert len({labels.header.study_uid for labels in grouping.label_objects}) == 1


def get_validation_errors(path):
    report = subprocess.run(
        [require_program("dciodvfy"), path], capture_output=True, text=True, errors="replace"
    ).stderr
    assert "Segmentation" in report or "RTStructureSet" in report
    return [line for line in report.splitlines() if "Error" in line]


@pytest.mark.parametrize("kind", KINDS)
def test_dciodvfy_finds_no_errors(tmp_path, kind):
    write_export(tmp_path, kind)
    assert get_validation_errors(tmp_path / "seg.dcm") + get_validation_errors(tmp_path / "rtstruct.dcm") == []


@pytest.mark.parametrize("write", WRITERS.values())
def test_an_empty_result_of_a_trial_model_is_valid_and_marked(tmp_path, write):
    save_datasets(make_datasets(make_volume()), tmp_path)
    write(
        path := tmp_path / "out.dcm",
        get_only_series(tmp_path),
        np.zeros((10, 12, 6), np.uint8),
        {3: "a\\b" * 40},
        trial=True,
    )
    grouping = group_directory(tmp_path)
    (labels,) = grouping.label_objects
    assert not read_structures(labels, grouping.series[0], {labels.names[0]: []}).any()
    assert "TRIAL" in dcmread(path).SeriesDescription
    assert get_validation_errors(path) == []


@pytest.mark.parametrize("write", WRITERS.values())
def test_a_mask_with_a_wrong_shape_or_label_is_rejected(tmp_path, write):
    save_datasets(make_datasets(make_volume()), tmp_path)
    with pytest.raises(InputError, match="shape"):
        write(tmp_path / "out.dcm", get_only_series(tmp_path), np.zeros((12, 10, 6), np.uint8), NAMES)
    with pytest.raises(InputError, match="labels"):
        write(tmp_path / "out.dcm", get_only_series(tmp_path), np.full((10, 12, 6), 3, np.uint8), NAMES)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_irregular_identity_is_copied_but_never_printed(tmp_path):
    irregular = {"PatientBirthDate": "11.03.1947", "AccessionNumber": "ACC778899" * 3, "PatientSex": "female"}
    save_datasets(make_datasets(make_volume(), StudyInstanceUID="1.02.abc", **irregular), tmp_path)
    script = """
import logging, pathlib, numpy
logging.basicConfig(level="INFO")
from data_prep.dicom import rtstruct, seg, series
(ct_series,) = series.group(pathlib.Path().iterdir()).series
seg.write_seg(pathlib.Path("seg.dcm"), ct_series, numpy.ones(ct_series.shape, "u1"), {1: "tumour"})
rtstruct.write_rtstruct(pathlib.Path("rtstruct.dcm"), ct_series, numpy.ones(ct_series.shape, "u1"), {1: "tumour"})
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert not any(secret in run.stdout + run.stderr for secret in ("1947", "ACC778899", "Secretname"))
    for name in WRITERS:
        assert {key: dcmread(tmp_path / f"{name}.dcm").get(key) for key in irregular} == irregular


@pytest.fixture
def orthanc(tmp_path):
    """A function that sends a request to this test's own Orthanc, which answers on loopback only."""
    program = shutil.which("Orthanc", path="/usr/sbin") or require_program("Orthanc")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "HttpPort": port,
        "RemoteAccessAllowed": False,
        "DicomServerEnabled": False,
        "AuthenticationEnabled": False,
    }
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))

    def send_request(route, data=None):
        call = Request(f"http://127.0.0.1:{port}/{route}", data, {"Content-Type": "application/dicom"})
        with build_opener(ProxyHandler({})).open(call, timeout=30) as response:
            return json.load(response)

    log = tmp_path / "orthanc.log"
    with log.open("w") as out, subprocess.Popen([program, "orthanc.json"], cwd=tmp_path, stderr=out) as server:
        try:
            deadline = time.monotonic() + 60
            while "Orthanc has started" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield send_request
        finally:
            server.kill()


def test_orthanc_stores_both_under_the_source_study(tmp_path, orthanc):
    images, series = write_export(tmp_path)
    for path in (*series.files, tmp_path / "seg.dcm", tmp_path / "rtstruct.dcm"):
        assert orthanc("instances", path.read_bytes())["Status"] == "Success"
    (study,) = orthanc("studies?expand")
    assert study["MainDicomTags"]["StudyInstanceUID"] == images[0].StudyInstanceUID
    stored_series = orthanc(f"studies/{study['ID']}/series")
    assert sorted(entry["MainDicomTags"]["Modality"] for entry in stored_series) == ["CT", "RTSTRUCT", "SEG"]
