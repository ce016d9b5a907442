"""Which DICOM images are scans, skipped series or photographs, and what their headers add to a Scan."""

import imagecodecs
import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import convert_color_space

from data_prep.dicom.photos import read_dicom_photo
from data_prep.errors import InputError
from tests.data_prep.dicom.exports import (
    build_enhanced,
    build_item,
    get_only_series,
    group_directory,
    make_datasets,
    make_volume,
    save_datasets,
)
from tests.data_prep.dicom.test_writers import WRITERS, get_validation_errors

DERIVED = ["DERIVED", "SECONDARY", "AXIAL"]
RGB = (np.indices((24, 32, 3)) * np.reshape([3, 2, 50], (3, 1, 1, 1))).sum(axis=0).astype(np.uint8)


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ImageType": [*DERIVED, "PERFUSION"]}, "perfusion map"),
        ({"RescaleType": "MGML"}, "RescaleType MGML"),
        ({"ImageType": ["DERIVED", "PRIMARY", "PERFUSION", "RCBF"], "RescaleType": "US"}, "RCBF"),
        ({"ImageType": [*DERIVED, "MAT_SPECIFIC"], "RescaleType": "HU"}, "material map"),
        (
            {"RealWorldValueMappingSequence": [build_item(MeasurementUnitsCodeSequence=[build_item(CodeValue="s")])]},
            "unit s",
        ),
        ({"ImageType": [*DERIVED, "CT_SOM5 MIP"]}, "MIP"),
        ({"ImageType": DERIVED, "SeriesDescription": "Lung_MIP 10mm"}, "MIP"),
        ({"ImageType": [*DERIVED, "MAXIMUM"], "Modality": "MR"}, "MIP"),
    ],
)
def test_maps_and_projections_are_skipped_with_a_quality_warning(tmp_path, tags, reason):
    save_datasets(make_datasets(make_volume(2), **tags), tmp_path)
    grouping = group_directory(tmp_path)
    (series,) = grouping.skipped_series
    assert (grouping.series, grouping.refused) == ([], [])
    assert reason in series.skip_reason
    assert reason in series.read().quality_warnings[0]


@pytest.mark.parametrize(
    "tags",
    [
        {"RescaleType": "US"},
        {"RescaleType": "Hounsfield Unit"},
        {"ImageType": [*DERIVED, "VMI"]},
        {"ImageType": ["ORIGINAL", "PRIMARY", "PERFUSION", "NONE"], "SeriesDescription": "CBF protocol"},
        {"ImageType": DERIVED, "SeriesDescription": "Omipaque 3mm"},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"PhotometricInterpretation": "MONOCHROME1"},
    ],
)
def test_ordinary_ct_keeps_its_hounsfield_units(tmp_path, tags):
    save_datasets(make_datasets(make_volume(3), **tags), tmp_path)
    scan = get_only_series(tmp_path).read()
    np.testing.assert_array_equal(scan.array.T, make_volume(3))
    assert (scan.quality_warnings, scan.burned_in_annotation) == ((), False)


@pytest.mark.parametrize(
    ("stored", "tags"),
    [
        (make_volume(3), {"RescaleSlope": None, "RescaleIntercept": None}),
        (make_volume(3), {"PixelSpacing": None}),
        (make_volume(3).astype(np.uint8), {}),
        (make_volume(1), {}),
    ],
)
def test_secondary_capture_without_a_calibrated_stack_is_skipped(tmp_path, stored, tags):
    save_datasets(make_datasets(stored, SOPClassUID=uid.SecondaryCaptureImageStorage, **tags), tmp_path)
    grouping = group_directory(tmp_path)
    assert (grouping.series, grouping.refused, len(grouping.left_out)) == ([], [], len(stored))


def test_monochrome1_mr_is_inverted(tmp_path):
    stored = (make_volume(2) + 1000).astype(np.uint16)
    save_datasets(
        make_datasets(stored, Modality="MR", PhotometricInterpretation="MONOCHROME1", BitsStored=12), tmp_path
    )
    np.testing.assert_array_equal(get_only_series(tmp_path).read().array.T, 4095 - stored)


@pytest.mark.parametrize(("numbers", "total"), [((1, 2, 3), 3), ((1, 2), 3), ((2, 3), None), ((1,), None)])
def test_concatenation_needs_all_its_parts(tmp_path, numbers, total):
    images = make_datasets(make_volume(6), ConcatenationUID="1.2.3", InConcatenationTotalNumber=total)
    parts = [build_enhanced(images[2 * number - 2 : 2 * number]) for number in numbers]
    for part, number in zip(parts, numbers, strict=True):
        part.InConcatenationNumber = number
    save_datasets(parts, tmp_path)
    if len(numbers) == 3:
        np.testing.assert_array_equal(get_only_series(tmp_path).read().array.T, make_volume(6))
    else:
        grouping = group_directory(tmp_path)
        assert (grouping.series, "concatenation" in grouping.refused[0][1]) == ([], True)


def test_implausible_spacing_is_rejected_from_the_header(tmp_path):
    save_datasets(make_datasets(make_volume(2), spacing=(700, 700)), tmp_path)
    assert "implausible voxel spacing of 700 x 700" in group_directory(tmp_path).refused[0][1]


def test_burned_in_annotation_of_any_slice_marks_the_scan(tmp_path):
    images = make_datasets(make_volume(3), BurnedInAnnotation="NO")
    images[1].BurnedInAnnotation = "YES"
    save_datasets(images, tmp_path)
    assert get_only_series(tmp_path).read().burned_in_annotation


@pytest.mark.parametrize("kind", WRITERS)
def test_output_states_its_warnings_and_inherits_the_source_history(tmp_path, kind):
    code = build_item(CodeValue="113100", CodingSchemeDesignator="DCM", CodeMeaning="Profil für Vertraulichkeit")
    history = {"PatientIdentityRemoved": "YES", "DeidentificationMethodCodeSequence": [code]}
    images = make_datasets(make_volume(2), SpecificCharacterSet="ISO_IR 100", **history)
    images[1].update(
        build_item(LossyImageCompression="01", LossyImageCompressionRatio=8, LossyImageCompressionMethod="ISO_10918_1")
    )
    save_datasets(images, tmp_path)
    series, path, warnings = get_only_series(tmp_path), tmp_path / "out.dcm", ["The extent is 5 mm.", "±\\\n" * 600]
    series.synthetic = True
    WRITERS[kind](path, series, np.ones(series.shape, np.uint8), {1: "tumour"}, trial=True, quality_warnings=warnings)
    dataset = dcmread(path)
    details = dataset.SegmentSequence[0].SegmentDescription if kind == "seg" else dataset.StructureSetDescription
    assert dataset.SeriesDescription == "dualclaw: DOUBTFUL, TRIAL MODEL, SYNTHETIC, research only"
    assert details.startswith("DOUBTFUL: The extent is 5 mm. ±")
    assert (dataset.PatientIdentityRemoved, dataset.DeidentificationMethodCodeSequence[0]) == ("YES", code)
    if kind == "seg":
        assert (dataset.LossyImageCompression, dataset.LossyImageCompressionRatio) == ("01", 8)
    assert get_validation_errors(path) == []


def save_photo(directory, stored, photometric, *, syntax=None, encode=None, **tags):
    defaults = {"SOPClassUID": uid.OphthalmicPhotography8BitImageStorage, "Modality": "OP", "spacing": (0.01, 0.01)}
    layout = {"SamplesPerPixel": 3 if stored.ndim == 3 else 1, "PlanarConfiguration": 0}
    (dataset,) = make_datasets(stored[None], PhotometricInterpretation=photometric, **defaults | layout | tags)
    if encode:
        dataset.PixelData, dataset.file_meta.TransferSyntaxUID = encapsulate([encode(stored)]), syntax
        dataset["PixelData"].VR = "OB"
    elif syntax:
        dataset.compress(syntax, stored, encoding_plugin="pydicom")
    return save_datasets([dataset], directory)[0]


YBR = convert_color_space(RGB, "RGB", "YBR_FULL")
PHOTOS = {
    "rgb": (RGB, "RGB", {}),
    "planar": (RGB, "RGB", {"PlanarConfiguration": 1, "PixelData": np.moveaxis(RGB, 2, 0).tobytes()}),
    "ybr": (YBR, "YBR_FULL", {"SOPClassUID": uid.VLPhotographicImageStorage, "Modality": "XC"}),
    "rle": (YBR, "YBR_FULL", {"syntax": uid.RLELossless}),
    "jpeg": (
        RGB,
        "YBR_FULL_422",
        {
            "syntax": uid.JPEGBaseline8Bit,
            "encode": lambda array: imagecodecs.jpeg8_encode(array, 100, subsampling="422"),
        },
    ),
    "jpeg lossless": (
        RGB,
        "RGB",
        {"syntax": uid.JPEGLosslessSV1, "encode": lambda array: imagecodecs.jpeg8_encode(array, lossless=True)},
    ),
    "jpeg-ls": (YBR, "YBR_FULL", {"syntax": uid.JPEGLSLossless, "encode": imagecodecs.jpegls_encode}),
    "jpeg 2000": (RGB, "YBR_RCT", {"syntax": uid.JPEG2000Lossless, "encode": imagecodecs.jpeg2k_encode}),
}


@pytest.mark.parametrize("kind", PHOTOS)
def test_colour_photo_in_each_encoding(tmp_path, kind):
    stored, photometric, options = PHOTOS[kind]
    path = save_photo(tmp_path, stored, photometric, **options)
    assert [header.path for header in group_directory(tmp_path).photos] == [path]
    scan = read_dicom_photo(path)
    assert (scan.modality, scan.pixel_size, scan.array.dtype) == ("photo", 0.01, np.uint8)
    np.testing.assert_allclose(scan.array.astype(int), RGB, atol=3 if photometric.startswith("YBR_FULL") else 0)


def test_12_bit_monochrome1_photo_fills_the_range_and_keeps_its_header_flags(tmp_path):
    stored, tags = np.array([[0, 1365, 4095]], np.uint16), {"BitsStored": 12, "BurnedInAnnotation": "YES"}
    scan = read_dicom_photo(save_photo(tmp_path, stored, "MONOCHROME1", spacing=(0.01, 0.02), **tags))
    assert scan.array.tolist() == [[[65535] * 3, [43690] * 3, [0] * 3]]
    assert (scan.pixel_size, scan.burned_in_annotation) == (None, True)


def test_palette_photo(tmp_path):
    palette = np.random.default_rng(0).integers(0, 65536, (256, 3), np.uint16)
    dataset = dcmread(path := save_photo(tmp_path, RGB[..., 0], "PALETTE COLOR"))
    for colour, table in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(f"{colour}PaletteColorLookupTableData", "OW", table.tobytes())
    dataset.save_as(path)
    np.testing.assert_array_equal(read_dicom_photo(path).array, palette[RGB[..., 0]])


@pytest.mark.parametrize(("tags", "message"), [({"NumberOfFrames": 2}, "2 frames"), ({"Rows": 99}, "corrupt")])
def test_multi_frame_or_truncated_photo_is_rejected(tmp_path, tags, message):
    with pytest.raises(InputError, match=message):
        read_dicom_photo(save_photo(tmp_path, RGB, "RGB", **tags))
