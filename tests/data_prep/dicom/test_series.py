import logging
import shutil

import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.fileset import FileSet

from data_prep.dicom.headers import read_header
from data_prep.errors import InputError
from tests.data_prep.dicom.exports import (
    SECRETS,
    build_enhanced,
    get_only_series,
    group_directory,
    make_datasets,
    make_volume,
    save_datasets,
)


def assert_volumes(grouping, *volumes):
    assert grouping.refused == []
    assert sorted(series.read().array.T.tobytes() for series in grouping.series) == sorted(
        array.tobytes() for array in volumes
    )


def make_two_phases(**tags):
    first = make_datasets(make_volume(seed=1))
    shared_uids = {key: first[0].get(key) for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    return first, make_datasets(make_volume(seed=2), **shared_uids, **tags)


def test_a_series_has_its_files_and_geometry_without_decoding(tmp_path):
    tags = {"SpecificCharacterSet": "GB18030", "SeriesDescription": "动脉期", "Manufacturer": "dualclaw phantom"}
    paths = save_datasets(make_datasets(make_volume(), depths=-2.5 * np.arange(6), **tags), tmp_path)
    series = get_only_series(tmp_path)
    assert series.files == paths[::-1]
    assert (series.shape, series.spacing) == ((10, 12, 6), (0.5, 0.8, 2.5))
    assert (series.patient_id, series.number, series.description) == ("P1", 2, "动脉期")
    scan = series.read()
    assert (scan.modality, scan.synthetic, scan.array.dtype) == ("ct", True, np.int16)
    assert scan.array.T.flags.c_contiguous


def test_several_series_in_one_directory(tmp_path):
    mixed = [
        image
        for pair in zip(
            make_datasets(make_volume(seed=1)), make_datasets(make_volume(seed=2), Modality="MR"), strict=True
        )
        for image in pair
    ]
    save_datasets(mixed + make_datasets(make_volume(seed=3)), tmp_path)
    grouping = group_directory(tmp_path)
    assert_volumes(grouping, *(make_volume(seed=seed) for seed in (1, 2, 3)))
    assert sorted(series.modality for series in grouping.series) == ["ct", "ct", "mr"]


@pytest.mark.parametrize("shift", [0, 0.7, 1.25, 5])
@pytest.mark.parametrize("tag", [{"AcquisitionNumber": 2}, {"AcquisitionTime": "101500"}, {"EchoNumbers": 2}])
def test_two_phases_under_one_uid_are_separated_by_a_tag(tmp_path, tag, shift):
    first, second = make_two_phases(depths=shift + 2.5 * np.arange(6), **tag)
    save_datasets([(first + second)[index] for index in np.random.default_rng(0).permutation(12)], tmp_path)
    grouping = group_directory(tmp_path)
    assert_volumes(grouping, make_volume(seed=1), make_volume(seed=2))
    assert [series.part for series in grouping.series] == [1, 2]


@pytest.mark.parametrize("numbers", [range(12), [*range(6), *range(11, 5, -1)], [*range(0, 12, 2), *range(1, 12, 2)]])
def test_two_phases_are_separated_by_their_numbering(tmp_path, numbers):
    first, second = make_two_phases()
    for dataset, number in zip(first + second, numbers, strict=True):
        dataset.InstanceNumber = dataset.AcquisitionNumber = number
    save_datasets(first + second, tmp_path)
    assert_volumes(group_directory(tmp_path), make_volume(seed=1), make_volume(seed=2))


@pytest.mark.parametrize("shift", [0, 0.7, 400])
def test_phases_or_patients_with_the_same_uids_are_separated_by_directory(tmp_path, shift):
    first, second = make_two_phases(depths=shift + 2.5 * np.arange(6))
    save_datasets(first, tmp_path / "arterial phase")
    save_datasets(second, tmp_path / "venous phase")
    assert_volumes(group_directory(tmp_path), make_volume(seed=1), make_volume(seed=2))


@pytest.mark.parametrize("shift", [0, 0.7, 400])
def test_a_corrupt_file_in_one_directory_does_not_reject_another_with_the_same_uids(tmp_path, shift):
    first, second = make_two_phases(depths=shift + 2.5 * np.arange(6))
    save_datasets(first, tmp_path / "a")
    path = save_datasets(second, tmp_path / "b")[2]
    path.write_bytes(path.read_bytes()[:-10])
    grouping = group_directory(tmp_path)
    assert ([series.files[0].parent.name for series in grouping.series], len(grouping.refused)) == (["a"], 1)
    path.unlink()
    assert [(series.shape[2], len(series.notes)) for series in group_directory(tmp_path).series] == [(6, 0), (6, 1)]


@pytest.mark.parametrize("numbers", [[None] * 12, [3, 11, 0, 7, 9, 4, 8, 1, 10, 2, 5, 6]])
def test_indistinguishable_phases_are_rejected(tmp_path, numbers):
    first, second = make_two_phases()
    for dataset, number in zip(first + second, numbers, strict=True):
        dataset.InstanceNumber = number
    save_datasets(first + second, tmp_path)
    grouping = group_directory(tmp_path)
    assert grouping.series == []
    assert "separate directory" in grouping.refused[0][1]


@pytest.mark.parametrize(
    ("modality", "acquisitions"), [("CT", [1, 1, 2, 2, 3, 3]), ("CT", [1, 2, 2, 2, 2, 1]), ("MR", [1, 2, 1, 2, 1, 2])]
)
def test_one_phase_in_several_acquisitions_is_not_split(tmp_path, modality, acquisitions):
    datasets = make_datasets(make_volume(), Modality=modality)
    for dataset, number in zip(datasets, acquisitions, strict=True):
        dataset.AcquisitionNumber = number
    save_datasets(datasets, tmp_path)
    assert_volumes(group_directory(tmp_path), make_volume())


def test_slabs_that_share_a_border_slice_are_one_volume(tmp_path):
    first, second = make_two_phases(depths=12.5 + 2.5 * np.arange(6), AcquisitionNumber=2)
    paths = save_datasets(first + second, tmp_path)
    grouping = group_directory(tmp_path)
    assert_volumes(grouping, np.concatenate([make_volume(seed=1), make_volume(seed=2)[1:]]))
    assert [path for path, _ in grouping.left_out] == [paths[6]]


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
        {"ImageType": ["DERIVED", "SECONDARY"], "ImagePositionPatient": None},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"SOPClassUID": uid.XRayRadiationDoseSRStorage, "Modality": "SR"},
        {"SOPClassUID": uid.PositronEmissionTomographyImageStorage, "Modality": "PT"},
        {"orientation": (1, 0, 0, 0, 0, -1)},
        {"SamplesPerPixel": 3},
    ],
)
def test_a_file_that_is_no_slice_is_skipped_and_listed_even_under_the_same_uid(tmp_path, tags):
    first, second = make_two_phases(**tags)
    skipped_path, *_ = save_datasets(second[:1] + first, tmp_path)
    grouping = group_directory(tmp_path)
    assert_volumes(grouping, make_volume(seed=1))
    assert [path for path, _ in grouping.left_out] == [skipped_path]


def test_bolus_tracking_is_skipped(tmp_path):
    save_datasets(make_datasets(make_volume(), depths=[7] * 6), tmp_path)
    grouping = group_directory(tmp_path)
    assert (grouping.series, grouping.refused, len(grouping.left_out)) == ([], [], 6)


def test_a_single_slice_is_a_volume(tmp_path):
    save_datasets(make_datasets(make_volume(1), SliceThickness=3), tmp_path)
    assert get_only_series(tmp_path).read().spacing == (0.5, 0.8, 3)


@pytest.mark.parametrize("duplication", ["copied", "new uid", "compressed", "whole directory"])
def test_a_duplicate_slice_is_used_once(tmp_path, duplication):
    datasets = make_datasets(make_volume())
    paths = save_datasets(datasets, tmp_path / "ct")
    if duplication == "new uid":
        datasets[2].update({"SOPInstanceUID": uid.generate_uid(), "InstanceNumber": 7})
    if duplication == "compressed":
        datasets[2].compress(uid.RLELossless)
    if duplication == "whole directory":
        shutil.copytree(tmp_path / "ct", tmp_path / "ct - Copy")
    else:
        save_datasets(datasets[2:3], tmp_path / "ct", name="IM0002 (1).dcm")
    grouping = group_directory(tmp_path)
    assert_volumes(grouping, make_volume())
    assert grouping.series[0].files == paths
    assert len(grouping.left_out) == (6 if duplication == "whole directory" else 1)


@pytest.mark.parametrize("numbers", [[None] * 6, [4, 1, 5, 2, 6, 3], [1] * 6])
def test_slices_are_sorted_by_position_alone(tmp_path, numbers):
    datasets = make_datasets(make_volume())
    for dataset, number in zip(datasets, numbers, strict=True):
        dataset.InstanceNumber = number
    save_datasets([datasets[index] for index in (3, 0, 5, 1, 4, 2)], tmp_path)
    assert_volumes(group_directory(tmp_path), make_volume())


def test_enhanced_frames_read_as_a_classic_series(tmp_path):
    first, second = make_two_phases(TemporalPositionIndex=2, RescaleIntercept=100)
    save_datasets(first, tmp_path / "classic")
    save_datasets(
        [build_enhanced([(first + second)[index] for index in np.random.default_rng(0).permutation(12)])],
        tmp_path / "enhanced",
    )
    grouping = group_directory(tmp_path / "enhanced")
    assert_volumes(grouping, make_volume(seed=1), make_volume(seed=2) + 100)
    np.testing.assert_array_equal(grouping.series[0].read().affine, get_only_series(tmp_path / "classic").read().affine)


def test_a_dicomdir_export_among_stray_files(tmp_path):
    export = FileSet()
    for dataset in make_datasets(make_volume(), StudyDate="20200101", StudyTime="1200", StudyID="1"):
        export.add(dataset)
    export.write(directory := tmp_path / "病人 [1] (copy)")
    slices = next(path for path in directory.rglob("IM*")).parent
    other_files = {
        "README": b"Disc 1",
        "notes.txt": b"",
        "._IM000001": b"\0\5\26\7",
        "notes.dcm": b"plain text",
        "1.png": b"x",
    }
    for name, content in other_files.items():
        (slices / name).write_bytes(content)
    grouping = group_directory(tmp_path)
    assert_volumes(grouping, make_volume())
    assert sorted(path.name for path in grouping.other) == sorted(other_files)
    assert grouping.left_out == [(directory / "DICOMDIR", "a DICOMDIR index")]


@pytest.mark.parametrize("directories", ["aaabbb", "ababab", "abcdef"])
def test_a_series_spread_over_directories_is_joined(tmp_path, directories):
    for index, dataset in enumerate(make_datasets(make_volume())):
        save_datasets([dataset], tmp_path / directories[index], start=index)
    assert_volumes(group_directory(tmp_path), make_volume())


def test_depth_ranges_in_two_directories_are_joined_across_a_missing_slice(tmp_path):
    datasets = make_datasets(make_volume(9))
    save_datasets(datasets[:4], tmp_path / "a")
    save_datasets(datasets[5:], tmp_path / "b")
    assert get_only_series(tmp_path).shape[2] == 9


def test_emptied_uids_and_patient_id(tmp_path):
    keywords = ("PatientID", "SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
    empty = dict.fromkeys((*keywords, "FrameOfReferenceUID"), "")
    save_datasets(
        make_datasets(make_volume(seed=1), **empty) + make_datasets(make_volume(seed=2), SeriesNumber=3, **empty),
        tmp_path / "a",
    )
    save_datasets(make_datasets(make_volume(seed=3), **empty), tmp_path / "b")
    grouping = group_directory(tmp_path)
    assert_volumes(grouping, *(make_volume(seed=seed) for seed in (1, 2, 3)))
    assert {series.patient_id for series in grouping.series} == {""}


@pytest.mark.parametrize("size", [*range(31900, 32300, 26), 200_000])
def test_a_long_private_header(tmp_path, size):
    datasets = make_datasets(make_volume(2))
    datasets[0].private_block(0x29, "TEST", create=True).add_new(0x10, "OB", bytes(size))
    save_datasets(datasets, tmp_path)
    assert_volumes(group_directory(tmp_path), make_volume(2))


def test_new_uids_on_every_slice(tmp_path):
    datasets = make_datasets(make_volume())
    for dataset in datasets:
        dataset.update({f"{name}UID": uid.generate_uid() for name in ("SeriesInstance", "FrameOfReference")})
    last = save_datasets(datasets, tmp_path)[-1]
    assert_volumes(group_directory(tmp_path), make_volume())
    last.write_bytes(last.read_bytes()[:-10])
    assert group_directory(tmp_path).series == []


@pytest.mark.filterwarnings("ignore:Expected .* VR")
@pytest.mark.parametrize("implicit", [True, False])
@pytest.mark.parametrize("with_meta", [True, False])
def test_a_contradicted_or_missing_transfer_syntax(tmp_path, implicit, with_meta):
    for index, dataset in enumerate(make_datasets(make_volume())):
        if with_meta:
            dataset.preamble = bytes(128)
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if implicit else uid.ImplicitVRLittleEndian
        else:
            del dataset.file_meta
        dataset.save_as(tmp_path / str(index), implicit_vr=implicit, little_endian=True, force_encoding=True)
    assert_volumes(group_directory(tmp_path), make_volume())


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_file_truncated_anywhere_rejects_its_series_and_no_other(tmp_path, syntax):
    datasets = make_datasets(make_volume(3))
    if syntax == uid.RLELossless:
        datasets[2].compress(syntax)
    datasets[2].file_meta.TransferSyntaxUID = syntax
    # The last slice, since no gap would reveal that it is missing.
    path = save_datasets(datasets, tmp_path / "a")[-1]
    save_datasets(make_datasets(make_volume(2, seed=1)), tmp_path / "b")
    content = path.read_bytes()
    for size in range(0, len(content) - 2, 5):
        path.write_bytes(content[:size])
        grouping = group_directory(tmp_path)
        assert [series.files[0].parent.name for series in grouping.series] == ["b"], size
        ((refused_path, reason),) = grouping.refused
        assert refused_path == path
        assert path.name in reason
        assert not any(secret in reason for secret in SECRETS.values())


@pytest.mark.parametrize("name", ["IM{:04}.dcm", "I{}0", "1.2.840.{}.77", "{:03}"])
def test_an_empty_file_rejects_only_the_series_that_it_lies_in(tmp_path, name):
    paths = save_datasets(make_datasets(make_volume(seed=1)) + make_datasets(make_volume(seed=2)), tmp_path, name=name)
    paths[-1].write_bytes(b"")
    grouping = group_directory(tmp_path)
    assert [series.files for series in grouping.series] == [paths[:6]]
    assert [path for path, _ in grouping.refused] == [paths[-1]]


def test_an_empty_file_among_mixed_series_rejects_all_that_it_could_be_part_of(tmp_path):
    paths = save_datasets(
        [
            image
            for pair in zip(make_datasets(make_volume()), make_datasets(make_volume()), strict=True)
            for image in pair
        ],
        tmp_path,
    )
    paths[-1].write_bytes(b"")
    assert group_directory(tmp_path).series == []


@pytest.mark.parametrize(
    "tags",
    [
        {"ImagePositionPatient": None},
        {"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]},
        {"PixelSpacing": [0, 0]},
        {"RescaleSlope": 0},
        {"RescaleSlope": None, "RescaleIntercept": None},
        {"NumberOfFrames": 2},
        {"Rows": 13},
    ],
)
def test_a_slice_with_invalid_geometry_or_rescale_rejects_its_series(tmp_path, tags):
    datasets = make_datasets(make_volume())
    datasets[0].update(tags)
    paths = save_datasets(datasets, tmp_path)
    grouping = group_directory(tmp_path)
    assert grouping.series == []
    assert paths[0].name in grouping.refused[0][1]


def test_read_header_distinguishes_other_files_from_corrupt_ones(tmp_path):
    (path,) = save_datasets(make_datasets(make_volume(1)), tmp_path)
    assert read_header(path).modality == "CT"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated"):
        read_header(path)
    path.write_bytes(b"\x89PNG" + bytes(200))
    assert read_header(path) is None


@pytest.mark.parametrize(("frames", "accepted"), [(2500, True), (4097, False)])
def test_the_size_limit_is_applied_to_the_header(tmp_path, frames, accepted):
    (first,) = make_datasets(make_volume(1), Rows=512, Columns=512)
    dataset = build_enhanced([first] * frames)
    for index, frame in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        frame.PlanePositionSequence[0].ImagePositionPatient = [0, 0, index]
        del frame.FrameContentSequence, frame.PixelValueTransformationSequence
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    dataset.PixelData = encapsulate([b"never decoded."])
    save_datasets([dataset], tmp_path)
    grouping = group_directory(tmp_path)
    assert [series.shape for series in grouping.series] == [(512, 512, frames)] * accepted
    assert accepted or "limit of 4096 slices" in grouping.refused[0][1]


def test_no_result_or_log_holds_a_name_birth_date_or_accession_number(tmp_path, caplog):
    first, second = make_two_phases(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    save_datasets(first + second[:1], tmp_path / "good")
    save_datasets(make_datasets(make_volume(3), depths=[0, 1, 50]), tmp_path / "gap")
    with caplog.at_level(logging.DEBUG):
        grouping = group_directory(tmp_path)
    assert len(grouping.series) == len(grouping.left_out) == len(grouping.refused) == 1
    output = f"{grouping} {vars(grouping.series[0])} {caplog.text}"
    assert not any(secret in output for secret in SECRETS.values())
