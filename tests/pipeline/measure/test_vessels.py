import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.spatial import KDTree
from skimage.measure import euler_number

from pipeline.measure.vessels import measure_vessels

SIZE = 240
PIXELS = np.add.outer(np.arange(SIZE), 1j * np.arange(SIZE))
CENTRE = (SIZE / 2) * (1 + 1j) + 0.27 + 0.31j


def draw_segment(start, end, width):
    """All pixels within half the width of a line between two points, given as row + 1j * column."""
    along = np.clip(((PIXELS - start) / (end - start)).real, 0, 1)
    return np.abs(PIXELS - start - along * (end - start)) <= width / 2


def get_direction(degrees):
    return np.exp(1j * np.radians(degrees))


def draw_grid(rows, columns, width, degrees=0, cell=28):
    def get_point(row, column):
        return CENTRE + cell * get_direction(degrees) * complex(row - rows / 2, column - columns / 2)

    lines = [(get_point(n, -0.5), get_point(n, columns + 0.5)) for n in range(rows + 1)]
    lines += [(get_point(-0.5, n), get_point(rows + 0.5, n)) for n in range(columns + 1)]
    return np.any([draw_segment(*line, width) for line in lines], axis=0)


@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 8, 13, 20, 31])
def test_widths_are_within_half_a_pixel_at_any_angle(width):
    for degrees in (*range(0, 180, 7), 44, 46, 90):
        vessels = measure_vessels(
            draw_segment(CENTRE - 95 * get_direction(degrees), CENTRE + 95 * get_direction(degrees), width)
        )
        assert vessels.widths["median"] == pytest.approx(width, abs=0.5), degrees
        assert vessels.widths["mean"] == pytest.approx(width, abs=0.5), degrees
        assert (vessels.branch_points, vessels.loops) == (0, 0), degrees


@pytest.mark.parametrize("diagonals", [1, 2, 3, 4, 9, 30])
def test_an_exactly_diagonal_vessel_has_the_width_of_its_pixels(diagonals):
    """The grid can only represent such widths in steps of 0.71 pixels."""
    band = np.tri(SIZE, k=diagonals - 1) - np.tri(SIZE, k=-1)
    for mask in (band, band[::-1]):
        vessels = measure_vessels(mask)
        assert vessels.widths["median"] == pytest.approx(diagonals / np.sqrt(2), abs=0.1)
        assert vessels.length == pytest.approx((SIZE - diagonals / 2) * np.sqrt(2), rel=0.02)


@hypothesis.given(degrees=st.floats(0, 180), width=st.floats(2, 9))
def test_a_straight_vessel_has_its_length_and_no_tortuosity(degrees, width):
    vessels = measure_vessels(
        draw_segment(CENTRE - 100 * get_direction(degrees), CENTRE + 100 * get_direction(degrees), width)
    )
    assert vessels.length == pytest.approx(200 + width, rel=0.015)
    assert vessels.tortuosity == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("amplitude", [5, 15, 30])
def test_tortuosity_of_a_wave_is_its_arc_over_its_chord(amplitude):
    t = np.linspace(0, 1, 2000)
    curve = np.stack([120 + amplitude * np.sin(4 * np.pi * t), 20 + 200 * t], axis=1)
    distance = KDTree(curve).query(np.indices((SIZE, SIZE)).reshape(2, -1).T, distance_upper_bound=3)[0]
    vessels = measure_vessels(distance.reshape(SIZE, SIZE) <= 2.5)
    assert vessels.tortuosity == pytest.approx(np.linalg.norm(np.diff(curve, axis=0), axis=1).sum() / 200, rel=0.02)
    assert vessels.widths["median"] == pytest.approx(5, abs=0.5)


def test_a_ring_is_one_loop_with_its_circumference():
    vessels = measure_vessels(np.abs(np.abs(PIXELS - CENTRE) - 60) <= 3.5)
    assert (vessels.loops, vessels.branch_points, vessels.tortuosity) == (1, 0, None)
    assert vessels.length == pytest.approx(2 * np.pi * 60, rel=0.01)
    assert vessels.loop_wall_width == pytest.approx(7, abs=0.25)


@hypothesis.given(
    rows=st.integers(1, 4), columns=st.integers(1, 4), width=st.integers(2, 9), degrees=st.integers(0, 90)
)
def test_grids_have_exact_counts_of_loops_and_crossings(rows, columns, width, degrees):
    vessels = measure_vessels(draw_grid(rows, columns, width, degrees))
    assert (vessels.loops, vessels.branch_points) == (rows * columns, (rows + 1) * (columns + 1))
    assert vessels.loop_wall_width == pytest.approx(width, abs=0.5)


def test_terminal_branch_is_excluded_from_the_loop_wall():
    ring = np.abs(np.abs(PIXELS - CENTRE) - 60) <= 5
    vessels = measure_vessels(ring | draw_segment(CENTRE - 110, CENTRE + 40, 2))
    assert (vessels.loops, vessels.branch_points) == (1, 1)
    assert vessels.loop_wall_width == pytest.approx(10, abs=0.25)


def test_pinholes_are_not_loops_and_do_not_split_a_vessel():
    mask = draw_segment(CENTRE - 100, CENTRE + 100, 9)
    mask[40:200:10, 120] = False
    assert euler_number(mask) == -15
    vessels = measure_vessels(mask)
    assert (vessels.loops, vessels.branch_points, vessels.widths["median"]) == (0, 0, pytest.approx(9, abs=0.1))


def test_density_and_wide_fraction_with_and_without_pixel_size():
    mask = draw_segment(20 + 50.5j, 220 + 50.5j, 4) | draw_segment(20 + 150.5j, 120 + 150.5j, 12)
    unscaled, scaled = measure_vessels(mask), measure_vessels(mask, pixel_size=0.02, wide=0.05)
    assert unscaled.area_density == scaled.area_density == mask.mean()
    assert (unscaled.unit, unscaled.wide_fraction) == ("px", pytest.approx(112 / 316, abs=0.01))
    assert (unscaled.widths["p25"], unscaled.widths["p90"]) == pytest.approx((4, 12), abs=0.1)
    assert (scaled.unit, scaled.wide_fraction, scaled.area) == ("mm", 1, pytest.approx(4.8**2))
    assert (scaled.length, scaled.widths["mean"]) == pytest.approx((unscaled.length / 50, unscaled.widths["mean"] / 50))


def test_region_neither_narrows_a_vessel_nor_counts_a_cropped_loop():
    mask, region = draw_grid(4, 4, 7), np.zeros((SIZE, SIZE), bool)
    region[:122, :135] = True
    vessels = measure_vessels(mask, region=region)
    assert (vessels.loops, vessels.branch_points, vessels.area) == (4, 9, 122 * 135)
    assert vessels.area_density == mask[region].mean()
    assert vessels.widths["p25"] == pytest.approx(7, abs=0.1)


def test_blob_counts_only_in_area_density():
    mask = draw_segment(20 + 20j, 220 + 20j, 5)
    expected = measure_vessels(mask)
    mask[50:200, 80:220] = True
    vessels = measure_vessels(mask)
    assert (expected.has_blobs, vessels.has_blobs, vessels.area_density) == (False, True, mask.mean())
    assert (vessels.length, vessels.widths) == (expected.length, expected.widths)


@hypothesis.given(
    density=st.sampled_from([0, 0.01, 0.3, 0.5, 0.7, 0.95, 1]), shape=st.tuples(*[st.integers(1, 40)] * 2)
)
def test_noise_gives_finite_measurements(density, shape):
    mask = np.asfortranarray(np.random.default_rng(0).random(shape) < density)
    vessels = measure_vessels(mask)
    assert vessels.area_density == mask.mean()
    assert ((vessels.point_width > 0) & (vessels.point_width < np.hypot(*shape) + 1)).all()
    assert (vessels.widths["mean"] is None) == (vessels.length == 0)
