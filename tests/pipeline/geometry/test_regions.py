import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.geometry.grid import resize_volume
from pipeline.geometry.regions import compute_regions

shapes = st.tuples(*[st.integers(1, 24)] * 3)


@given(shapes, st.tuples(*[st.integers(1, 4)] * 3), shapes, st.integers(0, 99))
def test_regions_are_disjoint_and_cover_every_proposed_voxel(shape, factors, min_size, seed):
    proposed = np.random.default_rng(seed).random(shape) < 4 / np.prod(shape)
    expected = np.kron(proposed, np.ones(factors, bool))
    coverage = np.zeros(expected.shape, int)
    for box in compute_regions(proposed, expected.shape, min_size):
        coverage[box] += 1
        assert (coverage[box].shape >= np.minimum(min_size, expected.shape)).all()
    assert coverage.max() == proposed.any() and coverage[expected].all()


@given(shapes, shapes, st.data())
def test_a_box_of_an_enlarged_volume_is_trilinear(shape, growth, data):
    volume = torch.rand(2, *shape, generator=torch.Generator().manual_seed(0))
    size = np.add(shape, growth).tolist()
    box = [slice(*sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2)))) for side in size]
    expected = torch.nn.functional.interpolate(volume[None], size, mode="trilinear")[0]
    torch.testing.assert_close(resize_volume(volume, size, box), expected[:, *box], atol=1e-5, rtol=1e-4)


def test_shrinking_keeps_a_single_voxel():
    volume = torch.zeros(1, 40, 40, 40)
    volume[0, 17, 21, 22] = 64
    assert resize_volume(volume, [10, 10, 10]).sum().round() == 1
