import csv

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import ndimage

from data_prep.errors import InputError
from data_prep.samples import write_sample


def read_rows(table):
    with table.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def compute_best_window_dice(values, reference):
    """Return the best Dice of any integer window ``low <= value <= high`` against ``reference``."""
    values = values.astype(int) - values.min()
    predicted_counts = np.r_[0, np.bincount(values.ravel()).cumsum()]
    true_positives = np.r_[0, np.bincount(values[reference], minlength=values.max() + 1).cumsum()]
    return (
        2
        * (true_positives - true_positives[:, None])
        / (np.abs(predicted_counts - predicted_counts[:, None]) + reference.sum())
    ).max()


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    """Each series and its label, as SimpleITK reads them."""
    table = write_sample("ct", tmp_path_factory.mktemp("ct"), cases=6, shape=(112, 96, 16))
    return [
        (
            sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(table.parent / row["image"]))),
            sitk.ReadImage(table.parent / row["label"]),
        )
        for row in read_rows(table)
    ]


def test_labels_lie_on_their_series(phantoms):
    for image, label in phantoms:
        assert image.GetSize() == label.GetSize() == (112, 96, 16)
        for read in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
            assert read(image) == pytest.approx(read(label), abs=1e-3)


def test_tumours_are_small_enhancing_and_behind_the_centre(phantoms):
    counts = []
    for image, label in phantoms:
        hu, reference = sitk.GetArrayFromImage(image), sitk.GetArrayFromImage(label) > 0
        counts.append(ndimage.label(reference, np.ones((3, 3, 3)))[1])
        assert np.median(hu[:, :3]) == pytest.approx(-1000, abs=5)
        if reference.any():
            assert reference.mean() < 0.005
            assert 70 < np.median(hu[reference]) < 120
            assert ndimage.center_of_mass(reference)[1] > 48
    assert counts == [1, 1, 2, 1, 1, 0]


def test_no_window_finds_the_tumours(phantoms):
    for image, label in phantoms[:5]:
        smooth = ndimage.median_filter(sitk.GetArrayFromImage(image), (1, 3, 3))
        assert compute_best_window_dice(smooth.clip(-100, 300), sitk.GetArrayFromImage(label) > 0) < 0.5


def test_no_threshold_on_a_channel_or_on_redness_finds_the_vessels(tmp_path):
    images, masks = [], []
    for row in read_rows(write_sample("vessels", tmp_path, cases=4)):
        with Image.open(tmp_path / row["image"]) as image, Image.open(tmp_path / row["label"]) as mask:
            assert image.info["Software"] == "dualclaw phantom"
            images.append(np.asarray(image).astype(int))
            masks.append(np.asarray(mask) == 255)
    (red, green, blue), reference = np.moveaxis(images, -1, 0), np.array(masks)
    assert 0.03 < reference.mean() < 0.2
    for values in (red, green, blue, red - green, 255 * green // (red + green + blue + 1)):
        assert compute_best_window_dice(values, reference) < 0.5


def test_the_window_search_would_find_an_easy_target():
    values = np.arange(100)
    assert compute_best_window_dice(values, (values > 40) & (values < 50)) == 1


@pytest.mark.parametrize(("kind", "shape"), [("ct", (48, 48, 3)), ("vessels", (64, 80))])
def test_the_seed_determines_every_byte(tmp_path, kind, shape):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        write_sample(kind, tmp_path / name, cases=2, seed=seed, shape=shape)
    a, b, c = (read_files(tmp_path / name / "images") for name in "abc")
    assert a == b
    assert all(a[path] != c[path] for path in a)


def test_an_incomplete_sample_is_resumed_and_other_directories_are_rejected(tmp_path):
    table = write_sample("vessels", tmp_path, cases=2, shape=(64, 64))
    expected = read_files(tmp_path)
    table.unlink()
    (tmp_path / "images/eye_002.png").unlink()
    write_sample("vessels", tmp_path, cases=2, shape=(64, 64))
    for kind, directory in (("ct", tmp_path), ("vessels", tmp_path / "images"), ("vessels", table)):
        with pytest.raises(InputError, match="already holds other data"):
            write_sample(kind, directory)
    assert read_files(tmp_path) == expected
