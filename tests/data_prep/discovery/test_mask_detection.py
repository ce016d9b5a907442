import numpy as np
import pytest
from scipy import ndimage

from data_prep.cli import main
from data_prep.discovery.mask_detection import is_mask
from data_prep.discovery.sources import find_cases
from tests.data_prep.factories import discover_cases, write_files, write_image, write_series

ROWS, COLUMNS = np.indices((200, 200))
FIELD_OF_VIEW = np.hypot(ROWS - 100, COLUMNS - 100) < 90
VESSELS = FIELD_OF_VIEW & ((ROWS + COLUMNS // 3) % 24 < 2)


def render_fundus(seed=0):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=ROWS.shape), 3)
    return ((150 + 15 * texture / texture.std()) * FIELD_OF_VIEW).astype(np.uint8)


@pytest.mark.parametrize(("divisor", "offset"), [(8, 0), (16, 0), (8, 100)])
def test_low_contrast_photos_are_images(tmp_path, divisor, offset):
    for seed, name in enumerate("ab"):
        write_image(tmp_path / f"{name}.png", render_fundus(seed) // divisor + offset)
    assert [case.read().shape for case in find_cases(tmp_path, labelled=False).cases] == [(200, 200)] * 2


@pytest.mark.parametrize("labels", [ROWS // 5 - 15, (ROWS // 20 * 10 + COLUMNS // 20) * VESSELS // 12])
def test_masks_with_consecutive_labels_are_masks(labels):
    assert is_mask(labels.clip(0, 12).astype(np.uint8), is_volume=False)


def test_an_image_directory_is_trusted(tmp_path):
    write_image(tmp_path / "images/a.png", (COLUMNS // 20 * 25 * (ROWS > 100)).astype(np.uint8))
    write_image(tmp_path / "masks/a.png", VESSELS)
    (case,) = discover_cases(tmp_path).cases
    assert case.read_label(case.read()).sum() == VESSELS.sum()


@pytest.mark.parametrize("image_names", [["b.png"], ["b.png", "c.png"]])
def test_an_unpaired_mask_by_content_is_a_rejected_case(tmp_path, image_names):
    result = find_cases(write_files(tmp_path, image_names, ["a.png", "b_mask.png"]), labelled=False)
    assert [rejected.name for rejected in result.refused] == ["a"]
    assert result.skipped_files == [(f"{tmp_path}/b_mask.png", "a label")]
    assert main(["inspect", str(tmp_path), "--labels", "none"]) == 1


@pytest.mark.parametrize("opacity", [1, 0.4])
@pytest.mark.parametrize(("image_directory", "overlay_directory"), [("images", "vis"), ("fundus", "drawn")])
def test_jpeg_overlays_are_found_by_content(tmp_path, opacity, image_directory, overlay_directory):
    for seed in range(3):
        image = render_fundus(seed)[..., None] * [1, 0.5, 0.2]
        overlay = image + opacity * VESSELS[..., None] * ([0, 255, 0] - image)
        write_image(tmp_path / f"{image_directory}/{seed}.jpg", image.astype(np.uint8))
        write_image(tmp_path / f"{overlay_directory}/{seed}.jpg", overlay.astype(np.uint8))
    result = find_cases(tmp_path, labelled=False)
    assert [case.source for case in result.cases] == [f"{tmp_path}/{image_directory}/{seed}.jpg" for seed in range(3)]
    assert [entry.reason for entry in result.skipped_files] == ["an overlay or preview"] * 3


def test_different_photos_of_one_name_are_both_images(tmp_path):
    for seed, directory in enumerate(("first", "second")):
        image = render_fundus(seed)[..., None] * [1, 0.5, 0.2]
        image[:20, :20] = 0, 255 * seed, 0
        write_image(tmp_path / directory / "a.jpg", image.astype(np.uint8))
    assert len(find_cases(tmp_path, labelled=False).cases) == 2


def test_a_logo_among_dicom_files_is_not_a_case(tmp_path):
    write_series(tmp_path)
    write_image(tmp_path / "logo.png", VESSELS)
    write_files(tmp_path, ["screenshot.png"])
    result = find_cases(tmp_path, labelled=False)
    assert (len(result.cases), result.refused) == (1, [])
