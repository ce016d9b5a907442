import copy

import pytest
import torch
from torch import nn

from networks.blocks.dimensions import convert_to_channels_last
from pipeline.training.network import PyramidLoss
from pipeline.training.optimizer import Muon, orthogonalize_matrices


@pytest.mark.parametrize("shape", [(3, 16, 144), (2, 72, 8)])
def test_singular_vectors_stay_and_singular_values_come_near_one(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalize_matrices(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    assert torch.allclose(core, values.diag_embed(), atol=1e-3) and 0.6 < values.min() < values.max() < 1.25


@pytest.mark.parametrize("convolution", [nn.Conv2d, nn.Conv3d])
def test_steps_follow_torchs_muon_for_hidden_weights_and_its_adamw_for_the_rest(convolution):
    torch.manual_seed(0)
    actual = convert_to_channels_last(convolution(8, 16, 3))
    start = copy.deepcopy(actual)
    weight, bias = nn.Parameter(actual.weight.detach().flatten(1).clone()), nn.Parameter(actual.bias.detach().clone())
    optimizers = [
        Muon(actual.parameters(), weight_decay=0.1),
        torch.optim.Muon([weight], momentum=0.9, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([bias], betas=(0.9, 0.98), weight_decay=0.1),
    ]
    for _ in range(3):
        actual.weight.grad, actual.bias.grad = torch.randn_like(actual.weight), torch.randn_like(bias)
        weight.grad, bias.grad = actual.weight.grad.flatten(1).clone(), actual.bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    moved = (weight - start.weight.flatten(1)).norm()
    assert (actual.weight.flatten(1) - weight).norm() < 0.05 * moved  # torch's computes in bf16
    assert torch.allclose(actual.bias, bias)


def test_coarse_labels_keep_a_thin_line():
    label = torch.zeros(1, 1, 8, 8)
    label[..., 3] = 1
    loss = PyramidLoss(nn.L1Loss())([torch.zeros(1, 1, size, size) for size in (8, 4, 2)], label)
    assert loss == pytest.approx(1 / 8)
