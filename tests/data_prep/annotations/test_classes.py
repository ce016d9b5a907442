"""A class is identified by its name, else by its colour, else by its value."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageDraw

from data_prep.annotations.classes import LabelClass, build_classes, match_classes
from data_prep.annotations.mask_files import read_mask_file, read_mask_with_grid, read_structure_files, write_mask
from data_prep.annotations.mask_images import VOC_PALETTE
from data_prep.convert import convert
from data_prep.dataset import load_dataset
from data_prep.dataset.check import check_dataset
from data_prep.errors import InputError
from data_prep.images import read_scan
from data_prep.masks import read_mask
from data_prep.options import Options
from data_prep.scan import Scan
from tests.data_prep.factories import (
    AFFINE,
    make_ct,
    make_photo,
    make_photo_mask,
    make_volume_mask,
    read_voxels,
    write_image,
    write_nifti,
    write_pairs,
)

RED, BLUE, GREEN = (255, 0, 0), (0, 0, 255), (0, 130, 0)  # RED and GREEN have the same luminance.
VOLUME = Scan(array=make_ct(), affine=AFFINE, modality="ct")
INNER = make_volume_mask() * (np.arange(12) < 6)[:, None]


def build_indices(*values):
    """One band of 180 pixels for each value."""
    return sum(
        (np.roll(make_photo_mask(value), 7 * index, axis=0) for index, value in enumerate(values)), make_photo_mask(0)
    )


def draw_bands(*colors):
    return np.array([(0, 0, 0), *colors], np.uint8)[build_indices(*range(1, len(colors) + 1))]


def build_palette_image(indices, palette):
    image = Image.fromarray(indices)
    image.putpalette([channel for color in palette for channel in color])
    return image


def convert_photos(root, masks, suffix=".png", **options):
    for index, mask in enumerate(masks):
        write_image(root / f"source/images/c{index}.png", make_photo(index))
        write_image(root / f"source/masks/c{index}{suffix}", mask)
    assert convert(root / "source", root / "out", Options(**options)).refused == []
    return load_dataset(root / "out")


def count_labels(dataset):
    """The voxel count of each class name, for each case."""
    arrays = [read_mask_with_grid(case.label)[0].array for case in dataset.cases]
    return [
        {name: int((array == label).sum()) for label, name in dataset.label_names.items() if label in array}
        for array in arrays
    ]


def write_segmentation(path, layers, segments):
    """``segments`` contains the name, layer and value of each segment."""
    reference = sitk.ReadImage(write_nifti(path.parent / ".grid.nii", make_volume_mask()))
    array = np.stack([layer.T for layer in layers], axis=-1).astype(np.uint8)
    image = sitk.GetImageFromArray(array if len(layers) > 1 else array[..., 0], isVector=len(layers) > 1)
    if layers[0].size > 1:
        image.CopyInformation(reference)
    for index, (name, layer, value) in enumerate(segments):
        for key, text in {"ID": f"Segment_{index}", "Name": name, "Layer": layer, "LabelValue": value}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    sitk.WriteImage(image, path)
    return path


def test_slicer_segments_match_by_name_and_an_empty_segmentation_is_negative(tmp_path):
    for index in range(3):
        write_nifti(tmp_path / f"source/images/c{index}.nii.gz", make_ct(index))
    labels = tmp_path / "source/labels"
    write_segmentation(labels / "c0.seg.nrrd", [make_volume_mask() + INNER], [("kidney", 0, 1), ("tumor", 0, 2)])
    write_segmentation(labels / "c1.seg.nrrd", [make_volume_mask(2) - INNER], [("Kidney", 0, 2), ("tumor", 0, 1)])
    write_segmentation(labels / "c2.seg.nrrd", [np.zeros((1, 1, 1))], [("tumor", 0, 1)])
    assert "1 empty mask, used as negative: c2" in str(convert(tmp_path / "source", tmp_path / "out"))
    counts = count_labels(load_dataset(tmp_path / "out"))
    assert [{name.lower(): count for name, count in case.items()} for case in counts] == [
        *[{"kidney": 18, "tumor": 12}] * 2,
        {},
    ]


def test_structures_select_segments_and_layers(tmp_path):
    path = write_segmentation(tmp_path / "a.seg.nrrd", [make_volume_mask(), INNER], [("kidney", 0, 1), ("tumor", 1, 1)])
    np.testing.assert_array_equal(read_mask_file(path, VOLUME, structures={"GTV": ["Tumor"]}).array, INNER)
    merged_mask = read_mask_file(path, VOLUME, structures={"kidney": [], "tumor": []})
    np.testing.assert_array_equal(merged_mask.array, make_volume_mask() + INNER)
    for structures, cause in [
        (None, "overlap"),
        ({"tumor": [], "kidney": []}, "fully covered"),
        ({"kidney": [], "cyst": []}, "no structure cyst"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_mask_file(path, VOLUME, structures=structures)
    with pytest.raises(InputError, match="no names"):
        read_mask_file(write_nifti(tmp_path / "b.nii", make_volume_mask()), VOLUME, structures={"tumor": []})


def test_structure_files_are_merged(tmp_path):
    files = {
        "liver": [write_nifti(tmp_path / "liver.nii", make_volume_mask(255))],
        "cyst": [write_nifti(tmp_path / "cyst.nii", INNER)],
    }
    mask = read_structure_files(files, VOLUME)
    np.testing.assert_array_equal(mask.array, make_volume_mask() + INNER)
    assert mask.names == {1: "liver", 2: "cyst"}
    with pytest.raises(InputError, match="no mask file for spleen"):
        read_structure_files(files | {"spleen": []}, VOLUME)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "liver\ntumor\n"),
        ("class_names.txt", "__ignore__\n_background_\nliver\ntumor\n"),
        ("label_names.txt", "0: background\n2: tumor\n1: liver\n"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nliver:9,8,7::\ntumor:1,2,3::\n"),
        ("any.txt", '# ITK-SnAP\n 0 0 0 0 0 0 0 "Clear Label"\n 1 255 0 0 1 1 1 "liver"\n 2 0 255 0 1 1 1 "tumor"\n'),
        ("a_ColorTable.ctbl", "# Color table\n0 Background 0 0 0 0\n1 liver 9 8 7 255\n2 tumor 1 2 3 255\n"),
        ("dataset.json", json.dumps({"labels": {"background": 0, "liver": 1, "tumor": 2}})),
    ],
)
def test_class_tables_name_values(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    path = write_nifti(tmp_path / "a.nii", make_volume_mask() + INNER)
    assert read_mask_file(path, VOLUME).classes == (LabelClass(1, "liver"), LabelClass(2, "tumor"))
    np.testing.assert_array_equal(read_mask_file(path, VOLUME, structures={"tumor": []}).array, INNER)


def test_modified_class_table_triggers_reconversion(tmp_path):
    source = write_pairs(tmp_path / "source", range(2))
    for name in ("liver", "spleen"):
        (source / "classes.txt").write_text(name)
        convert(source, tmp_path / "out")
        assert load_dataset(tmp_path / "out").label_names == {1: name}


def test_single_class_list_names_a_binary_mask(tmp_path):
    (tmp_path / "classes.txt").write_text("background\nvessel\n")
    assert read_mask_with_grid(write_image(tmp_path / "a.png", make_photo_mask()))[0].classes == (
        LabelClass(255, "vessel"),
    )


def test_values_above_255_are_distinct_across_single_class_files(tmp_path):
    assert check_volumes(tmp_path, [make_volume_mask() * np.int16(value) for value in (1000, 2000, 1000, 2000)]) == []
    assert count_labels(load_dataset(tmp_path / "out")) == [{"value_1000": 30}, {"value_2000": 30}] * 2


def test_color_map_names_colors(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/labelmap.txt").write_text("background:0,0,0::\nartery:255,0,0::\nvein:0,0,255::\n")
    dataset = convert_photos(tmp_path, [draw_bands(BLUE), draw_bands(RED)])
    assert dataset.label_names == {1: "artery", 2: "vein"}
    assert count_labels(dataset) == [{"vein": 180}, {"artery": 180}]


def test_colors_are_distinct_across_single_class_files(tmp_path):
    dataset = convert_photos(tmp_path, [draw_bands(RED), draw_bands(BLUE), draw_bands(GREEN, RED)])
    assert count_labels(dataset) == [
        {"color_ff0000": 180},
        {"color_0000ff": 180},
        {"color_008200": 180, "color_ff0000": 180},
    ]
    model_classes = build_classes(dataset.label_names, dataset.label_values)
    assert match_classes([LabelClass(1, color=BLUE)], model_classes) == {1: 1}


@pytest.mark.parametrize("suffix", [".gif", ".png"])
def test_palette_order_does_not_renumber_classes(tmp_path, suffix):
    masks = [
        build_palette_image(build_indices(1, 2, 2), [(0, 0, 0), RED, BLUE]),
        build_palette_image(build_indices(2, 1, 1), [(0, 0, 0), BLUE, RED]),
    ]
    assert count_labels(convert_photos(tmp_path, masks, suffix)) == [{"color_ff0000": 180, "color_0000ff": 360}] * 2


def test_voc_palettes_keep_their_numbers(tmp_path):
    masks = [build_palette_image(build_indices(*values), VOC_PALETTE) for values in [(3,), (1, 3), (1,)]]
    assert convert_photos(tmp_path, masks).label_values == {1: 1, 2: 3}
    with pytest.raises(InputError, match="unannotated"):
        read_mask_with_grid(write_image(tmp_path / "a.png", build_palette_image(build_indices(1, 255), VOC_PALETTE)))


@pytest.mark.parametrize(
    ("label_class", "targets", "expected"),
    [
        (LabelClass(2, "Tumor"), [LabelClass(1, "tumor"), LabelClass(2, "kidney")], 1),
        (LabelClass(1, "cyst"), [LabelClass(1, "tumor")], None),
        (LabelClass(29, color=BLUE), [LabelClass(1, color=RED)], None),
        (LabelClass(255), [LabelClass(1, color=RED)], 1),
        (LabelClass(76, color=RED), [LabelClass(1)], 1),
        (LabelClass(2), [LabelClass(1)], None),
        (LabelClass(5), [LabelClass(2, "a"), LabelClass(5, "b")], 2),
    ],
)
def test_match_classes(label_class, targets, expected):
    targets = dict(enumerate(targets, start=1))
    if expected:
        assert match_classes([label_class], targets) == {label_class.value: expected}
    else:
        with pytest.raises(InputError, match="none of the expected classes"):
            match_classes([label_class], targets)


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize(("factor", "method"), [(2, "BOX"), (4, "BOX"), (4, "LANCZOS")])
@pytest.mark.parametrize("colors", [(RED, BLUE), (RED, (255, 255, 255)), ((200, 40, 40), (40, 200, 60))])
def test_blended_pixels_are_assigned_to_the_nearest_main_color(tmp_path, colors, factor, method, suffix):
    image = Image.new("RGB", (96 * factor, 72 * factor))
    for color, row in zip(colors, (10, 40), strict=True):
        ImageDraw.Draw(image).line([0, row * factor, 96 * factor, (row + 17) * factor], color, 7 * factor)
    expected = [(np.array(image) == color).all(axis=2).sum() / factor**2 for color in colors]
    mask = read_mask_with_grid(write_image(tmp_path / f"a{suffix}", image.resize((96, 72), Image.Resampling[method])))[
        0
    ]
    assert len(mask.classes) == 2
    targets = {label: LabelClass(label, color=color) for label, color in enumerate(colors, start=1)}
    if (255, 255, 255) in colors:
        targets[2] = LabelClass(255)
    assert np.bincount(mask.map_classes(targets).ravel())[1:] == pytest.approx(expected, rel=0.12)


@pytest.mark.parametrize("method", ["LANCZOS", "BILINEAR"])
def test_blends_of_adjacent_classes_create_no_class(tmp_path, method):
    image = Image.new("RGB", (400, 400))
    for row in range(10, 400, 24):
        for start, color in [(0, RED), (200, BLUE)]:
            ImageDraw.Draw(image).rectangle([start, row, start + 200, row + 10], color)
    path = write_image(tmp_path / "a.png", image.resize((151, 200), Image.Resampling[method]))
    assert {label_class.color for label_class in read_mask_with_grid(path)[0].classes} == {RED, BLUE}


def test_thin_class_in_a_blend_color_is_rejected_as_ambiguous(tmp_path):
    image = Image.new("RGB", (400, 400))
    for row, color, width in [(20, RED, 40), (150, BLUE, 40), (280, (128, 0, 128), 7)]:
        ImageDraw.Draw(image).line([0, row, 400, row + 70], color, width)
    with pytest.raises(InputError, match="ambiguous"):
        read_mask_with_grid(write_image(tmp_path / "a.png", image.resize((100, 100), Image.Resampling.LANCZOS)))


def test_soft_edges_of_a_grey_class_create_no_class(tmp_path):
    image = Image.new("L", (400, 400))
    ImageDraw.Draw(image).ellipse([50, 50, 300, 250], 128)
    mask = read_mask_with_grid(write_image(tmp_path / "a.png", image.resize((100, 100), Image.Resampling.LANCZOS)))[0]
    assert len(mask.classes) == 1


def test_class_with_lower_opacity_is_preserved(tmp_path):
    pixels = np.array([(0, 0, 0, 0), (*RED, 255), (*BLUE, 80)], np.uint8)[build_indices(1, 0, 2)]
    assert len(read_mask_with_grid(write_image(tmp_path / "a.png", pixels))[0].classes) == 2


def test_stored_255_of_an_imagej_mask_is_foreground(tmp_path):
    path = write_image(tmp_path / "a.tif", 255 - make_photo_mask(), tiffinfo={262: 0, 270: "ImageJ=1.54f\n"})
    np.testing.assert_array_equal(read_mask_with_grid(path)[0].array, make_photo_mask())


def test_labels_with_a_scale_factor_are_rounded(tmp_path):
    labels = np.resize(np.arange(13.0), VOLUME.shape)
    nib.save(nib.Nifti1Image(labels, AFFINE, dtype=np.uint8), tmp_path / "a.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.nii", VOLUME), labels)
    with pytest.raises(InputError, match="fractions"):
        read_mask(write_nifti(tmp_path / "b.nii", make_volume_mask() * 0.004), VOLUME)


def test_a_label_may_match_the_qform_and_outputs_keep_both_transforms(tmp_path):
    image = nib.Nifti1Image(make_ct(), AFFINE + np.eye(4, k=3) * 33)
    image.set_qform(AFFINE, code=1)
    nib.save(image, tmp_path / "image.nii")
    scan = read_scan(tmp_path / "image.nii")
    np.testing.assert_array_equal(
        read_mask(write_nifti(tmp_path / "label.nii", make_volume_mask()), scan), make_volume_mask()
    )
    header = nib.load(write_mask(tmp_path / "output", make_volume_mask(), scan)).header
    for field in ("qform_code", "sform_code", "qoffset_x", "srow_x", "xyzt_units"):
        np.testing.assert_array_equal(header[field], image.header[field])


def check_volumes(root, masks):
    source = write_pairs(root / "source", range(len(masks)))
    for index, mask in enumerate(masks):
        write_nifti(source / f"labels/c{index}.nii.gz", mask)
    convert(source, root / "out")
    return check_dataset(root / "out")


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ([make_volume_mask(2)] + [make_volume_mask()] * 9, "c0: the mask has value 2"),
        ([1 - make_volume_mask()] + [make_volume_mask()] * 9, "border in c0"),
        ([make_volume_mask() + INNER] + [make_volume_mask()] * 9, None),
        ([make_volume_mask(2)] * 4 + [make_volume_mask()] * 6, None),
        (
            [
                make_volume_mask(3),
                make_volume_mask(2),
                make_volume_mask(2),
                make_volume_mask() + INNER,
                make_volume_mask(),
                make_volume_mask(0),
            ],
            None,
        ),
    ],
)
def test_check_finds_outliers_but_not_rare_classes(tmp_path, masks, cause):
    problems = check_volumes(tmp_path, masks)
    assert [cause in problem for problem in problems] == ([True] if cause else [])


@pytest.mark.parametrize(("reds", "class_count"), [((255, 254), 1), ((255, 240), 2), ((1, 2), 2)])
def test_indistinguishable_colors_are_one_class(tmp_path, reds, class_count):
    for index, pair in enumerate([reds[:1], reds[1:], reds]):
        write_image(tmp_path / f"source/images/c{index}.png", make_photo(index))
        pixels = np.zeros((24, 32, 3), np.uint8)
        for offset, red in enumerate(pair):
            pixels[2 + 10 * offset : 9 + 10 * offset, 4:20, 0] = red
        write_image(tmp_path / f"source/masks/c{index}.png", pixels)
    assert not convert(tmp_path / "source", tmp_path / "out").refused
    assert len(load_dataset(tmp_path / "out").label_names) == class_count
    assert check_dataset(tmp_path / "out", thorough=True) == []


def test_named_rare_class_is_not_an_outlier(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/classes.txt").write_text("benign\nmalignant\n")
    assert check_volumes(tmp_path, [make_volume_mask(2)] + [make_volume_mask()] * 9) == []


@pytest.mark.parametrize("axis", range(3))
def test_a_striped_mask_is_rejected(tmp_path, axis):
    source, mask = write_pairs(tmp_path / "source", range(2)), np.zeros_like(make_volume_mask())
    np.moveaxis(mask, axis, 0)[1:6:2, 1:5, 1:5] = 1
    write_nifti(source / "labels/c0.nii.gz", mask)
    (rejected_case,) = convert(source, tmp_path / "out").refused
    assert "slices 2, 4 and 6" in rejected_case.reason
    np.testing.assert_array_equal(read_voxels(tmp_path / "out/labels/c1.nii.gz"), make_volume_mask())
