import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread
from scipy.ndimage import gaussian_filter, map_coordinates

from data_prep.errors import InputError
from tests.data_prep.dicom.exports import build_item, get_position, get_voxel_index, group_directory, read_structures

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REGULAR = [
    *("dicom/abdomen_jpeg2000", "dicom/enhanced", "dicom/with_rtstruct", "dicom/with_seg/ct-3slice"),
    *("dicom/with_seg/24x38x3/image", "dicom/with_seg/24x38x3/multiframe", "dicom/uneven"),
    *(f"sarcoma_dicom/STS_{number}" for number in ("002", "019", "042")),
]


def iter_reference_slices(directory):
    """Yield each slice's geometry and HU by pydicom alone, with padding as air."""
    for path in sorted(directory.rglob("*")):
        if not path.is_file() or (dataset := dcmread(path)).Modality != "CT":
            continue
        frames = [dataset]
        if "PerFrameFunctionalGroupsSequence" in dataset:
            groups = [
                [dataset.SharedFunctionalGroupsSequence[0], frame_group]
                for frame_group in dataset.PerFrameFunctionalGroupsSequence
            ]
            frames = [
                build_item(
                    **{
                        element.keyword: element.value
                        for group in pair
                        for element in group.iterall()
                        if element.VR == "DS"
                    }
                )
                for pair in groups
            ]
        for tags, stored in zip(frames, dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns), strict=True):
            hu = stored * float(tags.RescaleSlope) + float(tags.RescaleIntercept)
            yield tags, np.where(stored == dataset.get("PixelPaddingValue"), -1024, hu)


def read_only_series(directory):
    grouping = group_directory(directory)
    assert grouping.refused == grouping.left_out == []
    (series,) = grouping.series + grouping.skipped_series
    return series.read()


@pytest.mark.parametrize("name", REGULAR)
def test_every_pixel_is_at_the_position_that_its_tags_give(real_data, name):
    scan = read_only_series(real_data / name)
    assert scan.array.dtype == np.int16
    for tags, hu in iter_reference_slices(real_data / name):
        rows, columns = np.array([0, 0, hu.shape[0] - 1]), np.array([0, hu.shape[1] - 1, 0])
        indices = get_voxel_index(scan, get_position(tags, columns, rows))
        index = round(indices[0, 2])
        np.testing.assert_allclose(indices, np.c_[columns, rows, [index] * 3], atol=1e-3)
        np.testing.assert_array_equal(scan.array[..., index].T, hu)


@pytest.mark.parametrize("name", ["tilted", "tilted_uneven"])
def test_tilted_slices_fit_best_at_the_position_that_their_tags_give(real_data, name):
    scan = read_only_series(real_data / "dicom" / name)
    # Blurred within the plane, so that the comparison measures position and not the noise that interpolation smooths.
    blurred = gaussian_filter(scan.array.astype(np.float32), (2, 2, 0))
    rows, columns = np.mgrid[40:480:8, 40:480:8]
    offsets = np.array([(0, 0, 0), (1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 0.5), (0, 0, -0.5)])
    errors = np.zeros(len(offsets))
    for tags, hu in iter_reference_slices(real_data / "dicom" / name):
        indices, expected = (
            get_voxel_index(scan, get_position(tags, columns, rows)),
            gaussian_filter(hu, 2)[rows, columns],
        )
        samples = [map_coordinates(blurred, (indices + offset).T, order=1, mode="nearest").T for offset in offsets]
        errors += np.abs(samples - expected).mean(axis=(1, 2))
        assert np.corrcoef(samples[0].ravel(), expected.ravel())[0, 1] > 0.98
    assert errors.argmin() == 0


@pytest.mark.parametrize("patient", ["STS_002", "STS_019", "STS_042"])
def test_the_sarcoma_contours_give_the_published_labels_exactly(real_data, patient):
    grouping = group_directory(real_data / "sarcoma_dicom" / patient)
    (series,), (labels,) = grouping.series, grouping.label_objects
    published = nib.load(real_data / "sarcoma_ct" / "labels" / f"{patient}.nii.gz")
    assert labels.references_series(series)
    np.testing.assert_allclose(series.read().affine, published.affine, atol=1e-4)
    np.testing.assert_array_equal(read_structures(labels, series, {"tumour": ["gtv_mass_ct"]}), published.dataobj)


def test_the_invalid_structure_sets_are_rejected_and_the_valid_one_is_read(real_data):
    grouping = group_directory(real_data / "dicom/with_rtstruct")
    (series,), (*invalid, valid) = grouping.series, grouping.label_objects
    assert valid.references_series(series)
    assert read_structures(valid, series, {"ROI-1": []}).any()
    assert len(invalid) == 2
    for labels in invalid:
        with pytest.raises(InputError, match="off the slices"):
            read_structures(labels, series, {"ROI-1": []})


@pytest.mark.parametrize(
    ("seg", "nrrds"),
    [
        ("liver.dcm", ["liver_seg.nrrd"]),
        ("label.seg", ["24x38x3/nrrd/label.nrrd"]),
        ("partial_overlaps.dcm", [f"partial_overlaps-{index}.nrrd" for index in (1, 2, 3)]),
    ],
)
def test_each_segment_equals_its_nrrd(real_data, seg, nrrds):
    directory = real_data / "dicom/with_seg"
    grouping = group_directory(directory)
    (labels,) = (annotation for annotation in grouping.label_objects if annotation.path.name == seg)
    (series,) = filter(labels.references_series, grouping.series)
    masks = [sitk.GetArrayFromImage(sitk.ReadImage(directory / name)) for name in nrrds]
    expected = {(mask == value).tobytes() for mask in masks for value in np.unique(mask)[1:]}
    assert {read_structures(labels, series, {name: []}).T.tobytes() for name in labels.names} == expected
