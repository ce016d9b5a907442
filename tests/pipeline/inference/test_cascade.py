from dataclasses import replace

import pytest
import torch

from pipeline.inference.cascade import CascadeInferer
from pipeline.inference.inferer import compute_probabilities
from pipeline.model.cascade import create_network
from tests.pipeline.plans import FINGERPRINT, make_plan

PROPOSAL = {"zoom": [0.5, 0.25, 0.25], "patch_size": [8, 8, 8], "tile_size": 64, "multiples": [8, 8, 8]}


@pytest.mark.parametrize(("patch_size", "context"), [([8, 16, 16], 0), ([16, 16], 2)])
def test_every_proposed_region_is_segmented_and_nothing_else(patch_size, context):
    image, voxel_counts = torch.zeros(1, 60, 160, 200), []
    image[:, 10:40, 20:70, 30:60] = image[:, 56:60, 150:158, 190:198] = 1
    expected = image > 0
    image[:, 30, 120, 120] = 1  # The last stage would label it, but it is too small to be proposed.

    def run_network(batch):
        if batch.shape[1] == 1:
            return 20 * (batch - 0.3)
        voxel_counts.append(batch[:, 0].numel())
        image, prior = batch[:, context, None], batch[:, 3 * context + 1, None]
        assert (prior[image > 0] > 0.05).all()
        return 20 * (image - 0.5)

    settings = {"tile_size": 64, "multiples": [8] * len(patch_size), "device": "cpu", "context": context}
    inferer = CascadeInferer(proposal_settings=PROPOSAL, patch_size=patch_size, **settings)
    assert torch.equal(inferer(image, run_network) > 0.5, expected)
    assert sum(voxel_counts) < image.numel() / 8
    assert not inferer(0 * image, run_network).any()


@pytest.mark.parametrize(("labels", "context"), [(["a"], 0), (["a"], 2), (["a", "b"], 1)])
def test_without_a_correction_the_last_stage_returns_the_probabilities_of_the_first(labels, context):
    fingerprint = replace(FINGERPRINT, thickness=[9.0] * len(labels))
    network = create_network(make_plan(fingerprint, labels=labels, cascade=True, context=context, width=8)).eval()
    for parameter in network.stages[-1].head.parameters():
        torch.nn.init.zeros_(parameter)
    slabs = 0.1 + 0.3 * torch.rand(2, 1 + len(labels), 2 * context + 1, 16, 16)
    torch.testing.assert_close(compute_probabilities(network(slabs.flatten(1, 2))), slabs[:, 1:, context])
