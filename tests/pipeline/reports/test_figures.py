import base64
import io
import re

import hypothesis
import nibabel
import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image, ImageColor

from data_prep.scan import Scan
from pipeline.measure.lesions import measure_lesions
from pipeline.reports.figures import (
    FALSE_NEGATIVE_COLOR,
    FALSE_POSITIVE_COLOR,
    TRUE_POSITIVE_COLOR,
    draw_photo,
    draw_slice,
    estimate_size,
)
from pipeline.reports.views import fit_to_size
from pipeline.reports.volume_view import build_volume_view


def decode_image(uri, mode="L"):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).convert(mode))


def fill_outline(figure):
    """The interior of the first outline. Its horizontal and vertical strokes must give the same mask."""
    fills = []
    for axis, kind in enumerate("hv"):
        crossings = np.zeros((figure["rows"] + 1, figure["columns"] + 1), int)
        for stroke in re.findall(rf"M(\d+) (\d+){kind}(\d+)", figure["paths"][0][1]):
            x, y, length = map(int, stroke)
            crossings[(y, slice(x, x + length)) if kind == "h" else (slice(y, y + length), x)] += 1
        fills.append(crossings.cumsum(axis)[:-1, :-1] % 2 == 1)
    assert np.array_equal(*fills)
    return fills[0]


def build_view(scan, mask, reference=None):
    return build_volume_view(scan, mask, measure_lesions(mask, scan), {1: "tumour"}, reference)


@hypothesis.given(seed=st.integers(0, 100))
def test_an_outline_encloses_exactly_the_mask(seed):
    mask = (np.random.default_rng(seed).random((9, 13)) < 0.4).astype(np.uint8)
    assert np.array_equal(fill_outline(draw_slice(mask, mask, window=(0, 1))), mask)


def test_many_small_components_are_filled_instead_of_outlined():
    mask = (np.random.default_rng(0).random((200, 200)) < 0.1).astype(np.uint8)
    figure = draw_slice(mask, mask, window=(0, 1))
    assert not figure["paths"]
    assert np.array_equal(decode_image(figure["overlay"], "RGBA")[..., 3] > 0, mask)


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(order=st.permutations(range(3)), flips=st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_planes_match_their_orientation_letters_in_any_axis_order(ct, order, flips):
    image, mask = (
        nibabel.Nifti1Image(array, ct[0].affine).as_reoriented(np.stack([order, flips], axis=1))
        for array in (ct[0].array, ct[1])
    )
    view = build_view(
        Scan(array=np.asarray(image.dataobj), affine=image.affine, modality="ct"), np.asarray(mask.dataobj)
    )
    # The large box lies towards the patient's right, front and feet.
    boxes = {"ALPR": np.s_[6:16, 5:25], "SLIR": np.s_[10:16, 5:25], "SPIA": np.s_[10:16, 6:16]}
    for figure, (letters, box), aspect in zip(
        view["panels"][0]["pictures"], boxes.items(), (0.6, 1, 100 / 60), strict=True
    ):
        expected = np.zeros((figure["rows"], figure["columns"]), bool)
        expected[box] = True
        assert (figure["letters"], figure["aspect"]) == (letters, pytest.approx(aspect))
        assert np.array_equal(fill_outline(figure), expected)
        assert np.array_equal(decode_image(figure["image"]) > 100, expected)
    axial = view["panels"][0]["pictures"][0]
    ends = np.array(re.findall(r"[\d.]+", axial["paths"][-1][1]), float).astype(int).reshape(4, 2)
    assert fill_outline(axial)[ends[:, 1], ends[:, 0]].all()


def test_a_lesion_that_was_missed_comes_first(ct):
    scan, reference = ct
    mask = reference.copy()
    mask[40:] = 0
    view = build_view(scan, mask, reference)
    assert [panel["title"] for panel in view["panels"]] == [
        "Reference lesion, missed at its centre",
        "Lesion 1: tumour",
    ]
    assert view["slices"][0]["position"] in (14, 15)


def test_error_colours_and_downsampling_of_large_16_bit_photos():
    mask, reference = np.zeros((2, 40, 2000), np.uint8)
    mask[:, :1000] = reference[:, 500:1500] = 1
    figure = draw_photo(np.full((40, 2000, 3), 0x8000, np.uint16), mask, reference)
    assert decode_image(figure["image"]).shape == (20, 1000)
    assert decode_image(figure["image"]).mean() == pytest.approx(128, abs=1)
    expected = [
        [*ImageColor.getrgb(colour), 255]
        for colour in (FALSE_POSITIVE_COLOR, TRUE_POSITIVE_COLOR, FALSE_NEGATIVE_COLOR)
    ] + [[0, 0, 0, 0]]
    assert decode_image(figure["overlay"], "RGBA")[0, 100::250].tolist() == expected


def test_error_colours_differ_in_greyscale():
    greys = sorted(
        ImageColor.getcolor(colour, "L") for colour in (TRUE_POSITIVE_COLOR, FALSE_NEGATIVE_COLOR, FALSE_POSITIVE_COLOR)
    )
    assert min(np.diff(greys)) > 60


@pytest.mark.parametrize("max_bytes", [20_000, 80_000, 400_000])
def test_view_fits_max_bytes_and_keeps_the_widest_slice(max_bytes):
    mask = np.zeros((200, 200, 90), np.uint8)
    mask[50:90, 50:90, 10:50] = mask[45:95, 45:95, 20] = 1
    scan = Scan(array=np.random.default_rng(0).integers(-99, 99, mask.shape), affine=np.eye(4), modality="ct")
    view = build_view(scan, mask)
    assert {figure["position"] for figure in view["slices"]} >= set(range(9, 51))
    fitted = fit_to_size(view, max_bytes)
    assert sum(map(estimate_size, fitted["slices"] + fitted["panels"][0]["pictures"])) <= max_bytes
    assert fitted["slices"][0]["position"] == 20
    assert "fewer or coarser" in fitted["remark"]
