import highdicom as hd
import numpy as np
import pytest
from pydicom import FileMetaDataset, dcmread, uid

from data_prep.dicom.seg import write_seg
from data_prep.errors import InputError
from tests.data_prep.dicom.exports import (
    build_item,
    get_only_series,
    get_position,
    get_tilted_orientation,
    group_directory,
    make_datasets,
    make_volume,
    read_structures,
    save_datasets,
)


def make_box_contour(dataset, low, high, kind="CLOSED_PLANAR"):
    """Return a contour around the pixels from low up to high, with no reference to an image."""
    points = get_position(dataset, np.array([low, high, high, low]) - 0.5, np.array([low, low, high, high]) - 0.5)
    return build_item(ContourGeometricType=kind, ContourData=np.round(points, 3).ravel().tolist())


def save_structures(directory, image, structures):
    dataset = build_item(
        SOPClassUID=uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        StructureSetROISequence=[
            build_item(ROINumber=index, ROIName=name, ReferencedFrameOfReferenceUID=image.FrameOfReferenceUID)
            for index, name in enumerate(structures)
        ],
        ROIContourSequence=[
            build_item(ReferencedROINumber=index, ContourSequence=contours)
            for index, contours in enumerate(structures.values())
        ][::-1],
        RTROIObservationsSequence=[
            build_item(ReferencedROINumber=index, RTROIInterpretedType="EXTERNAL" if name == "Skin" else "")
            for index, name in enumerate(structures)
        ],
    )
    dataset.file_meta = FileMetaDataset(build_item(TransferSyntaxUID=uid.ImplicitVRLittleEndian))
    (path,) = save_datasets([dataset], directory, name="RS.dcm")
    return path


def load_objects(directory):
    grouping = group_directory(directory)
    assert grouping.refused == []
    return *grouping.series, *grouping.label_objects


@pytest.mark.parametrize("degrees", [0, 20])
def test_structures_by_alias_with_holes_and_no_image_references(tmp_path, degrees):
    save_datasets(images := make_datasets(make_volume(), orientation=get_tilted_orientation(degrees)), tmp_path)
    structures = {
        "Skin": [make_box_contour(image, 0, 10) for image in images],
        "GTV-1": [make_box_contour(images[2], 1, 8), make_box_contour(images[2], 3, 5)],
        "Node": [make_box_contour(images[2], 6, 9), make_box_contour(images[5], 0, 2)],
        "Isocentre": [build_item(ContourGeometricType="POINT", ContourData=[0, 0, 0])],
    }
    save_structures(tmp_path, images[0], structures)
    series, labels = load_objects(tmp_path)
    assert (labels.kind, labels.names, labels.outlines) == ("rtstruct", ["Skin", "GTV-1", "Node"], ["Skin"])
    assert labels.references_series(series)
    expected = np.zeros((6, 12, 10), np.uint8)
    expected[2, 1:8, 1:8] = 1
    expected[2, 3:5, 3:5] = 0
    expected[2, 6:9, 6:9] = expected[5, :2, :2] = 2
    mask = read_structures(labels, series, {"tumour": ["gtv", "gtv-1"], "NODE": []})
    np.testing.assert_array_equal(series.to_slices(mask).T, expected)

    with pytest.raises(InputError, match="It has: Skin, GTV-1, Node"):
        read_structures(labels, series, {"liver": []})
    with pytest.raises(InputError, match="outer one first"):
        read_structures(labels, series, {"Node": [], "Skin": []})


def test_a_structure_set_does_not_refer_to_another_scan(tmp_path):
    save_datasets(images := make_datasets(make_volume()), tmp_path / "a")
    save_datasets(make_datasets(make_volume()), tmp_path / "b")
    save_structures(tmp_path, images[0], {"GTV": [make_box_contour(images[0], 1, 4)]})
    first, second, labels = load_objects(tmp_path)
    assert (labels.references_series(first), labels.references_series(second)) == (True, False)


def test_a_label_belongs_to_the_phase_that_it_was_drawn_on(tmp_path):
    first = make_datasets(make_volume())
    shared_uids = {key: first[0].get(key) for key in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    save_datasets(first + make_datasets(make_volume(seed=1), AcquisitionNumber=2, **shared_uids), tmp_path)
    write_seg(tmp_path / "seg.dcm", group_directory(tmp_path).series[1], np.ones((10, 12, 6), np.uint8), {1: "tumour"})
    first_phase, second_phase, labels = load_objects(tmp_path)
    assert (labels.references_series(first_phase), labels.references_series(second_phase)) == (False, True)


@pytest.mark.parametrize("position", [(-20, 30, 1.2), (-20, 30, 15), (200, 30, 5)])
def test_contours_outside_the_series_are_rejected(tmp_path, position):
    save_datasets(images := make_datasets(make_volume()), tmp_path)
    save_structures(
        tmp_path, images[0], {"GTV": [make_box_contour(make_datasets(make_volume(1), positions=[position])[0], 1, 4)]}
    )
    series, labels = load_objects(tmp_path)
    with pytest.raises(InputError, match=r"RS\.dcm, GTV lies"):
        read_structures(labels, series, {"GTV": []})


def test_a_contour_on_a_missing_slice_is_interpolated_like_the_slice(tmp_path):
    images = make_datasets(make_volume())
    save_datasets(images[:2] + images[3:], tmp_path)
    save_structures(tmp_path, images[0], {"GTV": [make_box_contour(image, 1, 4) for image in images[1:4]]})
    series, labels = load_objects(tmp_path)
    assert read_structures(labels, series, {"GTV": []}).sum(axis=(0, 1)).tolist() == [0, 9, 9, 9, 0, 0]


def test_a_truncated_structure_set_is_rejected_and_its_series_is_not(tmp_path):
    save_datasets(images := make_datasets(make_volume(2)), tmp_path)
    path = save_structures(tmp_path, images[0], {"GTV": [make_box_contour(image, 1, 4) for image in images]})
    content = path.read_bytes()
    for size in range(content.index(b"RTSTRUCT"), content.rindex(b"\x06\x30\x80\x00"), 9):
        path.write_bytes(content[:size])
        grouping = group_directory(tmp_path)
        assert (len(grouping.series), grouping.label_objects, [file for file, _ in grouping.refused]) == (
            1,
            [],
            [path],
        ), size


def save_segmentation(directory, images, pixels, kind, **options):
    tissue = hd.sr.CodedConcept("85756007", "SCT", "Tissue")
    segments = [
        hd.seg.SegmentDescription(index, name, tissue, tissue, "MANUAL") for index, name in enumerate("AB", start=1)
    ]
    generate_uid = uid.generate_uid
    segmentation = hd.seg.Segmentation(
        images, pixels, kind, segments, generate_uid(), 1, generate_uid(), 1, "m", "m", "1", "1", **options
    )
    segmentation.save_as(directory / "seg.dcm")


def make_complete_images():
    blanks = dict.fromkeys(("PatientSex", "StudyID", "StudyDate", "StudyTime"), "")
    return make_datasets(make_volume(6, 11, 9), SliceThickness=2.5, **blanks)


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [("BINARY", uid.ExplicitVRLittleEndian), ("FRACTIONAL", uid.RLELossless), ("LABELMAP", uid.JPEGLSLossless)],
)
def test_each_type_of_seg_with_empty_slices_omitted(tmp_path, kind, syntax):
    save_datasets(images := make_complete_images(), tmp_path)
    expected = np.zeros((6, 11, 9), np.uint8)
    expected[[1, 4]] = np.random.default_rng(0).integers(0, 3, (2, 11, 9))
    save_segmentation(tmp_path, images, expected, kind, transfer_syntax_uid=syntax)
    series, labels = load_objects(tmp_path)
    assert (labels.kind, labels.names, labels.references_series(series)) == ("seg", ["A", "B"], True)
    np.testing.assert_array_equal(read_structures(labels, series, {"a": [], "b": []}).T, expected)
    np.testing.assert_array_equal(read_structures(labels, series, {"b": []}).T, expected == 2)


def test_seg_frames_that_are_cropped_and_transposed(tmp_path):
    save_datasets(images := make_complete_images(), tmp_path)
    expected = np.zeros((6, 11, 9), np.uint8)
    expected[:, 2:9, 3:8] = np.random.default_rng(0).integers(0, 3, (6, 7, 5))
    save_segmentation(
        tmp_path,
        images,
        expected[:, 2:9, 3:8].transpose(0, 2, 1),
        "BINARY",
        plane_orientation=hd.PlaneOrientationSequence("PATIENT", [0, 1, 0, 1, 0, 0]),
        plane_positions=[hd.PlanePositionSequence("PATIENT", get_position(image, 3, 2)) for image in images],
        pixel_measures=hd.PixelMeasuresSequence([0.5, 0.8], 2.5),
    )
    series, labels = load_objects(tmp_path)
    np.testing.assert_array_equal(read_structures(labels, series, {"A": [], "B": []}).T, expected)


def test_a_truncated_seg_is_rejected(tmp_path):
    save_datasets(make_datasets(make_volume()), tmp_path)
    write_seg(path := tmp_path / "seg.dcm", get_only_series(tmp_path), np.ones((10, 12, 6), np.uint8), {1: "tumour"})
    path.write_bytes(path.read_bytes()[: -len(dcmread(path).PixelData) // 2])
    series, labels = load_objects(tmp_path)
    with pytest.raises(InputError, match="corrupt SEG"):
        read_structures(labels, series, {"tumour": []})
