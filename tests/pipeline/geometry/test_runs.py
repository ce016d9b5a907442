import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from skimage.measure import label

from pipeline.geometry import runs as runs_module
from pipeline.geometry.runs import find_runs, label_runs


@hypothesis.given(
    shape=st.tuples(*[st.integers(1, 9)] * 3),
    density=st.sampled_from([0, 0.05, 0.2, 0.6, 1]),
    label_count=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_connected_components_match_scikit_image(shape, density, label_count, seed):
    rng = np.random.default_rng(seed)
    mask = ((rng.random(shape) < density) * rng.integers(1, label_count + 1, shape)).astype(np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs_module, "_VOXELS_PER_CHUNK", 100)
        runs = find_runs(mask)

    decoded, components = np.zeros_like(mask), np.zeros(shape, int)
    decoded[runs.get_voxel_indices()] = np.repeat(runs.label, runs.length)
    components[runs.get_voxel_indices()] = np.repeat(label_runs(runs) + 1, runs.length)
    expected = label(mask, connectivity=3)
    assert np.array_equal(decoded, mask)
    assert components.max() == expected.max() == len(set(zip(components[mask > 0], expected[mask > 0], strict=True)))
