import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from networks import get_network, list_networks, size_multiple
from networks.blocks import SelfAttention
from networks.blocks.convolutions import SubPixelHead
from networks.cost import flops_per_pixel


def test_flops_of_convolutions():
    network = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(4, 4, 1, groups=2))
    assert flops_per_pixel(network, 3) == 2 * (3 * 8 * 9 / 4 + 8 * 4 + 4 * 2)


def test_flops_of_attention_grow_with_the_image():
    assert flops_per_pixel(SelfAttention(16), 16, size=100) == 2 * (16 * (4 + 4 + 16) + 199 * (4 + 16))


@pytest.mark.parametrize("name", list_networks())
def test_convolution_flops_match_flop_counter_mode(name, monkeypatch):
    # SubPixelHead's own kernel also computes a border that it crops, which only FlopCounterMode would count.
    monkeypatch.setattr(SubPixelHead, "forward", nn.ConvTranspose2d.forward)
    network, side = get_network(name, in_channels=3, out_channels=2, width=4).eval(), max(32, size_multiple(name))
    for key, layer in list(network.named_modules()):
        if isinstance(layer, SelfAttention):
            network.set_submodule(key, nn.Identity())
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, side, side))
    assert flops_per_pixel(network, 3) == counter.get_total_flops() / side**2
