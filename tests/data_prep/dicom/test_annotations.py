"""SEG and RTSTRUCT geometry, the choice of series, and reading without a series."""

import zlib

import numpy as np
import pytest
from pydicom import FileMetaDataset, dcmread, uid
from pydicom.encaps import encapsulate
from skimage.draw import polygon2mask

from data_prep.annotations.dicom_files import is_annotation_file, read_annotation, read_annotation_grid
from data_prep.dicom.rtstruct import write_rtstruct
from data_prep.dicom.seg import write_seg
from data_prep.errors import InputError
from data_prep.scan import Scan
from tests.data_prep.dicom.exports import (
    AXIAL,
    build_item,
    get_only_series,
    get_position,
    get_tilted_orientation,
    group_directory,
    make_datasets,
    make_volume,
    save_datasets,
)
from tests.data_prep.dicom.test_labels import make_box_contour, save_structures
from tests.data_prep.factories import discover_cases

SQUARE = np.pad(np.ones((3, 3), np.uint8), ((2, 7), (2, 5)))


def save_series(directory, slice_count=10, **tags):
    save_datasets(images := make_datasets(make_volume(slice_count), **tags), directory)
    return images


def build_seg(image, depths, frames, *, kind="BINARY", segments=None, thickness=2.5, step=None, **tags):
    """Build a SEG without highdicom. All frames belong to the first segment."""
    frames, segments = np.array(frames, np.uint8), segments or {1: "tumour"}
    measures = build_item(PixelSpacing=image.PixelSpacing, SliceThickness=thickness, SpacingBetweenSlices=step)
    shared = build_item(
        PixelMeasuresSequence=[measures], PlaneOrientationSequence=[build_item(ImageOrientationPatient=[*AXIAL])]
    )
    if kind != "LABELMAP":
        shared.SegmentIdentificationSequence = [build_item(ReferencedSegmentNumber=1)]
    bit_count = 1 if kind == "BINARY" else 8
    dataset = build_item(
        SOPClassUID=uid.SegmentationStorage,
        Modality="SEG",
        FrameOfReferenceUID=image.FrameOfReferenceUID,
        SegmentationType=kind,
        MaximumFractionalValue=255,
        SegmentSequence=[build_item(SegmentNumber=number, SegmentLabel=name) for number, name in segments.items()],
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            build_item(PlanePositionSequence=[build_item(ImagePositionPatient=[-20, 30, depth])]) for depth in depths
        ],
        **dict(zip(("NumberOfFrames", "Rows", "Columns"), frames.shape, strict=True)),
        **{"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "PixelRepresentation": 0},
        **{"BitsAllocated": bit_count, "BitsStored": bit_count, **tags},
        PixelData=(np.packbits(frames, bitorder="little") if kind == "BINARY" else frames).tobytes(),
    )
    dataset.file_meta = FileMetaDataset(build_item(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    return dataset


def save_seg(directory, *arguments, **options):
    return save_datasets([build_seg(*arguments, **options)], directory, "seg.dcm")[0]


def count_per_slice(path, **options):
    return np.count_nonzero(read_annotation(path, get_only_series(path.parent), **options).array, axis=(0, 1)).tolist()


def count_per_case(result):
    return {case.series.number: np.count_nonzero(case.read_raw_label(case.read()).array) for case in result.cases}


def add_reference(contour, image):
    contour.ContourImageSequence = [build_item(ReferencedSOPInstanceUID=image.SOPInstanceUID)]
    return contour


@pytest.mark.parametrize(
    ("depths", "thickness", "step", "source_thickness", "expected"),
    [
        ([2.5, 10, 17.5], 7.5, 7.5, 2.5, range(9)),
        ([2.5, 10], 7.5, 2.5, 2.5, range(6)),
        ([2.5, 17.5], None, None, 2.5, [1, 7]),
        ([2.5, 17.5], 7.5, None, 2.5, [0, 1, 2, 6, 7, 8]),
        ([3.75, 8.75], 5, None, 2.5, [1, 2, 3, 4]),
        ([5, 7.5], 7.5, None, None, [2, 3]),
        ([5], 7.5, None, 7.5, [2]),
    ],
    ids=[
        "thick",
        "spacing of the source",
        "no thickness",
        "empty frame omitted",
        "between slices",
        "overlapping frames",
        "overlapping source slices",
    ],
)
def test_seg_frame_covers_its_thickness(tmp_path, depths, thickness, step, source_thickness, expected):
    image, *_ = save_series(tmp_path, SliceThickness=source_thickness)
    path = save_seg(tmp_path, image, depths, [SQUARE] * len(depths), thickness=thickness, step=step)
    assert count_per_slice(path) == [9 * (index in expected) for index in range(10)]


@pytest.mark.parametrize(("values", "expected"), [((1, 1), [9, 9]), ((1, 200), [0, 9]), ((100, 100), None)])
def test_fractional_seg_is_thresholded_unless_binary_and_is_never_empty(tmp_path, values, expected):
    image, *_ = save_series(tmp_path, 2)
    path = save_seg(tmp_path, image, [0, 2.5], [SQUARE * value for value in values], kind="FRACTIONAL")
    if expected:
        assert count_per_slice(path) == expected
    else:
        with pytest.raises(InputError, match="tumour has content but covers no voxel"):
            count_per_slice(path)


@pytest.mark.parametrize("kind", ["BINARY", "LABELMAP"])
def test_seg_with_deflated_frames(tmp_path, kind):
    image, *_ = save_series(tmp_path, 2)
    frames = np.random.default_rng(0).integers(0, 2, (2, 12, 10), np.uint8)
    dataset = build_seg(image, [0, 2.5], frames, kind=kind)
    stored = [np.packbits(frame, bitorder="little") if kind == "BINARY" else frame for frame in frames]
    dataset.PixelData = encapsulate([zlib.compress(frame.tobytes(), wbits=-15) for frame in stored])
    dataset["PixelData"].is_undefined_length, dataset["PixelData"].VR = True, "OB"
    dataset.file_meta.TransferSyntaxUID, dataset.preamble = "1.2.840.10008.1.2.8.1", bytes(128)
    dataset.save_as(path := tmp_path / "seg.dcm", implicit_vr=False, little_endian=True, force_encoding=True)
    np.testing.assert_array_equal(read_annotation(path, get_only_series(tmp_path)).array.T, frames)


def test_label_map_background_is_the_pixel_padding_value(tmp_path):
    image, *_ = save_series(tmp_path, 2)
    dataset = build_seg(image, [0], [5 - 5 * SQUARE], kind="LABELMAP", segments={0: "liver", 5: "air"})
    dataset.add_new("PixelPaddingValue", "US", 5)
    (path,) = save_datasets([dataset], tmp_path, "seg.dcm")
    assert group_directory(tmp_path).label_objects[0].names == ["liver"]
    assert count_per_slice(path) == [9, 0]


@pytest.mark.parametrize("vertices", [[(2, 2), (6, 2), (6, 6), (2, 6)], [(1, 1), (9, 3), (3, 10)]])
def test_contour_through_pixel_centres_includes_its_own_pixels(tmp_path, vertices):
    images = save_series(tmp_path, 2)
    contours = [
        build_item(
            ContourGeometricType="CLOSED_PLANAR",
            ContourData=get_position(image, *np.transpose(points)).ravel().tolist(),
        )
        for image, points in zip(images, [vertices, [(4, 4), (6, 4)]], strict=True)
    ]
    mask = read_annotation(save_structures(tmp_path, images[0], {"GTV": contours}), get_only_series(tmp_path)).array
    np.testing.assert_array_equal(mask[..., 0], polygon2mask((10, 12), vertices))
    assert np.argwhere(mask[..., 1]).tolist() == [[4, 4], [5, 4], [6, 4]]


@pytest.mark.parametrize("indices", [[0, 3, 6, 9], [1, 3, 5], [0, 1, 2, 4, 7]])
def test_striped_annotation_is_rejected(tmp_path, indices):
    images = save_series(tmp_path)
    contours = save_structures(
        tmp_path, images[0], {"GTV": [make_box_contour(images[index], 2, 5) for index in indices]}
    )
    segments = save_seg(tmp_path, images[0], [2.5 * index for index in indices], [SQUARE] * len(indices))
    for path in (contours, segments):
        with pytest.raises(InputError, match="striped"):
            count_per_slice(path)


def test_striped_lesion_next_to_a_solid_one_is_rejected(tmp_path):
    images = save_series(tmp_path)
    contours = [make_box_contour(image, 0, 3) for image in images[::3]] + [
        make_box_contour(image, 6, 9) for image in images
    ]
    with pytest.raises(InputError, match="striped"):
        count_per_slice(save_structures(tmp_path, images[0], {"GTV": contours}))


@pytest.mark.parametrize("starts", [{0: 2, 1: 2, 5: 2, 6: 2}, {1: 2, 8: 2}, {0: 0, 3: 3, 6: 6}])
def test_separate_lesions_are_kept_as_drawn(tmp_path, starts):
    images = save_series(tmp_path)
    contours = [make_box_contour(images[index], start, start + 3) for index, start in starts.items()]
    path = save_structures(tmp_path, images[0], {"GTV": contours})
    assert count_per_slice(path) == [9 * (index in starts) for index in range(10)]


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([(2.1, 2.3)], "covers no voxel"),
        ([(2, 5), (40, 45)], "outside the field of view"),
        ([(2, 5), (6, 9, "OPEN_PLANAR")], "open contour"),
    ],
)
def test_contour_that_would_be_lost_is_rejected(tmp_path, boxes, message):
    image, *_ = save_series(tmp_path, 2)
    path = save_structures(tmp_path, image, {"GTV": [make_box_contour(image, *arguments) for arguments in boxes]})
    with pytest.raises(InputError, match=message):
        count_per_slice(path)


def test_roi_without_contours_is_rejected_with_the_drawn_names(tmp_path):
    image, *_ = save_series(tmp_path, 2)
    save_structures(tmp_path, image, {"GTV": [], "GTVp": [make_box_contour(image, 2, 5)]})
    assert "It has: GTVp" in discover_cases(tmp_path, structures=("GTV",)).refused[0].reason


def test_empty_segment_is_negative_unless_a_similar_one_exists(tmp_path):
    image, *_ = save_series(tmp_path, 2)
    save_seg(tmp_path, image, [0], [SQUARE], segments={1: "GTVp", 2: "GTV", 3: "node"})
    assert count_per_case(discover_cases(tmp_path, structures=("node",))) == {2: 0}
    with pytest.raises(InputError, match="GTV=GTVp"):
        count_per_case(discover_cases(tmp_path, structures=("GTV",)))


@pytest.mark.parametrize("structures", [("GVT",), ("tumour=GVT",), ("GTV", "GVT")])
def test_name_or_alias_that_matches_nothing_is_an_error(tmp_path, structures):
    image, *_ = save_series(tmp_path, 2)
    save_structures(tmp_path, image, {"GTV": [make_box_contour(image, 2, 5)]})
    with pytest.raises(InputError, match=r"--structure GVT matches no structure.*GTV"):
        discover_cases(tmp_path, structures=structures)


def save_phases(directory):
    arterial = save_series(directory / "arterial", 2, SeriesNumber=1)
    return arterial, save_series(directory / "venous", 2, FrameOfReferenceUID=arterial[0].FrameOfReferenceUID)


def test_each_roi_labels_only_the_phase_that_it_references(tmp_path):
    (arterial, _), (venous, _) = save_phases(tmp_path)
    rois = {
        "artery": [add_reference(make_box_contour(arterial, 2, 5), arterial)],
        "vein": [add_reference(make_box_contour(venous, 2, 4), venous)],
    }
    save_structures(tmp_path, arterial, rois)
    assert count_per_case(result := discover_cases(tmp_path, structures=("artery",))) == {1: 9}
    assert result.refused == []
    assert count_per_case(discover_cases(tmp_path, structures=("vessel=artery,vein",))) == {1: 9, 2: 4}
    assert discover_cases(tmp_path, structures=("artery",), series="2").cases == []


def test_roi_without_references_that_fits_two_phases_needs_a_choice(tmp_path):
    (image, _), _ = save_phases(tmp_path)
    save_structures(tmp_path, image, {"GTV": [make_box_contour(image, 2, 5)]})
    result = discover_cases(tmp_path)
    assert (result.cases, len(result.refused)) == ([], 2)
    assert "--series" in result.refused[0].reason
    assert count_per_case(discover_cases(tmp_path, series="2")) == {2: 9}


def test_each_roi_follows_its_own_frame_of_reference_despite_the_patient_id(tmp_path):
    first, second = (save_series(tmp_path / str(number), 2, SeriesNumber=number)[0] for number in (1, 2))
    dataset = dcmread(
        path := save_structures(
            tmp_path, first, {"a": [make_box_contour(first, 2, 5)], "b": [make_box_contour(second, 2, 4)]}
        )
    )
    dataset.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = second.FrameOfReferenceUID
    dataset.PatientID = "another"
    dataset.save_as(path)
    assert count_per_case(discover_cases(tmp_path, structures=("GTV=a,b",))) == {1: 9, 2: 4}


def test_sibling_series_is_labelled_only_on_request_and_with_a_note(tmp_path):
    (arterial, _), _ = save_phases(tmp_path)
    path = save_structures(
        tmp_path / "venous", arterial, {"GTV": [add_reference(make_box_contour(arterial, 2, 5), arterial)]}
    )
    venous = group_directory(tmp_path / "venous")
    assert not venous.label_objects[0].references_series(venous.series[0])
    mask = read_annotation(path, venous.series[0])
    assert (mask.array.sum(), "another series" in mask.notes[0]) == (9, True)
    save_series(tmp_path / "unrelated", 2)
    with pytest.raises(InputError, match="no structure that was drawn on this series"):
        read_annotation(path, get_only_series(tmp_path / "unrelated"))


@pytest.mark.parametrize(
    ("name", "index", "structures", "expected"),
    [("node", 1, ("GTV", "node"), 18), ("GTV", 1, (), 18), ("GTV", 0, (), 9)],
    ids=["two structures", "two lesions", "copy"],
)
def test_annotations_in_several_files_are_joined(tmp_path, name, index, structures, expected):
    images = save_series(tmp_path, 2)
    save_structures(tmp_path, images[0], {"GTV": [make_box_contour(images[0], 2, 5)]})
    save_seg(tmp_path, images[0], [2.5 * index], [SQUARE], segments={1: name})
    assert count_per_case(discover_cases(tmp_path, structures=structures)) == {2: expected}


def test_seg_concatenation_needs_all_its_parts(tmp_path):
    image, _ = save_series(tmp_path, 2)
    parts = [
        build_seg(image, [2.5 * index], [SQUARE], ConcatenationUID="1.2.3", InConcatenationNumber=index + 1)
        for index in range(2)
    ]
    paths = save_datasets(parts, tmp_path, "seg{}.dcm")
    assert count_per_case(discover_cases(tmp_path)) == {2: 18}
    paths[1].unlink()
    result = group_directory(tmp_path)
    assert (result.label_objects, "part 2 is missing" in result.refused[0][1]) == ([], True)


@pytest.mark.parametrize("write", [write_seg, write_rtstruct])
def test_own_output_is_a_prediction_until_it_is_edited(tmp_path, write):
    save_series(tmp_path, 2)
    write(path := tmp_path / "out.dcm", get_only_series(tmp_path), np.ones((10, 12, 2), np.uint8), {1: "tumour"})
    assert group_directory(tmp_path).label_objects[0].is_prediction
    dataset = dcmread(path)
    for element in dataset.iterall():
        if element.keyword in ("SegmentAlgorithmType", "ROIGenerationAlgorithm"):
            element.value = "SEMIAUTOMATIC"
    dataset.save_as(path)
    assert not group_directory(tmp_path).label_objects[0].is_prediction


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_annotation_on_a_flipped_volume_in_any_axis_order(tmp_path, order):
    images = save_series(tmp_path, 4)
    scan, expected = get_only_series(tmp_path).read(), np.zeros((10, 12, 4), np.uint8)
    expected[2:5, 2:5, :2] = 1
    affine = scan.affine @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1, 3], [0, 0, 0, 1]]
    expected = expected[..., ::-1].transpose(order)
    like = Scan(array=np.zeros_like(expected), affine=affine[:, [*order, 3]], modality="ct")
    contours = save_structures(tmp_path, images[0], {"GTV": [make_box_contour(image, 2, 5) for image in images[:2]]})
    for path in (contours, save_seg(tmp_path, images[0], [0, 2.5], [SQUARE] * 2)):
        assert is_annotation_file(path)
        np.testing.assert_array_equal(read_annotation(path, like).array, expected)
    assert not is_annotation_file(tmp_path / "IM0000.dcm")
    with pytest.raises(InputError, match="no voxel grid"):
        read_annotation_grid(contours)


@pytest.mark.parametrize("depths", [[0, 2.5, 5, 7.5], [0, 2.5, 7.5, 10]], ids=["even", "missing slice"])
def test_own_seg_without_its_series_keeps_its_volume_or_is_rejected(tmp_path, depths):
    save_series(tmp_path, 4, depths=depths, orientation=get_tilted_orientation(20))
    series, path = get_only_series(tmp_path), tmp_path / "seg.dcm"
    write_seg(path, series, series.to_grid(np.stack([SQUARE.T] * 4, axis=2)), {1: "tumour"})
    grid = read_annotation_grid(path)
    if depths[-1] == 10:
        with pytest.raises(InputError, match="unevenly spaced"):
            read_annotation(path, grid)
    else:
        measured = read_annotation(path, grid).array.sum() * np.prod(grid.spacing)
        assert measured == pytest.approx(36 * 0.5 * 0.8 * 2.5 * np.cos(np.radians(20)))


def test_grid_of_a_seg_grows_to_cover_the_contours_of_an_rtstruct(tmp_path):
    images = make_datasets(make_volume(4))
    segments = save_seg(tmp_path, images[0], [2.5], [SQUARE[:5, :5]])
    contours = save_structures(tmp_path, images[0], {"GTV": [make_box_contour(image, 2, 8) for image in images]})
    grid = read_annotation_grid(contours, segments)
    reference, prediction = (read_annotation(path, grid).array for path in (contours, segments))
    assert (reference.sum(), prediction.sum(), (reference & prediction).sum()) == (4 * 36, 9, 9)


def test_grid_of_two_segs_covers_both_and_keeps_omitted_frames_empty(tmp_path):
    (image,) = make_datasets(make_volume(1))
    first = save_seg(tmp_path / "a", image, [5, 15], [SQUARE] * 2)
    second = save_seg(tmp_path / "b", image, [0], [SQUARE])
    grid = read_annotation_grid(first, second)
    np.testing.assert_allclose(grid.affine, [[-0.5, 0, 0, 20], [0, -0.8, 0, -30], [0, 0, 2.5, 0], [0, 0, 0, 1]])
    counts = [read_annotation(path, grid).array.sum(axis=(0, 1)).tolist() for path in (first, second)]
    assert counts == [[0, 0, 9, 0, 0, 0, 9], [9, 0, 0, 0, 0, 0, 0]]
