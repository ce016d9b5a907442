import numpy as np
import torch

from pipeline.training.postprocessing_search import PostprocessingSearch
from pipeline.transforms.postprocessing import RemoveSmallComponentsd


def test_the_search_needs_a_consistent_gain_and_keeps_second_lesions():
    reference = np.zeros((1, 60, 60), np.uint8)
    reference[0, 5:25, 5:25] = reference[0, 40:50, 40:50] = 1
    exact = torch.tensor(reference)[None].float()
    underconfident = 0.35 * exact
    underconfident[0, 0, 32:35, 2:5] = 1
    for probabilities, expected in ((exact, (0.5, 0)), (underconfident, (0.3, 10))):
        search = PostprocessingSearch([100, 0, 400])
        for _ in range(3):
            assert search.select_best() == (0.5, 0)
            search.add_case(probabilities, reference)
        assert search.select_best() == expected
    assert search.get_label_dice(0.5) == {1: 0} and search.get_label_dice(0.3) == {1: 1000 / 1009}
    cleaned = RemoveSmallComponentsd("pred", threshold=0.3, min_size=10)({"pred": underconfident})
    assert np.array_equal(cleaned["pred"][0] > 0.3, reference) and cleaned["removed_component_count"] == 1


def test_a_measurable_lesion_is_never_removed_even_if_that_would_raise_the_score():
    reference = np.zeros((40, 40, 40), np.uint8)
    reference[:20, :20, :20] = 1
    probabilities = torch.tensor(reference[None]).float()
    probabilities[0, 30:35, 30:35, 30:35] = 1  # 1 mL in voxels of 2 mm
    for voxel_mm3, is_removed in ((8.0, False), (1.0, True)):
        search = PostprocessingSearch([8000], voxel_mm3)
        for _ in range(3):
            search.add_case(probabilities, reference)
        assert (search.select_best()[1] > 125) == is_removed


def test_false_lesions_that_hardly_lower_the_dice_are_removed_and_counted():
    reference = np.zeros((40, 40, 40), np.uint8)
    reference[:20, :20, :20] = 1
    probabilities = torch.tensor(reference[None]).float()
    probabilities[0, 30, 30, 30] = probabilities[0, 35, 5, 5] = 1
    search = PostprocessingSearch([8000], voxel_mm3=1.0)
    for _ in range(3):
        search.add_case(probabilities, reference)
    assert search.get_false_lesion_rate(0.5, 0) == 2 and search.get_false_lesion_rate(*search.select_best()) == 0
